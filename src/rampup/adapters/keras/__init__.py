"""Keras 3 models, which on Keras's PyTorch back end train in the one loop like any other."""

import dataclasses
import os
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from rampup.adapters.keras.module import KerasModule
from rampup.adapters.keras.optimizers import optimizer_and_schedule
from rampup.adapters.keras.outputs import Outputs
from rampup.adapters.refusal import cannot_honour, overridden
from rampup.engine.feeds import count_rows
from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.randomness import lent_generators
from rampup.recipe.schedule import count_steps, total_samples
from rampup.workload import Workload

_ERRORS = re.compile(r"ma[ep]e?|msl?e|.*(error|crossentropy|hinge|divergence)|huber|log_cosh|poisson")
_OF_AN_OPTIMIZER = {"optimizer", "lr", "momentum", "betas", "eps", "weight_decay"}


def from_keras(
    model: Callable[[], Any],
    *,
    loss: Any = None,
    metrics: Any = (),
    weighted_metrics: Any = (),
    loss_weights: Any = None,
    optimizer: Any = None,
    inputs: str | Sequence[str] = "x",
    targets: str | Sequence[str] | Mapping[str, str] = "y",
    class_weight: Mapping[int, float] | None = None,
    sample_weight: str | Sequence[str] | Mapping[str, str] | None = None,
    **members: Any,
) -> Workload:
    """A workload from what `compile` and `fit` would be given. What is left out comes from a compiled model.

    For several outputs, `loss`, the metrics, `loss_weights`, `targets` and `sample_weight` may each be a list or a dict
    by output.

    Args:
        model: Builds a fresh Keras model, whose weights exist, as they do once it has an `Input`.
        loss: A Keras loss, by name, as an object or as a function. The model's regularisation losses are added to it.
        metrics: Names, metric objects, or functions of `(targets, outputs)` with a value for each row.
            A dict names them.
        optimizer: A Keras optimizer or its name, or a workload's function. A compiled one is used unless the recipe
            states an optimizer or any of its settings.
        inputs: The column that the model takes, or a list of them.
        targets: The column that its output is compared with. Several have by default the columns of their names.
        class_weight: By class, in training only.
        sample_weight: The column that weighs each row in the loss and in `weighted_metrics`.
        members: `train`, `recipe`, and any other members of `Workload`.
    """
    keras = keras_on_torch()
    if not callable(model) or isinstance(model, keras.Model):
        raise InputError("Each run needs a fresh model. Give from_keras a function that builds one.")
    if class_weight and sample_weight:
        raise InputError("Keras takes class_weight or sample_weight, and not both. Multiply them into one column.")
    with lent_generators():  # This imports TensorFlow if it is there, which each `build` would otherwise wait for.
        keras.utils.set_random_seed(0)
        keras.backend.clear_session(free_memory=False)
        first = model()
    for method in {"train_step", "test_step", "compute_loss", "compute_metrics"} & {*overridden(first, keras.Model)}:
        raise cannot_honour(f"the model's own {method}", "Give from_keras a loss and metrics instead.")
    compiled = first._compile_config.config if getattr(first, "compiled", False) else {}
    given = {"loss": loss, "loss_weights": loss_weights, "metrics": metrics, "weighted_metrics": weighted_metrics}
    given = {name: each or compiled.get(name) for name, each in given.items()}
    if given["loss"] is None:
        raise InputError("from_keras needs a loss. Give it loss=, or compile the model inside its function.")
    outputs = Outputs(first, keras, targets, sample_weight, class_weight, **given)
    if _ERRORS.fullmatch(outputs.first_metric):
        members.setdefault("higher_is_better", False)

    def build() -> KerasModule:
        keras.backend.clear_session(free_memory=False)  # Or the layers' names, and so the weights', would count on.
        keras.utils.set_random_seed(torch.initial_seed() % 2**32)
        return KerasModule(model())

    def predicted(module: KerasModule, batch: Any) -> Any:
        if isinstance(inputs, str):
            return module(batch[inputs])
        by_name = isinstance(getattr(module.keras, "input", None), Mapping)
        return module({name: batch[name] for name in inputs} if by_name else [batch[name] for name in inputs])

    def total_loss(module: KerasModule, batch: Any) -> Any:
        with module.own_device():
            value, penalty = outputs.loss(predicted(module, batch), batch, module.training), module.penalty()
        return (value[0] + penalty * value[1], value[1]) if isinstance(value, tuple) else value + penalty

    def measure(module: KerasModule, batch: Any) -> dict[str, Any]:
        with module.own_device():
            return outputs.metrics(predicted(module, batch), batch)

    workload = Workload(model=build, loss=total_loss, metrics=measure if outputs.first_metric else None, **members)
    if optimizer is None and _OF_AN_OPTIMIZER.isdisjoint(workload.recipe.model_fields_set):
        optimizer = getattr(first, "optimizer", None) if compiled else None
    return _with_optimizer(workload, optimizer, keras)


def keras_on_torch() -> Any:
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = require("keras")
    if (backend := keras.backend.backend()) != "torch":
        raise InputError(f"Keras is on its {backend} back end. Set KERAS_BACKEND=torch before keras is imported.")
    return keras


def _with_optimizer(workload: Workload, given: Any, keras: Any) -> Workload:
    if not isinstance(given, str | keras.optimizers.Optimizer):
        return dataclasses.replace(workload, optimizer=given)
    prototype, rows = workload.recipe, count_rows(workload)
    optimizer, schedule = optimizer_and_schedule(
        given, keras, count_steps(prototype, rows, total_samples(prototype, rows))
    )
    return dataclasses.replace(workload, optimizer=optimizer, schedule=workload.schedule or schedule)
