"""The forms that a loss or a metric may take, each reduced to a total and a weight."""

import math
from typing import Any

import torch
from torch import Tensor

from rampup.errors import InputError


def total_and_weight(value: Any, rows: int, what: str) -> tuple[Tensor, Tensor | None]:
    """The weight is None where it is simply the number of rows.

    A scalar is taken as the whole batch's. It is multiplied in float64, so that dividing by the rows undoes it exactly.
    """
    if isinstance(value, Tensor) and value.shape == (rows,):
        return _sum(value), None
    if isinstance(value, tuple | list) and len(value) == 2 and all(hasattr(part, "shape") for part in value):
        totals, weights = (_per_row(part, rows, what) for part in value)
        return _sum(totals), _sum(weights.detach()).to(totals.device)
    if is_scalar(value, rows):
        return torch.as_tensor(value, dtype=torch.float64).reshape(()) * rows, None
    return _sum(_per_row(value, rows, what)), None


def is_scalar(value: Any, rows: int) -> bool:
    """One number in any shape, unless that is one value for the one row."""
    shape = getattr(value, "shape", None)
    if shape is None:
        return isinstance(value, int | float)
    return shape == () or (math.prod(shape) == 1 and rows > 1)


def as_number(scalar: Any) -> float:
    return float(torch.as_tensor(scalar, dtype=torch.float64).detach())


def _per_row(value: Any, rows: int, what: str) -> Tensor:
    shape = getattr(value, "shape", None)
    if shape not in ((rows,), (rows, 1)):
        got = f"a {type(value).__name__}" if shape is None else f"shape {tuple(shape)}"
        raise InputError(
            f"{what} gave {got} for a batch of {rows} rows. Return one value per row, shape ({rows},), for instance "
            "with .flatten(1).mean(1); or (totals, weights), each of that shape; or one scalar."
        )
    return torch.as_tensor(value)


def _sum(values: Tensor) -> Tensor:
    """Half precision could overflow, and whole numbers would lose count in float32."""
    return values.sum(dtype=torch.float32 if values.is_floating_point() and values.itemsize < 8 else torch.float64)
