"""What the search aims at: the quality to reach, and what the prototype needs for it."""

import math
import statistics
from dataclasses import dataclass, replace

import numpy as np

from rampup.runs.results import Result
from rampup.tuning.prototype import Prototype
from rampup.tuning.quality_model import Bar
from rampup.tuning.speedup import first_reach
from rampup.tuning.verdict import FIRST_LOOK, absolute_margin, mean_and_noise, resolvable_margin, row_noise

# Guesses for where no curve says more
_GAP_SHARE = 0.08  # of all that training gains
_NOISES_IN_A_GAP = 10
_LEAST_NOISE = 1 / 8  # of the margin. Three seeds can agree by chance.
_RESOLUTION, _MOST_CHECKS = 1 / 4, 8  # The first is of the margin.


@dataclass(frozen=True)
class Aim:
    bar: Bar
    samples: float
    seconds: float
    lower_bar: Bar | None = None  # for where no recipe surely reaches the other
    checks: int = 0  # The mean of so many trials tells a recipe's quality to a small part of the margin.


def aim_at_prototype(prototype: Prototype) -> Aim:
    """The bar is the prototype's validation quality, less a little of the margin if seed noise leaves room."""
    direction, runs = prototype.workload.direction, prototype.results
    mean, noise = mean_and_noise(runs, "valid")
    margin = absolute_margin(prototype.margin_given, mean)
    quality = mean - direction * max(0.0, margin - resolvable_margin(noise, FIRST_LOOK)) / 3
    reached = [first_reach(run, quality) for run in runs]
    samples = statistics.median(point.samples for point in reached)

    gap = direction * (quality - statistics.fmean(_quality_after(run, samples / 4) for run in runs))
    gap = max(gap if math.isfinite(gap) else _guessed_gap(prototype, quality), 3 * noise, margin / 2)
    bar = Bar(direction * quality, gap, max(noise, min(_LEAST_NOISE * margin, gap / _NOISES_IN_A_GAP)))
    lower_bar = replace(bar, quality=direction * mean - margin / 2)
    checks = min(_MOST_CHECKS, math.ceil((noise / (_RESOLUTION * margin)) ** 2)) if margin else 0
    return Aim(bar, samples, statistics.median(point.seconds for point in reached), lower_bar, checks)


def aim_at_target(prototype: Prototype, target: float) -> Aim:
    """A target is judged on other rows than the search sees, so the bar lies above it by what that may cost."""
    workload = prototype.workload
    quality = target + row_noise(target, workload.direction, workload.rows["valid"], workload.rows["test"])
    gap = _guessed_gap(prototype, quality)
    bar = Bar(workload.direction * quality, gap, gap / _NOISES_IN_A_GAP)
    return Aim(bar, prototype.recipe.epochs * workload.rows["train"], prototype.seconds)


def _quality_after(run: Result, samples: float) -> float:
    """Reads the curve, or gives NaN before its first point."""
    places = np.log([point.samples for point in run.curve])
    return float(np.interp(math.log(samples), places, [point.quality for point in run.curve], left=math.nan))


def _guessed_gap(prototype: Prototype, quality: float) -> float:
    """An untrained model's error can be of any size, so the gain counts as at most the quality itself."""
    gains = [abs(quality - score) for score in prototype.workload.untrained if math.isfinite(score)]
    sizes = [size for size in (statistics.median(gains or [0]), abs(quality)) if size > 0]
    return _GAP_SHARE * min(sizes, default=1)
