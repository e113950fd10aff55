"""The training loop."""

import math
import time
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

from rampup.engine.backend import Backend, Sum
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.training.curve_warnings import (
    curve_warnings,
    evaluations_since_best,
    falls_with_the_loss,
    loss_warnings,
)
from rampup.faults.signals import is_preemption
from rampup.faults.stragglers import Pace
from rampup.loader.order import Span
from rampup.recipe.schedule import Step, total_samples
from rampup.runs.results import Evaluation, PeriodScore, best_of

Ending = Literal[
    "epochs", "max_steps", "target", "patience", "interrupted", "preempted", "diverged", "out_of_time", "no_direction"
]

_SECONDS_BETWEEN_MEETINGS = 0.25


@dataclass
class Progress:
    """How far a run has come. With the back end's state, this is a checkpoint."""

    steps: int = 0
    samples: int = 0  # of the current period, if there are periods
    earlier_samples: int = 0
    seconds: float = 0
    saved_at: float = 0
    train_seconds: float = 0
    first_loss: float | None = None
    loss_total: float = 0  # since the last evaluation
    loss_weight: float = 0
    curve: list[Evaluation] = field(default_factory=list)
    periods: list[PeriodScore] = field(default_factory=list)
    warnings: dict[str, str] = field(default_factory=dict)  # by kind
    best_weights: dict[str, Any] | None = None
    direction: int | None = None  # by which those were chosen

    @property
    def quality_measure(self) -> str | None:
        scored: list[Evaluation | PeriodScore] = [*self.curve[:1], *self.periods[:1]]
        return next(iter(scored[0].metrics)) if scored else None


def take_steps(run: RunContext, backend: Backend, samples: int = 0, steps: int = 0) -> Generator[Step, None, None]:
    """Takes the run's remaining steps, and yields each once it is taken."""
    feed = run.feeds["train"]

    def spans() -> Iterator[Span]:
        for step in run.steps(samples, steps):
            run.heartbeat.reading_step = 0 if feed.plans_ahead else step.number
            yield from run.micro_spans(step)

    with closing(backend.stage(feed, spans())) as shares:
        for step in run.steps(samples, steps):
            run.heartbeat.step = step.number
            backend.step(step, shares, run.micro_spans(step))
            yield step


class Saver(Protocol):
    @property
    def busy(self) -> bool:
        """Whether this rank is still writing the last checkpoint."""

    def save(self, run: RunContext, progress: Progress) -> None: ...


def train(run: RunContext, backend: Backend, progress: Progress, signals: Sequence[int], saver: Saver) -> Ending:
    """Trains until there is a reason to stop, on which all ranks agree.

    The ranks meet a few times a second to add up their losses and decide together whether to stop or save. Between
    meetings the loop never waits for the device. The clock is the mean of the ranks' clocks, so it too is agreed.
    """
    recipe, total = run.recipe, total_samples(run.recipe, run.rows["train"])
    origin = time.perf_counter() - progress.seconds
    pace, stride = Pace(backend, run.world.size), 1  # steps from one meeting to the next

    def meet(*values: float) -> tuple[float, list[float]]:
        """Advances the clock. Returns the time since the last meeting, and `values` summed over ranks."""
        seconds, *sums = backend.sum_over_ranks([time.perf_counter() - origin, *values])
        before, progress.seconds = progress.seconds, seconds / run.world.size
        return progress.seconds - before, sums

    def warn(warnings: dict[str, str]) -> None:
        for kind in warnings.keys() - progress.warnings.keys():
            progress.warnings[kind] = warnings[kind]
            run.record("note", text=f"Warning: {warnings[kind]}")

    with closing(take_steps(run, backend, progress.samples, progress.steps)) as steps:
        for step in steps:
            if step.number < progress.steps + stride and not (step.evaluate or backend.overflowing):
                continue
            wishes = bool(signals), is_preemption(signals), saver.busy
            elapsed, (loss_total, weight, stop, preempted, saving) = meet(*backend.drain_loss(), *wishes)
            steps_per_second = (step.number - progress.steps) / elapsed
            stride = max(1, min(2 * stride, int(steps_per_second * _SECONDS_BETWEEN_MEETINGS)))
            warn(pace.after_meeting(1 / steps_per_second))
            loss = loss_total / weight if weight else None
            run.record(
                "train",
                step=step.number,
                samples=progress.earlier_samples + step.samples,
                progress=run.progress(step.samples / total),
                seconds=progress.seconds,
                loss=loss,
                lr=backend.recipe.peak_lr * step.lr_factor,
                samples_per_second=(step.samples - progress.samples) / elapsed,
            )
            began_anew = progress.samples == 0
            progress.steps, progress.samples = step.number, step.samples
            progress.train_seconds += elapsed
            progress.loss_total += loss_total
            progress.loss_weight += weight
            if progress.first_loss is None:
                progress.first_loss = loss
            elif run.period and began_anew and loss:  # A period may be harder than those before, and not diverge.
                progress.first_loss = max(progress.first_loss, loss)

            if backend.overflowing or not math.isfinite(loss_total):
                return "diverged"
            if step.evaluate and "valid" not in run.feeds and progress.loss_weight:
                warn(loss_warnings(progress.first_loss, _drained_loss(progress), progress.steps))
            if step.evaluate and "valid" in run.feeds:
                metrics = evaluate(run, backend, "valid", quality_metrics(run.workload))
                meet()
                quality = _add_to_curve(run, backend, progress, metrics)
                direction = run.workload.direction_of(progress.quality_measure)
                if _direction_is_in_doubt(run, progress, is_last=step.samples == total):
                    return "no_direction"
                warn(loss_warnings(progress.first_loss, progress.curve[-1].train_loss, progress.steps))
                warn(curve_warnings(progress.curve, direction) if step.samples < total and not recipe.patience else {})
                if recipe.target is not None and direction * (quality - recipe.target) >= 0:
                    return "target"
                if evaluations_since_best(progress.curve, direction) >= (recipe.patience or math.inf):
                    return "patience"
            if step.samples == total:
                break
            if stop:
                return "preempted" if preempted else "interrupted"
            if progress.seconds > (run.spec.max_seconds or math.inf):
                return "out_of_time"
            if progress.seconds - progress.saved_at > recipe.checkpoint_seconds and not saving:
                saver.save(run, progress)
                meet()
                progress.saved_at = progress.seconds
    return "epochs" if progress.samples == total else "max_steps"


def _direction_is_in_doubt(run: RunContext, progress: Progress, is_last: bool) -> bool:
    """Whether nothing says that a higher quality is better, and the run's own course suggests otherwise."""
    if run.workload.stated_direction(progress.quality_measure) is not None:
        return False
    curve, recipe = progress.curve, run.recipe
    if len(curve) == 1:
        return recipe.target is not None and curve[0].quality >= recipe.target
    is_about_to_stop = is_last or evaluations_since_best(curve, 1) >= (recipe.patience or math.inf)
    return run.spec.score != "valid" and falls_with_the_loss(curve, is_about_to_stop)


def _drained_loss(progress: Progress) -> float:
    loss = Sum(progress.loss_total, progress.loss_weight).mean
    progress.loss_total = progress.loss_weight = 0
    return loss


def _add_to_curve(run: RunContext, backend: Backend, progress: Progress, metrics: dict[str, float]) -> float:
    point = Evaluation(
        step=progress.steps,
        samples=progress.samples,
        seconds=progress.seconds,
        quality=next(iter(metrics.values())),
        train_loss=_drained_loss(progress),
        metrics=metrics,
    )
    progress.curve.append(point)
    progress.direction = run.workload.direction_of(progress.quality_measure)
    if best_of(progress.curve, progress.direction) is point:
        progress.best_weights = backend.weights()
    run.record("valid", epoch=point.samples / run.rows["train"], **point.model_dump())
    return point.quality
