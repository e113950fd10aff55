"""Keras's losses and metrics, in the forms that rampup can add up over devices."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from rampup.errors import InputError, unknown
from rampup.workload import Pooled

Metric = Callable[[Any, Any], Any]
# Takes the targets, the outputs and the rows' weights, and gives one of the forms of a workload's loss or metric.
Score = Callable[[Tensor, Tensor, Tensor | None], Any]

_SHORT_NAMES = {"mae": "mean_absolute_error", "mse": "mean_squared_error"}


def as_loss(loss: Any, keras: Any) -> Score:
    try:
        loss = keras.losses.get(loss)
    except ValueError:
        raise unknown("Keras loss", str(loss), _names_in(keras.losses)) from None
    if (reduction := getattr(loss, "reduction", None)) == "sum":
        raise InputError("A loss that is summed over the batch changes with its size. Leave reduction= out.")
    function = loss.call if isinstance(loss, keras.losses.Loss) else loss

    def per_value(targets: Tensor, outputs: Tensor) -> Any:
        """As in `fit`, both are floats, and targets get the last axis that a single output has."""
        targets = _like(outputs, targets)
        return function(*(keras.ops.cast(each, keras.config.floatx()) for each in (targets, outputs)))

    return partial(_by_row, per_value, reduction == "mean_with_sample_weight")


def as_metric(name: str, given: Any, keras: Any) -> Score:
    if given in ("accuracy", "acc"):
        return partial(_by_row, partial(_accuracy, keras.metrics), True)
    if isinstance(given, str):
        function = getattr(keras.metrics, _SHORT_NAMES.get(given, given), None)
        try:
            given = function or keras.metrics.get(given)
        except ValueError:
            raise unknown("Keras metric", given, _names_in(keras.metrics)) from None
    given = given() if isinstance(given, type) else given
    if isinstance(given, keras.metrics.Metric):
        return partial(_pooled, given)
    if not callable(given):
        raise InputError(
            f"The metric {name!r} must be a name, a Keras metric, or a function with a value for each row."
        )
    return partial(_by_row, given, True)


def name_of(metric: Any) -> str:
    return metric if isinstance(metric, str) else str(getattr(metric, "name", None) or metric.__name__)


def class_weights(by_class: Mapping[int, float], targets: Tensor, outputs: Tensor) -> Tensor:
    """A class that is not named weighs 1."""
    is_one_hot = targets.ndim > 1 and targets.shape[-1] > 1 and targets.shape == outputs.shape
    labels = targets.argmax(-1) if is_one_hot else targets.squeeze(-1) if targets.ndim > 1 else targets
    weights = torch.ones(labels.shape, dtype=outputs.dtype, device=labels.device)
    for label, weight in by_class.items():
        weights = weights.masked_fill(labels.round() == label, weight)
    return weights


def _names_in(module: Any) -> list[str]:
    return [name for name in dir(module) if name[0].islower()]


def _by_row(function: Metric, over_weights: bool, truth: Tensor, predicted: Tensor, weights: Tensor | None) -> Any:
    """Gives each row's mean; or its sum and its divisor, if values are masked or the mean is `over_weights`."""
    values = function(truth, predicted)
    masks = [mask for each in (predicted, values) if (mask := getattr(each, "_keras_mask", None)) is not None]
    counted = _spread(masks[0] & masks[-1], values) if masks else None
    if weights is not None:
        weights = _spread(weights, values).to(values.dtype)
        if over_weights:
            counted = weights if counted is None else counted * weights
        else:
            values = values * weights
    if counted is None:
        return values.reshape(len(values), -1).mean(1)
    return (values * counted).reshape(len(values), -1).sum(1), counted.reshape(len(values), -1).sum(1)


def _spread(factors: Tensor, values: Tensor) -> Tensor:
    """Gives the factors of rows or of time steps to each of their values."""
    shape = (*factors.shape, *[1] * values.ndim)[: values.ndim]
    return factors.reshape(shape).expand_as(values)


def _like(outputs: Tensor, targets: Tensor) -> Tensor:
    return targets[..., None] if outputs.shape == (*targets.shape, 1) else targets


def _pooled(metric: Any, truth: Tensor, predicted: Tensor, weights: Tensor | None) -> Pooled:
    """A metric object keeps counts of its own, so it is given all rows at once."""
    if (mask := getattr(predicted, "_keras_mask", None)) is not None:
        weights = mask.to(predicted.dtype) * (1 if weights is None else _spread(weights, mask))
    return Pooled(partial(_result, metric), _like(predicted, truth), predicted, *([] if weights is None else [weights]))


def _result(metric: Any, *columns: Any) -> float:
    metric.reset_state()
    metric.update_state(*map(torch.as_tensor, columns))
    if (result := torch.as_tensor(metric.result())).numel() != 1:
        raise InputError(
            f"The metric {metric.name!r} gives {result.numel()} values. Give it an average or one threshold."
        )
    return float(result)


def _accuracy(metrics: Any, targets: Tensor, outputs: Tensor) -> Any:
    """Gives the kind of accuracy that the shapes call for, as in `compile`."""
    if outputs.shape[-1] == 1:
        return metrics.binary_accuracy(targets.reshape(outputs.shape), outputs)
    one_hot = targets.shape == outputs.shape
    return (metrics.categorical_accuracy if one_hot else metrics.sparse_categorical_accuracy)(targets, outputs)
