"""A Flax model with dropout and batch norm.

rampup train examples/flax_digits.py --data mnist --devices 2
"""

from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import optax

import rampup


class Network(nn.Module):
    @nn.compact
    def __call__(self, images, training):
        x = images.astype(jnp.float32) / 255
        for width in (16, 32):
            x = nn.Conv(width, (3, 3), strides=2, use_bias=False)(x)
            # The statistics are over the whole global batch.
            x = nn.relu(nn.BatchNorm(not training, momentum=0.9)(x))
        x = nn.Dropout(0.2, deterministic=not training)(x.reshape(x.shape[0], -1))
        return nn.Dense(10)(x)


def model(key):
    variables = Network().init(key, jnp.zeros((1, 28, 28, 1)), training=False)
    return variables["params"], {"batch_stats": variables["batch_stats"]}


def loss(params, state, batch, key):
    variables = {"params": params, **state}
    logits, state = Network().apply(variables, batch["image"], True, rngs={"dropout": key}, mutable=["batch_stats"])
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]), state


def predict(params, state, batch):
    return {"logits": Network().apply({"params": params, **state}, batch["image"], False)}


def metrics(params, state, batch):
    return {"accuracy": predict(params, state, batch)["logits"].argmax(1) == batch["label"]}


def workload(data: Path):
    images = rampup.read_images(data)
    return rampup.Workload(
        model=model,
        train=images["train"].arrays(),
        valid=images["test"].arrays(),
        loss=loss,
        metrics=metrics,
        predict=predict,
        recipe=rampup.Recipe(optimizer="adamw", lr=0.003, weight_decay=0.01, batch_size=120, epochs=2, decay="cosine"),
        eval_batch_size=1000,
    )
