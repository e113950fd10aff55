"""A PyTorch model and its optimizer on one rank."""

import dataclasses
import os
import time
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from rampup.engine import hardware
from rampup.engine.backend import Built, Measure, Sum, Tally
from rampup.engine.context import RunContext
from rampup.engine.evaluation import OwnLoop
from rampup.engine.scalars import Scalar
from rampup.engine.torch import determinism, fsdp, graph, settings, sparse
from rampup.engine.torch.batch_norm import BatchNorms
from rampup.engine.torch.building import build_model, to_channels_last
from rampup.engine.torch.data_parallel import Replicas
from rampup.engine.torch.ddp import Reducer
from rampup.engine.torch.gradients import clip, gradients_of, multiply, total_norm
from rampup.engine.torch.hooks import Hooks
from rampup.engine.torch.metrics import measure
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.optimizers import Rates, build_optimizer
from rampup.engine.torch.padding import Padding, ignored_padding, without_zero_weights
from rampup.engine.torch.staging import stage
from rampup.engine.torch.state import ModelState, TorchState
from rampup.errors import InputError
from rampup.faults.heartbeat import BACKWARD, READING, WAITING
from rampup.loader.batch import Share
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.loader.randomness import key
from rampup.recipe.schedule import Step
from rampup.workload import Pooled


@dataclasses.dataclass
class _OwnTime:
    steps: int = 0
    data_seconds: float = 0  # of all those steps
    forward_seconds: float = 0  # of the first


class TorchBackend:
    """Implements `rampup.engine.backend.Backend`."""

    def __init__(self, run: RunContext, noiseless: bool = False) -> None:
        self.run, self._noiseless, self._heartbeat = run, noiseless, run.heartbeat
        self.device = hardware.pick_device(run.world)
        self._ranks = run.ranks

        self._heartbeat.mark("building the model", excused=True)
        settings.apply_settings(run.recipe, run.world, self.device, run.spec.native)
        self.model = build_model(run, self.device)
        settings.apply_settings(run.recipe, run.world, self.device, run.spec.native)  # `model()` may have set flags.
        named = self.model.named_parameters()
        self._shapes = {name: () if is_lazy(each) else tuple(each.shape) for name, each in named}
        self._objective = Objective(run, self.model, self.device)
        self._modes = Modes(self.model)
        self._modes.train()
        if run.recipe.channels_last:
            to_channels_last(self.model)
        self._place_model()
        self._model_state = ModelState(self.model, self.device)
        self._model_state.require_storable()
        self._norms = BatchNorms(run, self.model, self.device)
        self._parameters = list(self.model.parameters())

        native = {id(weight) for weight in sparse.sparse_weights(self.model)}
        if run.recipe.sparse:
            for table in sparse.large_tables(self.model):
                table.sparse = True
        self._tables = sparse.sparse_weights(self.model)
        built = build_optimizer(run.workload, run.recipe, self.model, run.spec.asked_keys)
        self.optimizer, self.recipe, self._optimizer_notes = built.optimizer, built.recipe, built.notes
        self._rates = Rates(self.optimizer)
        # The user's own optimizer may rely on the sparse gradients that the user's own tables give it.
        untouched = built.is_users and not self._fused
        self._shrunk = [weight for weight in self._tables if not (untouched and id(weight) in native)]

        tables = {id(weight) for weight in self._tables}
        dense = [parameter for parameter in self._parameters if id(parameter) not in tables]
        self._reducer = Reducer(dense, self.device) if run.world.size > 1 and not run.sharded else None
        self._replicas = Replicas(self._objective, count, self.device) if (count := run.recipe.replicas) > 1 else None
        self._padding = self._ignored_padding() if run.recipe.group_by_length else None
        self._steps_taken = 0  # by this back end
        self._used: list[weakref.ref[nn.Parameter]] = []  # by the first step
        self._own = _OwnTime()
        self.state = TorchState(run, self._model_state, self._modes, self.optimizer, self._rates)
        self._hooks = Hooks(run, self.recipe, self.model, self.optimizer, self.state)
        self._gradient_norm: float | None = None  # of the last step, if noiseless
        self._losses: list[tuple[Tensor, Tensor | int]] = []  # totals and weights, left on the device
        self.part_done: Callable[[str], None] = lambda part: None  # A profiler listens here.

    def _place_model(self) -> None:
        if not self.run.sharded:
            self.model.to(self.device)
            self._ranks.copy_from_first(self.model.parameters())
        elif self.run.recipe.sparse or sparse.sparse_weights(self.model):
            raise InputError("strategy=fsdp cannot shard row-sparse tables. Turn sparse off, or use strategy=ddp.")
        else:
            fsdp.shard(self._objective, self.device)

    def _ignored_padding(self) -> Padding | None:
        """A sharded model is not tried, since a failure inside it would leave its weights gathered."""
        if self.run.sharded:
            return None
        loss = partial(self._objective.call, self.run.workload.loss)
        model = self.model
        with self._modes.evaluating(), torch.no_grad(), determinism.without_draws(model), without_zero_weights(model):
            found = ignored_padding(self.run.feeds["train"], loss, self.device)
        return self.run.gather(found)[0]

    @property
    def _compiles(self) -> bool:
        return self.recipe.compile or self.recipe.cuda_graphs

    @property
    def _warm(self) -> bool:
        """The first step may tune or connect for long. A loss that is watched in it is compiled in the second."""
        return self._steps_taken >= (2 if self._compiles else 1)

    def describe(self) -> Built:
        parameters = [each for each in self._parameters if not is_lazy(each)]
        trained = sum(each.numel() for each in parameters if each.requires_grad)
        return Built(
            recipe=self.recipe,
            shapes=self._shapes,
            parameters=sum(each.numel() for each in parameters),
            dense_parameters=trained - sum(table.numel() for table in self._tables),
            notes=self._notes(),
        )

    @property
    def _fused(self) -> bool:
        return any(group.get("fused") for group in self.optimizer.param_groups)

    def _notes(self) -> list[str]:
        recipe, size, on_cpu = self.recipe, self._ranks.size, self.device.type == "cpu"
        emulated = recipe.precision not in hardware.native_precisions(self.device)
        link = "gloo" if on_cpu else "NCCL"
        picks = {
            f"{size * recipe.replicas} x {self.device.type}" + (f" over {link}" if size > 1 else ""): True,
            "DataParallel in one process": self._replicas is not None,
            f"{torch.get_num_threads()} thread(s) each": on_cpu,
            recipe.precision + (" (emulated, so slow)" if emulated else ""): True,
            f"{'fused ' if self._fused else ''}{type(self.optimizer).__name__}": True,
            "faster look-ups": recipe.fuses("lookups") and on_cpu,
            "faster dropout": recipe.fuses("dropout") and on_cpu,
            "memory kept between steps": recipe.fuses("allocator") and on_cpu,
            f"{len(self._tables)} row-sparse table(s)": bool(self._tables),
            "weights sharded by FSDP": self.run.sharded,
            "channels last": recipe.channels_last,
            "rows decoded once": self.run.feeds["train"].resident is not None,
            "batches of similar lengths": recipe.group_by_length,
            "padding trimmed": self._padding is not None,
            "torch.compile": recipe.compile,
            "CUDA graphs": recipe.cuda_graphs,
            "pinned, overlapped copies": not on_cpu,
            f"{recipe.workers} decode worker(s)": recipe.workers > 0,
        }
        notes = [f"Running on {', '.join(text for text, picked in picks.items() if picked)}."]
        notes += self._optimizer_notes
        if on_cpu and os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
            notes.append("Warning: this job has GPUs, but torch sees none. Is it a build for CPUs only?")
        return notes

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        if self._padding and feed.training:
            feed = dataclasses.replace(feed, trim=self._padding.trim)
        return stage(feed, spans, self.device)

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> None:
        """Back-propagates this rank's total loss over the global row count, then corrects to the true global weight."""
        for parameter in self._parameters:
            parameter.grad = None
        if before_step := self.run.workload.before_step:
            self._hooks.call(before_step, step, is_done=False, metrics={})
        self._seed(self.run.spec.seed, "step", step.number)
        if self._reducer and self._model_state.built_buffers:
            self._heartbeat.mark(WAITING, excused=not self._warm)
            self._ranks.copy_buffers_from_first(self.model)
        if self.recipe.cuda_graphs:
            torch.compiler.cudagraph_mark_step_begin()
        scale = self.state.loss_scale.value if self.state.loss_scale else 1.0
        factor = scale * self._ranks.size / step.rows  # DDP divides by the world size.
        each = self.recipe.replicas
        turns = [spans[start : start + each] for start in range(0, len(spans), each)]
        parts = [self._accumulate(shares, turn, factor, turn is turns[0], turn is turns[-1]) for turn in turns]
        self._own.steps += 1
        self._heartbeat.mark(WAITING)
        weights = [weight for _, weight in parts if isinstance(weight, Tensor)]
        guard = self._objective.split.guard
        weight = guard.divisor(self._ranks.sum([float(sum(weights))])[0]) if weights else step.rows
        sparse.average_over_ranks(self._tables, self._ranks)
        self.part_done("communication")
        self._heartbeat.mark("in the optimizer", excused=not self._warm)
        if not self._steps_taken:
            self._check_first_step()
        self._steps_taken += 1
        if weight and self._update(step, correction=step.rows / weight / scale):
            self._losses += parts
        else:
            self.state.skipped_steps += 1
        if after_step := self.run.workload.after_step:
            self.call_hook(after_step, step, metrics={})
        self.part_done("optimizer")

    def call_hook(self, hook: Callable[..., object], step: Step, metrics: Mapping[str, float]) -> object:
        return self._hooks.call(hook, step, is_done=True, metrics=metrics)

    def _accumulate(
        self, shares: Iterator[Share], spans: Sequence[Span], factor: float, first: bool, last: bool
    ) -> tuple[Tensor, Tensor | int]:
        """Adds a micro-batch's gradient. A filler share takes part in the collectives and adds zero."""
        self._heartbeat.mark(READING)
        started = time.perf_counter()
        taken = [next(shares) for _ in spans]
        real = sum(share.real for share in taken)
        self._own.data_seconds += time.perf_counter() - started
        self.part_done("data")
        self._heartbeat.mark("in the forward pass", excused=not self._warm)
        rows = spans[-1].stop - spans[-1].start
        with self._noise_control(), self._norms.training(rows, real, in_parts=not (first and last)):
            total, weight = self._objective(lambda: self._forward(taken))
            self._norms.end_forward()
            total = self._norms.tied_to(total)
            if real == 0:
                total, weight = total * 0, None if weight is None else weight * 0
            if not self._steps_taken:
                self._used += graph.parameters_behind(total)
            self.part_done("forward")
            self._heartbeat.mark(BACKWARD, excused=not self._warm)
            if self._reducer:
                self._reducer.backward(total, factor, first, last)
            elif total.requires_grad:
                total.backward(total.new_full((), factor))
        self.part_done("backward")
        return total.detach(), real if weight is None else weight

    def _noise_control(self) -> AbstractContextManager[None]:
        if not self._noiseless:
            return nullcontext()
        without = determinism.without_noise if self.recipe.batch_norm == "local" else determinism.without_draws
        return without(self.model)

    def _check_first_step(self) -> None:
        split = self._objective.split
        if split.is_scalar:
            split.compare(self._ranks.gather)
        if all(parameter.grad is None for parameter in self._parameters):
            raise InputError("The loss has no gradient. Compute it from the model, without .item() or .detach().")
        if self.run.workload.optimizer is None and not self.run.sharded:  # FSDP computes with copies of the weights.
            graph.require_inside(self._used, self._objective)
        self._model_state.require_storable()
        if self._compiles and split.is_scalar:
            self.run.record(
                "note",
                text="The loss runs without compilation, since it is one scalar that is split. Return one value per "
                "row to have it compiled.",
            )

    def _forward(self, shares: list[Share]) -> tuple[Tensor, Tensor | None]:
        """The first of several ranks' steps after a tally is timed, since the device is idle when it begins."""
        if self._replicas:
            return self._replicas.loss(shares)
        (share,) = shares
        timed, started = self._ranks.size > 1 and self._own.steps == 0, time.perf_counter()
        loss = self._objective.loss(share.data, len(share.rows))
        if timed:
            hardware.synchronize(self.device)
            self._own.forward_seconds += time.perf_counter() - started
        return loss

    def infer(self, share: Share) -> None:
        if self.model.training:
            self.model.eval()
        with torch.no_grad():
            self._objective(lambda: self._objective.loss(share.data, len(share.rows)))

    def _update(self, step: Step, correction: float) -> bool:
        if self._noiseless:
            determinism.zero_rounding_gradients(self._parameters)
        if correction != 1:
            multiply(gradients_of(self._parameters), correction)
        if self.state.loss_scale or self.recipe.clip_norm:
            norm = total_norm(gradients := gradients_of(self._parameters), self.run.sharded)
            if self.state.loss_scale and not self.state.loss_scale.accepts(float(norm)):
                return False
            if self.recipe.clip_norm:
                clip(gradients, norm, self.recipe.clip_norm)
        self._rates.scale(step.lr_factor)
        with sparse.only_touched_rows(self._shrunk, self.optimizer) if self._shrunk else nullcontext():
            self.optimizer.step()
        if self._noiseless:
            self._gradient_norm = float(total_norm(gradients_of(self._parameters), self.run.sharded))
        return True

    def _seed(self, *purpose: int | str) -> None:
        """Dropout depends on the step and the rank alone, so a resume needs no state of torch's generators."""
        seed = key(*purpose, 0 if self._noiseless else self.run.world.rank)
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index].manual_seed(seed)

    def tally(self) -> Tally:
        self._heartbeat.mark(WAITING)
        hardware.synchronize(self.device)
        losses, self._losses = self._losses, []
        total = float(torch.stack([total for total, _ in losses]).sum(dtype=torch.float64)) if losses else 0
        own, self._own = self._own, _OwnTime()
        own_seconds = own.data_seconds / max(1, own.steps)
        if not self.run.sharded:  # Under FSDP the forward pass waits for the other ranks' weights.
            own_seconds += own.forward_seconds
        loss = Sum(total, float(sum(weight for _, weight in losses)))
        return Tally(loss, own_seconds, self._gradient_norm)

    @contextmanager
    def evaluating(self) -> Iterator[Measure]:
        """In the user's own precision whatever the recipe, with rank 0's buffers: the score is the saved model's."""
        self._ranks.copy_buffers_from_first(self.model)
        self._seed("evaluation")
        with self._modes.evaluating(), torch.no_grad(), settings.TF32.released():
            yield self._measure

    def _measure(self, metrics: Callable[[Any, Any], Any], share: Share) -> Mapping[str, Sum | Pooled | Scalar]:
        if isinstance(metrics, OwnLoop):
            with self._noise_control():
                return metrics.sums(self._objective.call(metrics.evaluate, share.data), share.real)
        with self._noise_control(), self._norms.evaluating(share.real):
            measured = measure(self._objective, metrics, share)
            self._norms.end_forward()
        return measured
