"""`strategy=ddp`: the mean of the ranks' dense gradients."""

from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors
from torch.autograd.function import BackwardCFunction
from torch.nn.parallel import DistributedDataParallel

from rampup.engine.torch.graph import leaves_of, nodes_of


class Reducer:
    """Runs the backward passes of a step, and has DDP average their gradients.

    DDP finds the parameters that a step does not use by walking the loss's graph. Reentrant checkpointing hides its
    parameters from that walk, so with it the gradients travel after the backward pass and not during it.
    """

    def __init__(self, parameters: Sequence[nn.Parameter], device: torch.device) -> None:
        self._parameters = parameters
        # DDP waits for at least one gradient from each rank, even from one whose rows used no dense parameter.
        self._anchor = nn.Parameter(torch.zeros((), device=device))
        self._trained: list[bool] = []
        self._ddp: DistributedDataParallel | None = None
        self._hides_parameters: bool | None = None  # Not known until the first backward pass.

    def backward(self, total: Tensor, factor: float, first: bool, last: bool) -> None:
        """Adds a micro-batch's gradient times `factor`. After a step's last, each gradient is the ranks' mean."""
        if first or self._ddp is None:
            self._ddp = self._over_trained_parameters()
        total = total + 0 * self._anchor
        if last and self._hides_parameters is False and not _has_checkpoint(total):
            self._ddp(total).backward(total.new_full((), factor))
            return
        shown = {id(leaf) for leaf in leaves_of(total)} if self._hides_parameters is None else None
        total.backward(total.new_full((), factor))
        if shown is not None:
            self._hides_parameters = any(each.grad is not None and id(each) not in shown for each in self._parameters)
        if last:
            self._ddp(0 * self._anchor).backward()

    def _over_trained_parameters(self) -> DistributedDataParallel:
        """It is built after a forward pass, which gives lazy modules their shapes, and anew once a weight thaws."""
        self._anchor.grad = None
        trained = [each.requires_grad and not nn.parameter.is_lazy(each) for each in self._parameters]
        if self._ddp is not None and trained == self._trained:
            return self._ddp
        if self._ddp is not None:
            self._ddp._remove_autograd_hooks()
        self._trained = trained
        parameters = [each for each, is_trained in zip(self._parameters, trained, strict=True) if is_trained]
        held = _Holder([self._anchor, *parameters])
        return DistributedDataParallel(held, find_unused_parameters=True, gradient_as_bucket_view=True, init_sync=False)


class _Holder(nn.Module):
    """All that DDP needs to see: the parameters, and a loss that it takes for their module's output."""

    def __init__(self, parameters: Sequence[nn.Parameter]) -> None:
        super().__init__()
        self.held = nn.ParameterList(parameters)

    def forward(self, total: Tensor) -> Tensor:
        return total


def _has_checkpoint(total: Tensor) -> bool:
    return any(isinstance(node, BackwardCFunction) and "Checkpoint" in type(node).__name__ for node in nodes_of(total))


def average_after_backward(parameters: Sequence[nn.Parameter], ranks: int) -> None:
    """Averages gradients that are already there, for backward passes inside which DDP could not send them."""
    dist.all_reduce(users := torch.tensor([each.grad is not None for each in parameters], dtype=torch.int64))
    by_type: dict[torch.dtype, list[Tensor]] = {}
    for parameter, count in zip(parameters, users.tolist(), strict=True):
        if count:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            by_type.setdefault(parameter.dtype, []).append(parameter.grad)
    for gradients in by_type.values():
        dist.all_reduce(joined := _flatten_dense_tensors(gradients).div_(ranks))
        torch._foreach_copy_(gradients, _unflatten_dense_tensors(joined, gradients))
