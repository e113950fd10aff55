"""Small synthetic JAX workloads in float64, with the data and the first weights of `toys.mlp`."""

import os
import signal
from pathlib import Path

import jax
import jax.numpy as jnp
import optax
import toys

import rampup

jax.config.update("jax_enable_x64", True)
ONE = jnp.ones(())  # Computed before the ranks have met.
OPTIMIZERS = {
    "adam": lambda params, recipe: optax.adam(0.01),
    "sgd": lambda params, recipe: optax.sgd(0.01, recipe.momentum),
}


def model():
    return {name.replace(".", "_"): value.numpy() for name, value in toys.network().double().state_dict().items()}


def logits(params, batch):
    return (
        ONE * jnp.tanh(batch["x"] @ params["0_weight"].T + params["0_bias"]) @ params["4_weight"].T + params["4_bias"]
    )


def mlp(form="rows", rows=241, own="", kill: Path | None = None):
    def loss(params, state, batch, key):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, batch), batch["y"])
        if form == "dropout":
            return losses * jax.random.bernoulli(key, shape=losses.shape), state
        forms = {
            "rows": losses,
            "tokens": (losses * batch["y"], batch["y"]),
            "scalar": losses.mean(),
            "huge": losses * 50,
        }
        return forms[form], state

    def metrics(params, state, batch):
        right = logits(params, batch).argmax(1) == batch["y"]
        return {"accuracy": right, "in_order": rampup.Pooled(lambda index: (index == range(31)).all(), batch.index)}

    def transform(batch, rng, training):
        """With `kill`, the last rank dies once, as soon as there is a checkpoint."""
        if kill and not kill.exists() and toys.is_last_rank() and any(kill.parent.glob("run/checkpoints/step*")):
            kill.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return batch

    members = {"model": model, "loss": loss, "metrics": metrics, "transform": transform}
    members["predict"] = lambda params, state, batch: logits(params, batch)
    members["optimizer"] = OPTIMIZERS.get(own)
    return rampup.Workload(**vars(toys.mlp(rows, valid_rows=31)) | members)


def growing():
    """A scalar loss, over periods of which the first fits in one micro-batch."""
    periods = {str(rows): lambda rows=rows: dict.fromkeys(("train", "test"), toys.classes(rows, 0)) for rows in (4, 60)}
    return rampup.Workload(**vars(mlp("scalar")) | {"periods": periods, "valid": None, "metrics": None})


def with_nnx():
    """As the manual advises for `flax.nnx`."""
    from flax import nnx

    def build(key):
        rngs = nnx.Rngs(key)
        net = nnx.Sequential(
            nnx.Linear(6, 16, rngs=rngs), nnx.BatchNorm(16, rngs=rngs), nnx.tanh, nnx.Linear(16, 3, rngs=rngs)
        )
        return nnx.split(net, nnx.Param, ...)

    graph = build(0)[0]

    def loss(params, state, batch, key):
        net = nnx.merge(graph, params, state, copy=True)
        losses = optax.softmax_cross_entropy_with_integer_labels(net(batch["x"].astype("float32")), batch["y"])
        return losses, nnx.split(net, nnx.Param, ...)[2]

    members = {"model": lambda key: build(key)[1:], "loss": loss, "metrics": None, "predict": None}
    return rampup.Workload(**vars(toys.mlp(241, valid_rows=31)) | members)


def normalized_loss(params, state, batch, key):
    """Batch norm as a user writes it, with no thought of filler. Without a state it keeps no running mean."""
    hidden = batch["x"] @ params["first"]
    mean, variance = hidden.mean(0), hidden.var(0)
    scores = jnp.tanh((hidden - mean) / jnp.sqrt(variance + 1e-5)) @ params["last"]
    after = None if state is None else 0.9 * state + 0.1 * mean
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["y"]), after


def normalized(stateful=True):
    def build():
        params = {"first": jnp.sin(jnp.arange(24.0)).reshape(6, 4), "last": jnp.zeros((4, 3))}
        return params, jnp.zeros(4) if stateful else None

    return rampup.Workload(
        model=build,
        train=toys.classes(23, 0, "float64"),
        valid=toys.classes(13, 1, "float64"),
        loss=normalized_loss,
        recipe=rampup.Recipe(optimizer="sgd", lr=0.5, batch_size=9, epochs=2),
    )


class Counted:
    """A dataset that writes down each row that is read."""

    def __init__(self, log):
        self.log, self.rows = log, toys.classes(12, 0, "float64")

    def __len__(self):
        return 12

    def __getitem__(self, row):
        with self.log.open("a") as file:
            print(row, file=file)
        return {name: column[row] for name, column in self.rows.items()}


def counted(log: Path):
    return rampup.Workload(**vars(mlp()) | {"train": Counted(log), "valid": None, "transform": None})
