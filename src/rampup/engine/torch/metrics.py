"""The metrics of one share, in forms that can be added up over shares. Nothing here waits for the device."""

import dataclasses
from collections.abc import Callable
from functools import partial
from numbers import Number
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rampup.engine.backend import Sum
from rampup.engine.evaluation import named_metrics
from rampup.engine.scalars import CHANGES_FORM, Scalar
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.reduction import as_number, is_scalar, total_and_weight
from rampup.errors import InputError
from rampup.loader.batch import Share
from rampup.workload import Pooled


def measure(objective: Objective, metrics: Callable[[Any, Any], Any], share: Share) -> dict[str, Sum | Pooled | Scalar]:
    """Metrics are watched until a call has shown that none of them is a scalar."""
    rows = len(share.rows)
    if metrics in objective.without_scalars:
        values = named_metrics(objective.call(metrics, share.data))
        return {name: _measured(value, share, name) for name, value in values.items()}
    watch = objective.watch(share.data, rows)
    values = named_metrics(objective.call(partial(watch.run, metrics), share.data))
    scalars = {name for name, value in values.items() if watch.is_scalar(value)}
    if not scalars:
        objective.without_scalars.append(metrics)
    return {
        name: as_metric(watch.scalar(value), value, rows)
        if name in scalars and share.real
        else _measured(value, share, name)
        for name, value in values.items()
    }


def as_metric(scalar: Scalar, value: Any, rows: int) -> Scalar:
    total, weight, value = map(_kept, (scalar.total, scalar.weight, value))
    return dataclasses.replace(scalar, total=total, weight=weight, value=value, rows=rows)


def _kept(number: Any) -> Any:
    """A copy, since the workload may use its memory again before it is read."""
    return number.detach().clone() if isinstance(number, Tensor) else as_number(number)


def _measured(value: Any, share: Share, name: str) -> Sum | Pooled | Scalar:
    if isinstance(value, Pooled):
        columns = (_column(column, len(share.rows), repr(name)) for column in value.columns)
        return Pooled(value.function, *(column[: share.real] for column in columns))
    if share.real > 1 and is_scalar(value, share.real):  # With one row, it is that row's value after a `squeeze()`.
        return as_metric(Scalar(0, 0, flaw=CHANGES_FORM), value, share.real)
    total, weight = total_and_weight(value, len(share.rows), f"The metric {name!r}")
    return Sum(_kept(total), share.real if weight is None else _kept(weight)) if share.real else Sum(0, 0)


def _column(column: Any, rows: int, what: str) -> Any:
    """A list of anything but numbers, such as text or boxes, becomes an array of objects."""
    is_tensor = isinstance(column, Tensor)
    column = tree_map_only(Tensor, partial(_as_array, queued=is_tensor or isinstance(column, list)), column)
    if isinstance(column, list) and not all(isinstance(each, Number | np.bool_) for each in column):
        column = np.fromiter(column, object, len(column))
    shape = np.shape(column)
    if shape[:1] != (rows,):
        raise InputError(f"{what} has a column of shape {shape}. It needs one entry for each of {rows} rows.")
    return column if is_tensor else np.array(column)


def _as_array(tensor: Tensor, queued: bool) -> Any:
    """If the copy from a GPU is `queued`, the array is filled once the queue has come so far."""
    kind = torch.float32 if tensor.dtype == torch.bfloat16 else tensor.dtype
    return tensor.detach().resolve_conj().to("cpu", kind, non_blocking=queued and tensor.is_cuda, copy=True).numpy()
