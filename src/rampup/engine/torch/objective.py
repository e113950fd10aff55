"""The loss of a share, as the module that FSDP wraps."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rampup.engine.context import RunContext
from rampup.engine.hardware import HALF_TYPES
from rampup.engine.scalars import CHANGES_FORM, Form, Guard, Parts, Scalar, loss_refusal
from rampup.engine.torch.kernels import CpuKernels
from rampup.engine.torch.reduction import is_scalar, total_and_weight
from rampup.engine.torch.scalar_tracing.watch import Watch
from rampup.recipe.recipe import FusedPart


def splits_loss(run: RunContext) -> bool:
    """Whether any step of the run is computed in parts."""
    return run.world.size * run.recipe.replicas > 1 or run.accumulates


class SplitLoss:
    """What the calls so far have shown of a loss that is computed in parts. Replicas share it."""

    def __init__(self) -> None:
        self.is_scalar: bool | None = None  # A scalar is watched in every call, and so runs eagerly.
        self.guard = Guard()  # with which the loss itself would divide a whole batch
        self._parts = Parts()

    def weigh(self, value: Any, rows: int, watch: Watch | None) -> tuple[Tensor, Tensor | None]:
        scalar = watch.is_scalar(value) if watch else is_scalar(value, rows)
        if self.is_scalar is None:
            self.is_scalar = scalar
        if scalar and watch and self.is_scalar:
            return self._weigh_scalar(watch.scalar(value))
        if scalar and rows > 1:  # With one row, it is that row's value after a `squeeze()`.
            raise loss_refusal(CHANGES_FORM)
        total, weight = total_and_weight(value, rows, "The loss")
        if self.is_scalar and weight is None:  # All ranks must agree on whether there are weights to add up.
            return self._weigh_scalar(Scalar(total, total.new_full((), rows), Form((1,), by_rows=True)))
        return total, weight

    def compare(self, gather: Callable[[Any], list[Any]]) -> None:
        """Refuses a scalar whose form differs between the ranks. Each rank holds later calls to its first by itself."""
        for form in filter(None, gather(self._parts.first)):
            if flaw := self._parts.flaw_of(Scalar(0, 0, form)):
                raise loss_refusal(flaw)

    def _weigh_scalar(self, scalar: Scalar) -> tuple[Tensor, Tensor]:
        if flaw := self._parts.flaw_of(scalar):
            raise loss_refusal(flaw)
        if not scalar.form.empty:
            self.guard = scalar.guard
        return scalar.total, scalar.weight


class Objective(nn.Module):
    """Calls the workload's loss with the bare model, so the loss may use any of the model's methods."""

    def __init__(self, run: RunContext, model: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.model = model
        recipe = run.recipe
        self._device_type, self._half = device.type, HALF_TYPES.get(recipe.precision)
        self._loss = run.workload.loss
        self.compiled: Callable[..., Any] | None = None  # the loss, once its compilation is being tried or has held
        self.compile_failure: Exception | None = None  # after which it runs eagerly
        share = recipe.batch_size // (run.world.size * recipe.replicas)
        self.usual_rows = min(share, recipe.micro_batch_size or share)
        self._kernels: Callable[[], AbstractContextManager[Any]] = nullcontext
        parts: tuple[FusedPart, ...] = ("lookups", "dropout", "lstm")
        if device.type == "cpu" and any(map(recipe.fuses, parts)):
            self._kernels = partial(CpuKernels, *map(recipe.fuses, parts))
        self._rows_first = run.feeds["train"].collate is None
        self._is_split = splits_loss(run)
        self.split = SplitLoss()
        self.without_scalars: list[Callable[..., Any]] = []  # metrics that need no watching

    def forward(self, work: Callable[[], Any]) -> Any:
        """The batch is inside `work`, or the wrappers would rebuild it without `mask` and `index`."""
        return work()

    def call(self, function: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`function(model, batch)`, with sharded weights gathered as it needs them."""
        return self(lambda: function(self.model, batch))

    def watch(self, batch: Any, rows: int) -> Watch:
        return Watch(batch, rows, self._rows_first)

    def loss(self, batch: Any, rows: int) -> tuple[Tensor, Tensor | None]:
        """The total and the weight of a share. A scalar that is split always has a tensor as its weight."""
        watch = self.watch(batch, rows) if self._is_split and self.split.is_scalar is not False else None
        # An epoch's short last batch is not worth a second compilation.
        compiled = self.compiled if rows >= self.usual_rows and watch is None else None
        kernels: AbstractContextManager[Any] = nullcontext() if compiled else self._kernels()
        with torch.autocast(self._device_type, self._half) if self._half else nullcontext(), kernels:
            value = watch.run(self._loss, self.model, batch) if watch else self._value(compiled, batch)
        return self.split.weigh(value, rows, watch) if self._is_split else total_and_weight(value, rows, "The loss")

    def _value(self, compiled: Callable[..., Any] | None, batch: Any) -> Any:
        if compiled:
            try:
                return compiled(self.model, batch)
            except torch._dynamo.exc.TorchDynamoException as error:
                self.compiled, self.compile_failure = None, error
        return self._loss(self.model, batch)
