"""How far the results of a fast path are from eager ones."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from rampup.engine.torch.slices import local


def on_host(tensors: Sequence[Tensor | None]) -> list[Tensor | None]:
    """Copies, so that a comparison takes none of the device's memory."""
    return [None if each is None else local(each).detach().to("cpu", copy=True) for each in tensors]


def distance(ones: Sequence[Tensor | None], others: Sequence[Tensor | None] | None = None) -> float:
    """The 2-norm of all differences, or of `ones` alone. None counts as zeros, and equal infinities as equal."""
    square = 0.0
    for one, other in zip(ones, others or [None] * len(ones), strict=True):
        if one is not None and other is not None:
            square += _square(_difference(one, other.to(one.device)))
        elif (present := other if one is None else one) is not None:
            square += _square(present)
    return math.sqrt(square)


def _difference(one: Tensor, other: Tensor) -> Tensor:
    if one.layout != torch.strided or other.layout != torch.strided:
        return one.to_sparse(1) - other.to_sparse(1) if one.is_sparse != other.is_sparse else one - other
    if not (one.is_floating_point() or one.is_complex()):
        return one.double() - other.double()
    return torch.where((one == other) | (one.isnan() & other.isnan()), 0, one - other)


def _square(tensor: Tensor) -> float:
    values = tensor.coalesce().values() if tensor.is_sparse else tensor
    return float(values.abs().double().square().sum())
