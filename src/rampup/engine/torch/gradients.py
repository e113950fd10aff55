"""Norms and clipping, for dense and sparse gradients alike. A sparse one holds each row's sum once."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from rampup.engine.torch.slices import is_slice, local


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors that share memory with the gradients, or with this rank's slices of them."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [gradient._values() if gradient.is_sparse else local(gradient) for gradient in gradients]


def total_norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    """The 2-norm over all their gradients, the same on all ranks."""
    sliced = [parameter for parameter in parameters if is_slice(parameter)]
    if not sliced:
        return _norm(parameters, device)
    dist.all_reduce(square := _norm(sliced, device).double().square())
    return (square + _norm([each for each in parameters if not is_slice(each)], device).double().square()).sqrt()


def _norm(parameters: Sequence[Tensor], device: torch.device) -> Tensor:
    gradients = gradients_of(parameters)
    return torch.nn.utils.get_total_norm(gradients) if gradients else torch.zeros((), device=device)


def multiply(gradients: list[Tensor], factor: float | Tensor) -> None:
    if gradients:
        if isinstance(factor, Tensor):  # On a GPU, only one of the gradients' type takes a single kernel.
            factor = factor.to(torch.promote_types(gradients[0].dtype.to_real(), torch.float32))
        torch._foreach_mul_(gradients, factor)


def clip(gradients: list[Tensor], norm: Tensor, max_norm: float) -> None:
    multiply(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
