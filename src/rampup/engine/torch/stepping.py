"""One optimizer step, in its two halves: this rank's gradients, and the update that all ranks share."""

import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from torch import Tensor, nn

from rampup.engine import hardware
from rampup.engine.context import RunContext
from rampup.engine.torch import determinism, graph, slices, sparse
from rampup.engine.torch.batch_norm import BatchNorms
from rampup.engine.torch.data_parallel import Replicas
from rampup.engine.torch.ddp import Reducer, average_after_backward
from rampup.engine.torch.gradients import total_norm
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.sharded_tables import Exchange
from rampup.engine.torch.update import Loss, Update
from rampup.errors import InputError
from rampup.faults.heartbeat import BACKWARD, READING, WAITING
from rampup.loader.batch import Share
from rampup.loader.order import Span
from rampup.recipe.schedule import Step


@dataclass
class OwnTime:
    """The part of the steps since the last tally in which this rank has waited for no other."""

    steps: int = 0
    data_seconds: float = 0  # of all those steps
    forward_seconds: list[Callable[[], float]] = field(default_factory=list)  # of the first

    def seconds_a_step(self) -> float:
        return self.data_seconds / max(1, self.steps) + sum(seconds() for seconds in self.forward_seconds)


class Stepper:
    def __init__(
        self, run: RunContext, objective: Objective, update: Update, exchange: Exchange | None, noiseless: bool
    ) -> None:
        self._run, self._heartbeat, self._noiseless = run, run.heartbeat, noiseless
        self.objective, self.update, self._exchange = objective, update, exchange
        self._model, self._device = objective.model, update.device
        self.parameters = list(self._model.parameters())
        self.norms = BatchNorms(run, self._model)
        self.replicas = Replicas(objective, count, self._device) if (count := run.recipe.replicas) > 1 else None

        tables = set(map(id, update.tables))
        replicated = [each for each in self.parameters if id(each) not in tables and not slices.is_slice(each)]
        self._replicated = replicated if run.world.size > 1 and not run.sharded else None
        # DDP sends gradients from inside the backward pass, which a replay would skip and a look-up could block.
        can_overlap = self._replicated is not None and not (run.recipe.cuda_graphs or exchange)
        self._reducer = Reducer(replicated, self._device) if can_overlap else None

        if exchange:
            exchange.serve_before(self._meeting_places())
        self.steps_taken = 0
        self.own_time = OwnTime()
        self.gradient_norm: float | None = None  # of the last step, if noiseless
        self.part_done: Callable[[str], None] = lambda part: None  # A profiler listens here.
        self._used: list[weakref.ref[nn.Parameter]] = []  # by the first step

    def _meeting_places(self) -> list[nn.Module]:
        """The layers in which the ranks wait for each other."""
        blocks = [each for each in self._model.modules() if hasattr(each, "reshard")]  # FSDP's
        return blocks + (self.norms.layers if self.norms.exchanges else [])

    @property
    def is_warm(self) -> bool:
        """The first step may tune or connect for long, and the second compile or capture."""
        recipe = self._run.recipe
        return self.steps_taken >= (2 if recipe.compile or recipe.cuda_graphs else 1)

    def read(self, shares: Iterator[Share], count: int) -> list[Share]:
        self._heartbeat.mark(READING)
        started = time.perf_counter()
        taken = [next(shares) for _ in range(count)]
        self.own_time.data_seconds += time.perf_counter() - started
        self.part_done("data")
        return taken

    def clear_gradients(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def gradients(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> Loss:
        """Back-propagates this rank's total loss over the global row count. `finish` corrects to the true weight."""
        self.clear_gradients()
        factor = self._run.world.size / step.rows  # The ranks' gradients are averaged.
        each = self._run.recipe.replicas
        turns = [spans[start : start + each] for start in range(0, len(spans), each)]
        totals, weights = [], []
        for turn in turns:
            first, last = turn is turns[0], turn is turns[-1]
            total, weight = self.accumulate(self.read(shares, len(turn)), turn[-1], factor, first, last)
            totals.append(total)
            weights.append(weight)
        return Loss(sum(totals[1:], totals[0]), sum(weights[1:], weights[0]))

    def accumulate(
        self, shares: list[Share], span: Span, factor: float, first: bool, last: bool, as_a_trial: bool = False
    ) -> tuple[Tensor, Tensor | int]:
        """Adds a micro-batch's gradient. A filler share takes part in the collectives and adds zero.

        That of a trial is neither scaled for fp16 nor sent by DDP.
        """
        real = sum(share.real for share in shares)
        self._heartbeat.mark("in the forward pass", excused=as_a_trial or not self.is_warm)
        norms = self.norms.training(span.stop - span.start, real, in_parts=not (first and last))
        with self.noise_control(), norms, self.serving_tables():
            total, weight = self.objective(lambda: self._forward(shares))
            self.end_forward()
            total = self.norms.tied_to(total)
            if real == 0:
                total, weight = total * 0, None if weight is None else weight * 0
            if not self.steps_taken:
                self._used += graph.parameters_behind(total)
            self.part_done("forward")
            self._heartbeat.mark(BACKWARD, excused=as_a_trial or not self.is_warm)
            scaled = total * self.update.scale.value if self.update.scale and not as_a_trial else total
            if self._reducer and not as_a_trial:
                self._reducer.backward(scaled, factor, first, last)
            elif scaled.requires_grad:
                scaled.backward(scaled.new_full((), factor))
        self.part_done("backward")
        return total.detach(), real if weight is None else weight

    def finish(self, step: Step, loss: Loss) -> Loss:
        ranks = self._run.ranks
        self._heartbeat.mark(WAITING)
        if self._replicated is not None and not self._reducer:
            average_after_backward(self._replicated, ranks.size)
        sparse.average_over_ranks(self.update.tables, ranks, self.update.takes_repeated_rows)
        self.part_done("communication")
        self._heartbeat.mark("in the optimizer", excused=not self.is_warm)
        if not self.steps_taken:
            self._check_first_step()
        if self._noiseless:
            determinism.zero_rounding_gradients(self.parameters)
        loss = self.update.apply(loss, step.rows, ranks.size, self.objective.split.guard)
        if self._noiseless and (loss.taken is None or loss.taken):
            self.gradient_norm = float(total_norm(self.parameters, self._device))
        return loss

    def end_forward(self) -> None:
        """Meets the ranks whose forward pass has more in it than this one's."""
        if self._exchange:
            self._exchange.serve_the_others()
        self.norms.end_forward()

    def noise_control(self) -> AbstractContextManager[None]:
        if not self._noiseless:
            return nullcontext()
        is_local = self._run.recipe.batch_norm == "local"
        return (determinism.without_noise if is_local else determinism.without_draws)(self._model)

    def serving_tables(self) -> AbstractContextManager[None]:
        return self._exchange.serving() if self._exchange else nullcontext()

    def _forward(self, shares: list[Share]) -> tuple[Tensor, Tensor | None]:
        """The first of several ranks' steps after a tally is timed, unless the ranks meet inside it."""
        if self.replicas:
            return self.replicas.loss(shares)
        (share,) = shares
        if not self._reducer or self.own_time.steps:
            return self.objective.loss(share.data, len(share.rows))
        with hardware.stopwatch(self._device) as seconds:
            loss = self.objective.loss(share.data, len(share.rows))
        self.own_time.forward_seconds.append(seconds)
        return loss

    def _check_first_step(self) -> None:
        split = self.objective.split
        if split.is_scalar:
            split.compare(self._run.ranks.gather)
        if all(parameter.grad is None for parameter in self.parameters):
            raise InputError("The loss has no gradient. Compute it from the model, without .item() or .detach().")
        if self._run.workload.optimizer is None and not self._run.sharded:  # FSDP computes with copies of the weights.
            graph.require_inside(self._used, self.objective)
