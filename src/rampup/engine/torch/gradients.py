"""Norms and clipping, for dense and (coalesced) sparse gradients alike."""

from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from rampup.engine.torch.fsdp import local


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Dense tensors that share memory with the gradients, or with this rank's slices of them."""
    gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
    return [gradient._values() if gradient.is_sparse else local(gradient) for gradient in gradients]


def total_norm(gradients: list[Tensor], sharded: bool) -> Tensor:
    """The 2-norm over all gradients, the same on all ranks."""
    norm = torch.nn.utils.get_total_norm(gradients)
    if sharded:
        dist.all_reduce(norm.square_())
        norm.sqrt_()
    return norm


def multiply(gradients: list[Tensor], factor: float | Tensor) -> None:
    if gradients:
        torch._foreach_mul_(gradients, factor)


def clip(gradients: list[Tensor], norm: Tensor, max_norm: float) -> None:
    multiply(gradients, (max_norm / (norm + 1e-6)).clamp(max=1.0))
