"""Compilation, CUDA graphs and resident data, each taken only once it has matched the plain way on this machine."""

import math
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from torch import Tensor

from rampup.engine import hardware
from rampup.engine.context import RunContext
from rampup.engine.torch.captured_part import CapturedPart
from rampup.engine.torch.compiling import try_compiling
from rampup.engine.torch.seeding import Seeder
from rampup.engine.torch.staging import stage
from rampup.engine.torch.step_graph import StepGraph, cloned
from rampup.engine.torch.stepping import Stepper
from rampup.engine.torch.temporary_changes import replaced
from rampup.engine.torch.update import Loss
from rampup.faults.exceptions import first_line
from rampup.loader.batch import Share
from rampup.loader.device.rows import DeviceRows, DeviceTransform, can_be_on_device, fits
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.recipe.schedule import Step

_NAMES = {"compile": "torch.compile", "cuda_graphs": "The CUDA graph", "resident": "Data on the device"}
_SPLIT_SCALAR = "the loss is one scalar that is split, and not one value per row"


class FastPaths:
    def __init__(self, run: RunContext, stepper: Stepper, seeder: Seeder, noiseless: bool) -> None:
        self._run, self._stepper, self._seeder, self._device = run, stepper, seeder, stepper.update.device
        self.dropped: dict[str, str] = {}  # by recipe key, a sentence on why
        self._is_compilation_untried = run.recipe.compile
        self._part = CapturedPart(run, stepper, seeder) if run.recipe.cuda_graphs and not noiseless else None
        self._graph = self._part and StepGraph(self._part, lambda reason: self._drop("cuda_graphs", reason))
        self._rows: WeakKeyDictionary[Any, DeviceRows | None] = WeakKeyDictionary()  # by source

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        if self.wants_on_device(feed):
            if feed.source not in self._rows:
                self._rows[feed.source] = self._resident(feed)
            if rows := self._rows[feed.source]:
                return rows.shares(feed, spans)
        return stage(feed, spans, self._device)

    def wants_on_device(self, feed: Feed) -> bool:
        is_wanted = self._run.recipe.resident and hardware.has_a_queue(self._device)
        return is_wanted and can_be_on_device(feed, self._device_transform(feed))

    def _device_transform(self, feed: Feed) -> DeviceTransform | None:
        """A period may have a transform of its own."""
        workload = self._run.workload
        return workload.device_transform if feed.transform is workload.transform else None

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> Loss:
        stepper = self._stepper
        if self._graph and stepper.steps_taken < 2 and (reason := self._against_a_graph()):
            self._drop("cuda_graphs", reason)
        if self._is_compilation_untried and stepper.steps_taken and self._is_compiled(spans[0]):
            shares = iter(taken := stepper.read(shares, len(spans)))
            self.try_compiling(taken[0], spans[0], is_whole=len(spans) == 1)
            self._seeder.seed(self._run.spec.seed, "step", step.number)
        if not (self._graph and self._part):
            return stepper.finish(step, self._gradients(step, shares, spans))
        part, part.spans = self._part, spans
        loss = self._graph.run(step, stepper.read(shares, len(spans)))
        stepper.part_done("captured step")
        return loss if part.is_whole else stepper.finish(step, loss)

    def try_compiling(self, share: Share, span: Span, is_whole: bool = True) -> None:
        """The first step is eager, since it gives lazy layers their shapes and shows what form the loss has."""
        if not self._is_compilation_untried:
            return
        self._is_compilation_untried, stepper, run = False, self._stepper, self._run

        def one_pass(seed: int) -> list[Tensor | None]:
            self._seeder.seed("compilation", seed)
            stepper.clear_gradients()
            factor = 1 / math.sqrt(span.stop - span.start)  # which keeps fp16 in range
            total, _ = stepper.accumulate([cloned(share)], span, factor, True, is_whole, as_a_trial=True)
            return [total, *(each.grad for each in stepper.parameters)]

        if stepper.objective.split.is_scalar:
            self._drop("compile", _SPLIT_SCALAR)
            return
        flaw = try_compiling(stepper.objective, run.workload.loss, one_pass, run.recipe.precision)
        if flaws := list(filter(None, run.ranks.gather(flaw))):
            self._drop("compile", flaws[0])

    def model_was_lent(self) -> None:
        """Call it when other code than a step has had the model, and may have changed what a graph has fixed."""
        if self._graph:
            self._graph.may_be_stale = True

    @contextmanager
    def eagerly(self) -> Iterator[None]:
        with replaced([(self, "_graph", None), (self._stepper.objective, "compiled", None)]):
            yield

    def _gradients(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> Loss:
        objective = self._stepper.objective
        loss = self._stepper.gradients(step, shares, spans)
        if objective.compile_failure and "compile" not in self.dropped:
            self._drop("compile", f"it failed on a later batch: {first_line(objective.compile_failure)}")
        return loss

    def _is_compiled(self, span: Span) -> bool:
        """Whether every rank's share is of the usual size."""
        return (span.stop - span.start) // self._run.world.size >= self._stepper.objective.usual_rows

    def _against_a_graph(self) -> str | None:
        run, stepper = self._run, self._stepper
        reasons = {
            "a hook runs at every step, and may change it": run.workload.before_step or run.workload.after_step,
            "the weights are sharded": run.sharded or (run.recipe.shard_tables and run.world.size > 1),
            "activations are computed again, with draws that the host restores": run.recipe.checkpoint_activations,
            "strategy=dp copies the model in every step": stepper.replicas,
            "the ranks meet in batch norm, unless batch_norm=local": stepper.norms.exchanges,
            _SPLIT_SCALAR: stepper.objective.split.is_scalar,
        }
        return next((reason for reason, holds in reasons.items() if holds), None)

    def _resident(self, feed: Feed) -> DeviceRows | None:
        if not fits(feed, self._device):
            self._drop("resident", "the rows would take more than a quarter of the free memory")
            return None
        try:
            rows = DeviceRows(feed, self._device_transform(feed), self._device)
            flaw = rows.difference_from_the_host(feed)
        except Exception as error:
            flaw = f"it failed: {first_line(error)}"
        if flaw:
            self._drop("resident", flaw)
        return None if flaw else rows

    def _drop(self, key: str, reason: str) -> None:
        if key == "compile":
            self._stepper.objective.compiled = None
        elif key == "cuda_graphs":
            self._graph = None
        if key not in self.dropped:
            self.dropped[key] = f"{_NAMES[key]} was dropped, since {reason}."
            self._run.record("note", text=f"Warning: {self.dropped[key]}")
