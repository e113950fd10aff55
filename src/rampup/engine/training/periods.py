"""The hook that takes one model through a workload's periods, and their mean scores."""

import math
import statistics
from collections.abc import Sequence

from rampup.engine.backend import Backend, Sum
from rampup.engine.context import RunContext
from rampup.engine.evaluation import quality_metrics, sums_over
from rampup.engine.training.loop import Stretch, Training
from rampup.runs.results import PeriodScore


def raise_first_loss(training: Training, stretch: Stretch) -> None:
    """Judges divergence by the hardest start of any period, since one may be harder than those before it."""
    progress = training.progress
    began_a_period = training.run.period > 0 and stretch.samples == progress.samples
    if began_a_period and stretch.loss.weight and progress.first_loss is not None:
        progress.first_loss = max(progress.first_loss, stretch.loss.mean)


def next_period(training: Training, stretch: Stretch) -> None:
    """Scores a period that has ended, and opens the next. The optimizer carries on, and the schedule starts anew."""
    run, progress = training.run, training.progress
    if not run.workload.periods or not training.is_at_the_end:
        return
    names = list(run.workload.periods)
    score = _score(run, training.backend, names[run.period], progress.steps)
    progress.periods.append(score)
    run.record("period", **score.model_dump())
    if run.period + 1 < len(names):
        training.run = run.in_period(run.period + 1)
        progress.earlier_samples += progress.samples
        progress.samples = 0
        training.sync()


def _score(run: RunContext, backend: Backend, name: str, step: int) -> PeriodScore:
    sums: dict[str, Sum] = {}
    for metrics in filter(None, (quality_metrics(run.workload), run.workload.final_metrics)):
        sums |= sums_over(run, backend, "test", metrics)
    means, weights = {key: each.mean for key, each in sums.items()}, {key: each.weight for key, each in sums.items()}
    return PeriodScore(name=name, step=step, metrics=means, weights=weights)


def mean_scores(periods: Sequence[PeriodScore]) -> dict[str, dict[str, float]]:
    """The plain mean over the periods, and the mean over all their rows. A period with none to score is in neither."""
    if not periods:
        return {}
    plain, weighted = {}, {}
    for name in periods[0].metrics:
        counted = [period for period in periods if period.weights.get(name)]
        values, weights = [each.metrics[name] for each in counted], [each.weights[name] for each in counted]
        plain[name] = statistics.fmean(values) if counted else math.nan
        weighted[name] = statistics.fmean(values, weights) if counted else math.nan
    return {"test": plain, "test_weighted": weighted}
