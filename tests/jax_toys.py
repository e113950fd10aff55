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


def model():
    return {name.replace(".", "_"): value.numpy() for name, value in toys.network().double().state_dict().items()}


def logits(params, batch):
    return (
        ONE * jnp.tanh(batch["x"] @ params["0_weight"].T + params["0_bias"]) @ params["4_weight"].T + params["4_bias"]
    )


def mlp(form="rows", rows=241, own=False, log: Path | None = None, kill: Path | None = None):
    def loss(params, state, batch, key):
        if log:
            with log.open("a") as file:
                print(len(batch["x"]), file=file)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits(params, batch), batch["y"])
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
    members["optimizer"] = (lambda params, recipe: optax.adam(0.01)) if own else None
    return rampup.Workload(**vars(toys.mlp(rows, valid_rows=31)) | members)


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
