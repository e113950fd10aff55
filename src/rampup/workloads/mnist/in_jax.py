"""`mnist-jax`: the perceptron of DALI's tutorial on JAX with several GPUs, whose recipe is the prototype."""

import math
from itertools import pairwise
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax

from rampup.recipe import Recipe
from rampup.workload import Workload
from rampup.workloads.mnist.digits import load_digits

Layers = list[dict[str, Any]]


def workload(data: Path | None = None) -> Workload:
    """The perceptron of DALI's JAX tutorial, on the same data as mnist."""
    members, shape, classes = load_digits(data)
    return Workload(
        model=lambda key: layers(key, (math.prod(shape), 1024, 1024, classes)),
        loss=loss,
        metrics=lambda params, state, batch: {"accuracy": logits(params, batch["image"]).argmax(1) == batch["label"]},
        predict=lambda params, state, batch: {"output": logits(params, batch["image"])},
        recipe=Recipe(optimizer="sgd", lr=0.001, batch_size=200, epochs=10),
        fast=Recipe(optimizer="adam", lr=0.002, batch_size=400, epochs=2, warmup=0.1, decay="linear"),
        **members,
    )


def layers(key: Any, widths: tuple[int, ...]) -> Layers:
    keys = iter(jax.random.split(key, 2 * len(widths)))
    return [
        {"weight": 0.1 * jax.random.normal(next(keys), shape), "bias": 0.1 * jax.random.normal(next(keys), shape[1:])}
        for shape in pairwise(widths)
    ]


def logits(params: Layers, images: Any) -> Any:
    hidden = images.reshape(images.shape[0], -1)
    for layer in params[:-1]:
        hidden = jnp.tanh(hidden @ layer["weight"] + layer["bias"])
    return hidden @ params[-1]["weight"] + params[-1]["bias"]


def loss(params: Layers, state: None, batch: Any, key: Any) -> tuple[Any, None]:
    scores = logits(params, batch["image"])
    return optax.softmax_cross_entropy_with_integer_labels(scores, batch["label"]), state
