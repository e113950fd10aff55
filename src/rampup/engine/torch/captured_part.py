"""What of a step goes into a CUDA graph."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils._pytree import tree_leaves

from rampup.engine.context import RunContext
from rampup.engine.torch.python_state import python_state
from rampup.engine.torch.seeding import Seeder
from rampup.engine.torch.stepping import Stepper
from rampup.engine.torch.temporary_changes import replaced
from rampup.engine.torch.update import Loss
from rampup.loader.batch import Share
from rampup.loader.order import Span
from rampup.recipe.schedule import Step


class CapturedPart:
    """Implements `step_graph.Capturable`: the whole step, or else the forward and backward passes."""

    def __init__(self, run: RunContext, stepper: Stepper, seeder: Seeder) -> None:
        self._run, self._stepper, self._seeder = run, stepper, seeder
        self._optimizer = optimizer = stepper.update.optimizer
        self.parameters: Sequence[Tensor] = stepper.parameters
        self.spans: Sequence[Span] = ()  # of the current step
        self._has_hooks = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        self._rates = [torch.zeros((), device=stepper.update.device) for _ in optimizer.param_groups]

    @property
    def is_whole(self) -> bool:
        return self._run.world.size == 1 and not self._has_hooks and self._stepper.update.stays_on_the_device()

    def compute(self, step: Step, shares: Sequence[Share], for_capture: bool) -> Loss:
        stepper, is_whole = self._stepper, self.is_whole
        with replaced([(stepper, "part_done", lambda part: None)]):  # A profiler would wait for the device.
            loss = stepper.gradients(step, iter(shares), self.spans)
            if not is_whole:
                return loss
            with self._rates_from_the_device() if for_capture else nullcontext():
                return stepper.finish(step, loss)

    @contextmanager
    def _rates_from_the_device(self) -> Iterator[None]:
        groups = self._optimizer.param_groups
        before = [dict(group) for group in groups]
        for group, rate in zip(groups, self._rates, strict=True):
            group.update(lr=rate, capturable=True)
        try:
            with warnings.catch_warnings(action="ignore"):  # that the rehearsal is not captured
                yield
        finally:
            for group, settings in zip(groups, before, strict=True):
                group.clear()
                group.update(settings)

    def prepare_replay(self) -> None:
        if self.is_whole:
            for group, rate in zip(self._optimizer.param_groups, self._rates, strict=True):
                rate.fill_(group["lr"])

    def seed(self, step: Step) -> None:
        self._seeder.seed(self._run.spec.seed, "step", step.number)

    def changing_tensors(self) -> list[Tensor]:
        scale = self._stepper.update.scale
        buffers = [each for each in self._stepper.objective.buffers() if not is_lazy(each)]
        return [*buffers, *self._optimizers_tensors(), *([scale.numbers] if scale else [])]

    def python_state(self) -> dict[str, Any]:
        roots = {"model": self._stepper.objective.model, "loss": self._run.workload.loss}
        found = python_state(roots, replayed={id(each) for each in (*self.parameters, *self.changing_tensors())})
        if self.is_whole:
            settings = [
                {key: value for key, value in group.items() if key not in ("lr", "params")}
                for group in self._optimizer.param_groups
            ]
            found["the optimizer"] = repr(settings), [each.data_ptr() for each in self._optimizers_tensors()]
        return found

    def _optimizers_tensors(self) -> list[Tensor]:
        states = list(self._optimizer.state.values()) if self.is_whole else []
        return [leaf for leaf in tree_leaves(states) if isinstance(leaf, Tensor)]
