"""One model through a workload's periods: train on each in turn, and score it before going on."""

import math
import statistics
import time
from collections.abc import Sequence

from rampup.engine.backend import Backend, Sum
from rampup.engine.context import RunContext
from rampup.engine.evaluation import quality_metrics, sums_over
from rampup.engine.training.loop import Ending, Progress, Saver, train
from rampup.faults.signals import is_preemption
from rampup.runs.results import PeriodScore


def train_periods(
    run: RunContext, backend: Backend, progress: Progress, signals: Sequence[int], saver: Saver
) -> tuple[RunContext, Ending]:
    """The optimizer's state carries on, and the schedule starts anew in each. Returns the run of the last it began.

    A period may be a single step, in which the loop has no moment to stop or save. So both can also happen here.
    """
    names = list(run.workload.periods or ())
    while (ending := train(run, backend, progress, signals, saver)) == "epochs":
        started = time.perf_counter()
        progress.periods.append(score := _score(run, backend, names[run.period], progress.steps))
        run.record("period", **score.model_dump())
        if run.period + 1 == len(names):
            break
        run = run.in_period(run.period + 1)
        progress.earlier_samples, progress.samples = progress.earlier_samples + progress.samples, 0
        wishes = bool(signals), is_preemption(signals), saver.busy
        seconds, stop, preempted, saving = backend.sum_over_ranks([time.perf_counter() - started, *wishes])
        progress.seconds += seconds / run.world.size
        if stop:
            return run, "preempted" if preempted else "interrupted"
        if progress.seconds - progress.saved_at > run.recipe.checkpoint_seconds and not saving:
            saver.save(run, progress)
    return run, ending


def _score(run: RunContext, backend: Backend, name: str, step: int) -> PeriodScore:
    sums: dict[str, Sum] = {}
    for metrics in filter(None, (quality_metrics(run.workload), run.workload.final_metrics)):
        sums |= sums_over(run, backend, "test", metrics)
    means, weights = {key: each.mean for key, each in sums.items()}, {key: each.weight for key, each in sums.items()}
    return PeriodScore(name=name, step=step, metrics=means, weights=weights)


def mean_scores(periods: Sequence[PeriodScore]) -> dict[str, dict[str, float]]:
    """The plain mean over the periods, and the mean over all their rows. A period with none to score is in neither."""
    plain, weighted = {}, {}
    for name in periods[0].metrics if periods else ():
        counted = [period for period in periods if period.weights.get(name)]
        values, weights = [each.metrics[name] for each in counted], [each.weights[name] for each in counted]
        plain[name] = statistics.fmean(values) if counted else math.nan
        weighted[name] = statistics.fmean(values, weights) if counted else math.nan
    return {"test": plain, "test_weighted": weighted} if periods else {}
