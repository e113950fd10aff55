"""From the ranks' summed gradients to new weights. Whether a step is skipped is decided on the device."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rampup.engine import hardware
from rampup.engine.backend import GROWTH_INTERVAL, HOPELESS_OVERFLOWS, LossScale, Sum
from rampup.engine.scalars import Guard
from rampup.engine.torch import sparse
from rampup.engine.torch.gradients import clip, gradients_of, multiply, total_norm
from rampup.engine.torch.optimizers import BuiltOptimizer, fuse, is_wholly_fused, works_row_by_row
from rampup.engine.torch.slices import is_sharded
from rampup.engine.torch.temporary_changes import replaced


class Loss(NamedTuple):
    """A rank's loss in one step."""

    total: Tensor
    weight: Tensor | int  # a tensor if the loss has weights of its own, and otherwise the rows
    taken: Tensor | None = None  # whether the step was, if that was in doubt


def added_up(losses: Sequence[Loss]) -> tuple[Sum, int]:
    """Gives the loss of the steps that were taken, and how many were not. It waits for the device."""
    doubts = [loss.taken for loss in losses if loss.taken is not None]
    answers = iter(torch.stack(doubts).tolist() if doubts else ())
    taken = [loss for loss in losses if loss.taken is None or next(answers)]
    return Sum(_sum([loss.total for loss in taken]), _sum([loss.weight for loss in taken])), len(losses) - len(taken)


def _sum(numbers: Sequence[Tensor | int]) -> float:
    tensors = [each for each in numbers if isinstance(each, Tensor)]
    on_device = float(torch.stack(tensors).sum(dtype=torch.float64)) if tensors else 0.0
    return on_device + sum(each for each in numbers if not isinstance(each, Tensor))


class DeviceLossScale:
    """A `LossScale` that lives on the device from one tally to the next. Once overflows are hopeless, it stays so."""

    def __init__(self, device: torch.device) -> None:
        self.numbers = torch.zeros(3, dtype=torch.float64, device=device)
        self.value, self._good_steps, self._overflows = self.numbers

    def load(self, scale: LossScale) -> None:
        self.value.fill_(scale.value)
        self._good_steps.fill_(scale.good_steps)
        self._overflows.fill_(scale.overflows_in_a_row)

    def fetched(self) -> LossScale:
        value, good_steps, overflows = self.numbers.tolist()
        return LossScale(value, int(good_steps), int(overflows))

    def accepts(self, norm: Tensor, counts: Tensor | None) -> Tensor:
        """As `LossScale.accepts`. A step that `counts` says is skipped anyway changes nothing."""
        is_good: Tensor = norm.isfinite() & (self._overflows < HOPELESS_OVERFLOWS)
        good_steps = (self._good_steps + 1) * is_good
        factor = torch.where(is_good, 1 + (good_steps % GROWTH_INTERVAL == 0), 0.5)
        after = torch.stack([self.value * factor, good_steps, (self._overflows + 1) * ~is_good])
        self.numbers.copy_(after if counts is None else torch.where(counts, after, self.numbers))
        return is_good if counts is None else is_good & counts


class Update:
    def __init__(self, built: BuiltOptimizer, model: nn.Module, native: Sequence[Tensor], device: torch.device) -> None:
        """`native` are the tables that the workload itself made sparse."""
        self.optimizer, self._recipe, self.device = built.optimizer, built.recipe, device
        self._parameters, self.tables = list(model.parameters()), sparse.sparse_weights(model)
        self.scale = DeviceLossScale(device) if built.recipe.precision == "fp16" else None
        self.takes_repeated_rows = hardware.has_a_queue(device) and works_row_by_row(built)
        # The user's own optimizer may rely on the sparse gradients that the user's own tables give it.
        is_fused = any(group.get("fused") for group in built.optimizer.param_groups)
        left_sparse = set(map(id, native)) if built.is_users and not is_fused else set()
        self._shrunk = [weight for weight in self.tables if id(weight) not in left_sparse]
        self._has_both_kinds = len(set(map(is_sharded, self._parameters))) > 1
        self._may_fuse = hardware.has_a_queue(device) and not left_sparse

    def stays_on_the_device(self) -> bool:
        """Whether the optimizer needs nothing from the host. On a GPU one of torch's is fused for that."""
        if self._may_fuse:
            self._may_fuse = False
            fuse(self.optimizer)
        return is_wholly_fused(self.optimizer)

    def apply(self, loss: Loss, rows: int, ranks: int, guard: Guard) -> Loss:
        """The gradients are of the total over the step's `rows`, and are corrected here to the loss's true weight."""
        correction: Tensor | None = None
        taken = None
        if isinstance(loss.weight, Tensor):
            divisor = _divisor(loss.weight, ranks, guard)
            taken = divisor != 0
            correction = rows / torch.where(taken, divisor, 1)
        if self.scale:
            correction = (1 if correction is None else correction) / self.scale.value
        if correction is not None:
            multiply(gradients_of(self._parameters), correction)
        if self.scale or self._recipe.clip_norm:
            norm = total_norm(self._parameters, self.device)
            if self.scale:  # The gradients are already summed, so all ranks reach the same answer.
                taken = self.scale.accepts(norm, taken)
            if self._recipe.clip_norm:
                clip(gradients_of(self._parameters), norm, self._recipe.clip_norm)
        if taken is None or self.stays_on_the_device() or taken:
            touched = sparse.only_touched_rows(self._shrunk, self.optimizer) if self._shrunk else nullcontext()
            with touched, _kinds_apart(self.optimizer) if self._has_both_kinds else nullcontext():
                if taken is None or not is_wholly_fused(self.optimizer):
                    self.optimizer.step()
                else:
                    self._step_if(taken)
        return Loss(loss.total, loss.weight, taken)

    def _step_if(self, taken: Tensor) -> None:
        """Has a fused kernel do nothing if the step is not taken, in the way of torch's `GradScaler`."""
        optimizer: Any = self.optimizer
        for group in optimizer.param_groups:  # A first step that is skipped would leave SGD's momentum unwritten.
            for parameter in group["params"] if group.get("momentum") else ():
                if parameter.grad is not None and optimizer.state[parameter].get("momentum_buffer") is None:
                    optimizer.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        optimizer.found_inf = (~taken).float()
        try:
            optimizer.step()
        finally:
            del optimizer.found_inf


def _kinds_apart(optimizer: torch.optim.Optimizer) -> AbstractContextManager[None]:
    """One kernel cannot take FSDP's tensors and the plain slices of tables together, so each group is split."""
    groups = [
        group | {"params": [each for each in group["params"] if is_sharded(each) == kind]}
        for group in optimizer.param_groups
        for kind in (True, False)
    ]
    return replaced([(optimizer, "param_groups", groups)])


def _divisor(weight: Tensor, ranks: int, guard: Guard) -> Tensor:
    """As `Guard.divisor`, of the sum of the ranks' weights."""
    weight = weight.to(torch.float64, copy=True)
    if ranks > 1:
        dist.all_reduce(weight)
    return (weight.clamp(min=guard.least) if guard.least else weight) + guard.epsilon
