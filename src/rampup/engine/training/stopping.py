"""Hooks that end a run, one for each reason."""

import math
from collections.abc import Sequence

from rampup.engine.training.loop import Ending, Stretch, Training
from rampup.engine.training.warning_signs import evaluations_since_best, falls_with_the_loss
from rampup.faults.signals import is_preemption


def on_divergence(training: Training, stretch: Stretch) -> Ending | None:
    return "diverged" if training.overflowing or not math.isfinite(stretch.loss.total) else None


def on_a_doubtful_direction(training: Training, stretch: Stretch) -> Ending | None:
    """Ends the run if nothing says that a higher quality is better, and its own course suggests otherwise."""
    run, curve = training.run, training.progress.curve
    is_stated = run.workload.stated_direction(training.progress.quality_measure) is not None
    if is_stated or not (stretch.last.evaluate and curve):
        return None
    if len(curve) == 1:
        is_doubtful = run.recipe.target is not None and curve[0].quality >= run.recipe.target
    else:
        is_about_to_stop = training.is_at_the_end or _is_out_of_patience(training, direction=1)
        is_doubtful = run.spec.score != "valid" and falls_with_the_loss(curve, is_about_to_stop)
    return "no_direction" if is_doubtful else None


def early(training: Training, stretch: Stretch) -> Ending | None:
    """Ends the run when validation has reached the recipe's target, or has used up its patience."""
    progress, target = training.progress, training.run.recipe.target
    if not (stretch.last.evaluate and progress.curve):
        return None
    direction = training.run.workload.direction_of(progress.quality_measure)
    if target is not None and direction * (progress.curve[-1].quality - target) >= 0:
        return "target"
    return "patience" if _is_out_of_patience(training, direction) else None


def at_the_end(training: Training, stretch: Stretch) -> Ending | None:
    return "epochs" if training.is_at_the_end else None


def on_a_signal(signals: Sequence[int], training: Training, stretch: Stretch) -> Ending | None:
    """Ends the run once any rank has a request to stop among its `signals`."""
    is_asked, is_preempted = training.run.sum_over_ranks([bool(signals), is_preemption(signals)])
    if not is_asked:
        return None
    return "preempted" if is_preempted else "interrupted"


def at_the_time_limit(training: Training, stretch: Stretch) -> Ending | None:
    return "out_of_time" if training.progress.seconds > (training.run.spec.max_seconds or math.inf) else None


def _is_out_of_patience(training: Training, direction: int) -> bool:
    patience = training.run.recipe.patience
    return patience is not None and evaluations_since_best(training.progress.curve, direction) >= patience
