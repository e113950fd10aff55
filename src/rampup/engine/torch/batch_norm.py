"""Batch norm over the whole global batch, however it is split over the ranks.

Every batch norm ends in `torch.batch_norm`, so that function is stood in for while a split step runs. This reaches
subclasses, plain calls of `F.batch_norm` and the forward passes that activation checkpointing repeats.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.instancenorm import _InstanceNorm

from rampup.engine.context import RunContext
from rampup.engine.torch.graph import nodes_of
from rampup.engine.torch.temporary_changes import replaced
from rampup.errors import InputError

_NATIVE, _FUNCTIONAL = torch.batch_norm, F.batch_norm
_UNCOMPILED = torch.compiler.disable(_FUNCTIONAL)
_INSTANCE_NORM = F.instance_norm
_LOCAL = "or accept the statistics of each part with --set batch_norm=local."


def splits_steps(run: RunContext) -> bool:
    """Whether some step of the run has parts that do not run side by side on ranks of their own."""
    return run.recipe.replicas > 1 or run.accumulates


@contextmanager
def batch_norm_frozen(model: nn.Module) -> Iterator[None]:
    """Batch norm uses its running statistics and does not move them."""
    norms = [module for module in model.modules() if isinstance(module, _BatchNorm) and module.training]
    for norm in norms:
        norm.eval()
    try:
        with replaced((layer, "_trainable", False) for layer in _keras_norms(model)):
            yield
    finally:
        for norm in norms:
            norm.train()


def batch_norm_by_row() -> AbstractContextManager[None]:
    """No batch norm looks at other rows. One without running statistics takes a mean of 0 and a variance of 1."""

    def by_row(input: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, *rest: Any) -> Tensor:
        if mean is None or variance is None:
            mean = (input if weight is None else weight).new_zeros(input.shape[1])
            variance = mean + 1
        return _NATIVE(input, weight, bias, mean, variance, False, *rest)

    return replaced([(torch, "batch_norm", by_row), (F, "_verify_batch_size", lambda size: None)])


def _keras_norms(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if hasattr(module, "moving_mean") and hasattr(module, "_moments")]


class BatchNorms:
    """Gives a model's batch norms the statistics that the recipe asks for, or refuses."""

    def __init__(self, run: RunContext, model: nn.Module) -> None:
        self._run, self._model = run, model
        self._splits_steps = splits_steps(run)
        self._over_ranks = run.recipe.batch_norm == "synced" and run.world.size > 1
        tracking = [each for each in model.modules() if isinstance(each, _InstanceNorm) and each.track_running_stats]
        self._tracks_instances = bool(tracking)
        self._norms = [*(module for module in model.modules() if isinstance(module, _BatchNorm)), *tracking]
        self._keras_norms = _keras_norms(model)
        self._in_parts, self._counts = False, True  # of the current call
        self._exchanged: list[Tensor] = []  # its statistics, as far as they have gradients
        if run.recipe.batch_norm == "synced" and (run.world.size > 1 or self._splits_steps):
            for name, module in model.named_modules():
                is_scripted = isinstance(module, torch.jit.ScriptModule)
                if is_scripted and module.training and "BatchNorm" in module.original_name:
                    raise InputError(
                        f"The batch norm {name!r} is TorchScript, which cannot see the whole of a batch that is split. "
                        f"Leave torch.jit out, {_LOCAL}"
                    )

    @property
    def layers(self) -> list[nn.Module]:
        return [*self._norms, *self._keras_norms]

    @property
    def exchanges(self) -> bool:
        """Whether the ranks meet inside a forward pass."""
        return self._over_ranks and bool(self.layers)

    def training(self, rows: int, real: int, in_parts: bool) -> AbstractContextManager[None]:
        """For the forward and backward pass of a global micro-batch of `rows` rows, `real` of them on this rank."""
        recipe, ranks = self._run.recipe, self._run.world.size
        if recipe.batch_norm == "local":
            share = min(recipe.batch_size // (ranks * recipe.replicas), recipe.micro_batch_size or math.inf)
            stray = rows < ranks * (2 if share > 1 else 1)  # Some rank has filler or one row. All ranks freeze alike.
            return batch_norm_frozen(self._model) if stray else nullcontext()
        in_parts = in_parts or self._splits_steps
        if ranks > 1 or in_parts or rows == 1 < recipe.batch_size:
            return self._standing_in(real, in_parts)
        return nullcontext()

    def evaluating(self, real: int) -> AbstractContextManager[None]:
        """A batch norm that keeps no running statistics uses the batch's in eval mode too."""
        return self._standing_in(real, in_parts=False) if self._over_ranks else nullcontext()

    def end_forward(self) -> None:
        """Meets any rank that still waits in a batch norm which this one did not reach."""
        if self._over_ranks and any(norm.training or norm.running_mean is None for norm in self._norms):
            self._counts_by_rank(place=-1, channels=0, count=0)

    def tied_to(self, total: Tensor) -> Tensor:
        """`total`, with a backward pass that reaches each batch norm that another rank's does, to meet it there."""
        if not self._exchanged:
            return total
        nodes = set(nodes_of(total))
        here = [each.grad_fn in nodes for each in self._exchanged]
        dist.all_reduce(anywhere := torch.tensor(here, dtype=torch.int64), group=self._group)
        for statistics, is_here, is_anywhere in zip(self._exchanged, here, anywhere.tolist(), strict=True):
            if is_anywhere and not is_here:
                total = total + 0 * statistics.sum()
        return total

    @contextmanager
    def _standing_in(self, real: int, in_parts: bool) -> Iterator[None]:
        self._in_parts, self._counts = in_parts, real > 0
        try:
            with replaced(self._stand_ins):
                yield
        finally:
            self._exchanged.clear()

    @cached_property
    def _stand_ins(self) -> list[tuple[object, str, object]]:
        changes: list[tuple[object, str, object]] = [
            (torch, "batch_norm", self._batch_norm),
            (F, "_verify_batch_size", lambda size: None),  # One row on this rank is enough.
            (nn.SyncBatchNorm, "forward", _BatchNorm.forward),  # Its own needs GPUs, and would count filler.
        ]
        if self._run.recipe.compile:
            changes.append((F, "batch_norm", _outside_the_graph))
        if self._run.world.size > 1 or self._splits_steps:
            for kind in {type(layer) for layer in self._keras_norms}:
                changes.append((kind, "_moments", lambda *arguments: self._keras_moments(*arguments)))
            if self._tracks_instances:
                changes.append((F, "instance_norm", torch.compiler.disable(self._instance_norm)))
        return changes

    def _batch_norm(
        self,
        input: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        training: bool,
        momentum: float,
        eps: float,
        cudnn_enabled: bool,
    ) -> Tensor:
        """`torch.batch_norm`, as if `input` held the rows of all ranks."""

        def native(training: bool) -> Tensor:
            return _NATIVE(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)

        if not training:
            return native(False)
        counts = self._counts_by_rank(self._places.get(id(weight), 0), input.shape[1], input.numel() // input.shape[1])
        if (count := sum(counts)) == 1:  # As in an epoch's last batch of one row. One value has no variance.
            if running_mean is None or self._run.recipe.batch_size == 1:
                raise InputError("Batch norm needs more than one row, and a batch has one. Change the batch size.")
            return native(False)
        if len(counts) == 1 or count == 0:
            return native(True)
        axes, by_channel = [0, *range(2, input.ndim)], (-1, *[1] * (input.ndim - 2))
        # Centred values lose no digits to a large mean, and are all that the backward pass keeps.
        origin = input.detach().mean(axes, dtype=torch.promote_types(input.dtype, torch.float32)).nan_to_num()
        values = input - origin.view(by_channel)
        mean, variance = self._moments(values, axes, counts, origin)
        if running_mean is not None and running_var is not None:
            running_mean.data.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.data.lerp_((variance.detach() * count / (count - 1)).to(running_var.dtype), momentum)
        scale = (variance + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - (mean - origin) * scale
        return (values * scale.view(by_channel) + shift.view(by_channel)).to(input.dtype)

    def _instance_norm(
        self,
        input: Tensor,
        running_mean: Tensor | None = None,
        running_var: Tensor | None = None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        use_input_stats: bool = True,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        """`F.instance_norm`. Its running statistics move by a mean over rows, so the ranks' can be averaged."""
        output = _INSTANCE_NORM(input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
        if use_input_stats and running_mean is not None and running_var is not None:
            counts = self._counts_by_rank(self._places.get(id(weight), 0), input.shape[1], len(input))
            for statistic in (running_mean, running_var):
                dist.all_reduce(statistic.data.mul_(counts[self._run.world.rank] / sum(counts)), group=self._group)
        return output

    def _keras_moments(self, layer: Any, values: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        values = values.movedim(layer.axis, -1)
        values = values.flatten(0, -2) if mask is None else values[mask.bool().expand(values.shape[:-1])]
        return self._moments(values, [0], self._counts_by_rank(0, values.shape[1], len(values)))

    def _moments(
        self, values: Tensor, axes: list[int], counts: list[int], origin: Tensor | int = 0
    ) -> tuple[Tensor, Tensor]:
        """The mean and the biased variance of `values + origin` over all ranks, as in Chan, Golub and LeVeque 1979."""
        variance, mean = torch.var_mean(values, axes, correction=0) if values.numel() else [values.sum(axes)] * 2
        own = torch.stack([variance, mean + origin])
        everyones = own[None]
        if len(counts) > 1:
            slots = [own if rank == self._run.world.rank else torch.zeros_like(own) for rank in range(len(counts))]
            everyones = _SumOverRanks.apply(torch.stack(slots), self._group)
            if everyones.requires_grad:
                self._exchanged.append(everyones)
        if not self._counts:  # Filler takes part in the backward pass's collective, and sends zeros.
            everyones = everyones.detach() + 0 * everyones
        variances, means = everyones.unbind(1)
        shares = torch.tensor(counts, dtype=values.dtype)[:, None] / max(1, sum(counts))
        shares = shares.to(values.device, non_blocking=True)
        mean = (shares * means).sum(0)
        return mean, (shares * (variances + (means - mean).square())).sum(0)

    def _counts_by_rank(self, place: int, channels: int, count: int) -> list[int]:
        """How many values of each channel each rank has, once it is clear that all are in the same batch norm."""
        if self._in_parts and channels:
            raise InputError(self._why_not_in_parts())
        if (ranks := self._run.world.size) == 1:
            return [count]
        table = torch.zeros(ranks, 3, dtype=torch.int64)
        table[self._run.world.rank] = torch.tensor([place, channels, count * self._counts])
        dist.all_reduce(table, group=self._group)
        rows = table.tolist()
        if any(row[:2] != [place, channels] for row in rows):
            raise InputError(
                "The ranks pass through different batch norms, as when a branch depends on the rows, so those cannot "
                f"see the whole batch. Use one device, {_LOCAL}"
            )
        return [row[2] for row in rows]

    def _why_not_in_parts(self) -> str:
        recipe = self._run.recipe
        if recipe.replicas > 1:
            return f"Batch norm needs the whole batch, which strategy=dp cannot give it. Use strategy=ddp, {_LOCAL}"
        return (
            f"Batch norm needs the whole batch at once, and micro_batch_size={recipe.micro_batch_size} splits it. "
            f"Use more devices or a smaller batch, {_LOCAL}"
        )

    @cached_property
    def _places(self) -> dict[int, int]:
        """A number for each batch norm's weight that all ranks agree on. FSDP swaps the weights, so it has none."""
        norms = [] if self._run.sharded else self._norms
        return {id(norm.weight): place for place, norm in enumerate(norms, 1) if norm.weight is not None}

    @cached_property
    def _group(self) -> Any:
        """Connections apart from the gradients', which the ranks may send at different points of a backward pass."""
        return dist.new_group()


def _outside_the_graph(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`F.batch_norm`, left out of a compiled graph if it needs the batch's statistics."""
    arguments: Sequence[Any] = input, running_mean, running_var, weight, bias, training, momentum, eps
    normalised: Tensor = _UNCOMPILED(*arguments) if training else _FUNCTIONAL(*arguments)
    return normalised


class _SumOverRanks(torch.autograd.Function):
    """An all-reduce, whose gradient is an all-reduce too."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Any) -> Tensor:
        ctx.group = group
        total = values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=group)
        return total

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _SumOverRanks.apply(gradient, ctx.group), None
