"""Keras 3 models, which on Keras's PyTorch back end train in the one loop like any other."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rampup.errors import InputError, unknown
from rampup.extras import require
from rampup.loader.randomness import lent_generators
from rampup.workload import Workload

Metric = Callable[[Any, Any], Any]

_SHORT_NAMES = {"mae": "mean_absolute_error", "mse": "mean_squared_error"}
_ERRORS = re.compile(r"ma[ep]e?|msl?e|.*(error|crossentropy|hinge|divergence)|huber|log_cosh|poisson")


def from_keras(
    model: Callable[[], Any],
    *,
    loss: Any,
    metrics: Mapping[str, str | Metric] | Sequence[str] = (),
    inputs: str | Sequence[str] = "x",
    targets: str = "y",
    **members: Any,
) -> Workload:
    """A workload from what `compile` and `fit` would be given.

    Args:
        model: Builds a fresh Keras model, whose weights exist, as they do once it has an `Input`.
        loss: A Keras loss, by name, as an object or as a function. The model's regularisation losses are added to it.
        metrics: By name, functions of `(targets, outputs)` with a value for each row, or names in `keras.metrics`.
            A list of such names also serves, and so do "accuracy", "mae" and "mse".
        inputs: The column that the model takes, or a list of them.
        targets: The column that the loss and the metrics compare its output with.
        members: `train`, `recipe`, and any other members of `Workload`.
    """
    os.environ.setdefault("KERAS_BACKEND", "torch")
    keras = require("keras")
    if (backend := keras.backend.backend()) != "torch":
        raise InputError(f"Keras is on its {backend} back end. Set KERAS_BACKEND=torch before keras is imported.")
    if not callable(model) or isinstance(model, keras.Model):
        raise InputError("Each run needs a fresh model. Give from_keras a function that builds one.")
    per_value = _unreduced(loss, keras)
    named = metrics if isinstance(metrics, Mapping) else {str(each): each for each in metrics}
    measures = {name: _metric(name, each, keras) for name, each in named.items()}
    if isinstance(first := next(iter(named.values()), None), str) and _ERRORS.fullmatch(first):
        members.setdefault("higher_is_better", False)

    with lent_generators():  # This imports TensorFlow if it is there, which each `build` would otherwise wait for.
        keras.utils.set_random_seed(0)

    def build() -> KerasModule:
        keras.backend.clear_session(free_memory=False)  # Or the layers' names, and so the weights', would count on.
        keras.utils.set_random_seed(torch.initial_seed() % 2**32)
        return KerasModule(model())

    def outputs(module: KerasModule, batch: Any) -> Any:
        if isinstance(inputs, str):
            return module(batch[inputs])
        by_name = isinstance(getattr(module.keras, "input", None), Mapping)
        return module({name: batch[name] for name in inputs} if by_name else [batch[name] for name in inputs])

    def total_loss(module: KerasModule, batch: Any) -> Any:
        totals, counts = _by_row(per_value, predicted=outputs(module, batch), truth=batch[targets])
        return totals + module.penalty() if counts is None else (totals + module.penalty() * counts, counts)

    def measure(module: KerasModule, batch: Any) -> dict[str, Any]:
        predicted = outputs(module, batch)
        found = {name: _by_row(function, batch[targets], predicted) for name, function in measures.items()}
        return {name: pair[0] if pair[1] is None else pair for name, pair in found.items()}

    return Workload(model=build, loss=total_loss, metrics=measure if measures else None, **members)


class KerasModule(nn.Module):
    """A Keras model as a module. Its variables go under their Keras paths, such as `variables.dense/kernel`."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        if not getattr(model, "weights", None):
            raise InputError("The Keras model has no weights yet. Begin it with keras.Input(shape), or call its build.")
        self._outside = (model,)  # In a tuple, so that its weights are not registered a second time.
        self.variables = nn.Module()
        for variable in model.weights:
            if variable.constraint is not None:
                raise InputError(f"{variable.path} has a constraint, which only Keras's optimizers apply. Remove it.")
            name = variable.path.replace(".", "_")
            while hasattr(self.variables, name):
                name += "_"
            if variable.trainable:
                self.variables.register_parameter(name, variable.value)
            else:  # Batch norm's statistics, which the ranks share as they do any buffers
                self.variables.register_buffer(name, variable.value.data)

    @property
    def keras(self) -> Any:
        return self._outside[0]

    def modules(self, remove_duplicate: bool = True) -> Iterator[nn.Module]:
        """Yields Keras's layers too, so that `check` finds their dropout and batch norm."""
        yield from super().modules()
        yield from self.keras._flatten_layers()

    def forward(self, inputs: Any) -> Any:
        # Keras has generators of its own. Seeded from torch's, they too follow the step and the rank.
        if self.training:
            for layer in self.keras._flatten_layers():
                for generator in layer._seed_generators:
                    generator.state.assign(torch.randint(2**30, (2,)))
        return self.keras(inputs, training=self.training)

    def penalty(self) -> Tensor | int:
        """The regularisation losses of the last call."""
        return sum(each.sum() for each in self.keras.losses)


def _by_row(function: Metric, truth: Tensor, predicted: Tensor) -> tuple[Tensor, Tensor | None]:
    """Gives each row's mean; or, if Keras has masked any values, its sum and its count of those that are left."""
    values = function(truth, predicted)
    masks = [mask for each in (predicted, values) if (mask := getattr(each, "_keras_mask", None)) is not None]
    if not masks:
        return values.reshape(len(values), -1).mean(1), None
    counted = (masks[0] & masks[-1]).reshape(len(values), -1)
    return (values.reshape(*counted.shape, -1).mean(2) * counted).sum(1), counted.sum(1)


def _unreduced(loss: Any, keras: Any) -> Metric:
    try:
        loss = keras.losses.get(loss)
    except ValueError:
        raise unknown("Keras loss", str(loss), filter(str.islower, dir(keras.losses))) from None
    if getattr(loss, "reduction", None) == "sum":
        raise InputError("A loss that is summed over the batch changes with its size. Leave reduction= out.")
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss

    def per_value(targets: Tensor, outputs: Tensor) -> Any:
        """As in `fit`, both are floats, and targets get the last axis that a single output has."""
        targets = targets[..., None] if outputs.shape == (*targets.shape, 1) else targets
        return function(*(keras.ops.cast(each, keras.config.floatx()) for each in (targets, outputs)))

    return per_value


def _metric(name: str, given: str | Metric, keras: Any) -> Metric:
    if given in ("accuracy", "acc"):
        return partial(_accuracy, keras.metrics)
    function: Any = getattr(keras.metrics, _SHORT_NAMES.get(given, given), None) if isinstance(given, str) else given
    if not callable(function) or isinstance(function, type | keras.metrics.Metric):
        raise InputError(
            f"The metric {name!r} must be a function with a value for each row, such as 'sparse_categorical_accuracy'. "
            "Keras's metric objects keep counts of their own, which ranks cannot add up."
        )
    measure: Metric = function
    return measure


def _accuracy(metrics: Any, targets: Tensor, outputs: Tensor) -> Any:
    """Gives the kind of accuracy that the shapes call for, as in `compile`."""
    if outputs.shape[-1] == 1:
        return metrics.binary_accuracy(targets.reshape(outputs.shape), outputs)
    one_hot = targets.shape == outputs.shape
    return (metrics.categorical_accuracy if one_hot else metrics.sparse_categorical_accuracy)(targets, outputs)
