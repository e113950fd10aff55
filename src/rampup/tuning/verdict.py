"""Whether quality held: a sequential test of non-inferiority on the test scores."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal

from rampup.errors import InputError
from rampup.runs.files import Record
from rampup.runs.results import Result
from rampup.welch import half_width, half_width_from

# Seeds on each side at each look, and that look's part of the 5% risk. The first look gets the most, because each
# later one doubles the cost.
LOOKS = {3: 0.025, 6: 0.015, 12: 0.01}
FIRST_LOOK = min(LOOKS)


class Comparison(Record):
    """The winner's test quality less the prototype's, signed so that above 0 is better."""

    seeds: int
    difference: float
    low: float  # one-sided bounds, each at this look's risk
    high: float
    margin: float

    @property
    def verdict(self) -> Literal["kept", "worse", "inconclusive"]:
        if self.low >= -self.margin:
            return "kept"
        return "worse" if self.high < -self.margin else "inconclusive"


def compare(prototype: Sequence[float], winner: Sequence[float], direction: int, margin: float) -> Comparison:
    """Welch's bounds. The winner's number of seeds says which look this is."""
    difference = direction * (statistics.fmean(winner) - statistics.fmean(prototype))
    reach = half_width([prototype, winner], LOOKS[len(winner)])
    return Comparison(
        seeds=len(winner), difference=difference, low=difference - reach, high=difference + reach, margin=margin
    )


class Attainment(Record):
    """The winner's test quality against a target."""

    seeds: int
    target: float
    mean: float
    worst: float  # one-sided bounds on the mean, each at this look's risk
    best: float
    direction: int

    @property
    def reached(self) -> bool:
        return self.direction * (self.worst - self.target) >= 0

    @property
    def missed(self) -> bool:
        return self.direction * (self.best - self.target) < 0


def attain(scores: Sequence[float], direction: int, target: float) -> Attainment:
    """Student's bounds. The number of seeds says which look this is."""
    mean, seeds = statistics.fmean(scores), len(scores)
    reach = direction * half_width([scores], LOOKS[seeds])
    return Attainment(seeds=seeds, target=target, mean=mean, worst=mean - reach, best=mean + reach, direction=direction)


def row_noise(quality: float, direction: int, *rows: int) -> float:
    """The standard error of the difference between two sets of rows, if the quality can be a share of them; else 0."""
    is_share = direction > 0 and 0 < quality < 1
    return math.sqrt(quality * (1 - quality) * sum(1 / count for count in rows)) if is_share else 0.0


def resolvable_margin(noise: float, seeds: int) -> float:
    """The smallest margin at which two equal recipes, with this seed noise, are `kept` half of the time at a look."""
    return half_width_from([(noise**2, seeds)] * 2, LOOKS[seeds])


def absolute_margin(margin: str | float, quality: float) -> float:
    """ "1%" is relative to `quality`. A plain number is absolute."""
    text = str(margin).strip()
    try:
        value = float(text.removesuffix("%"))
    except ValueError:
        value = math.nan
    if not 0 < value < math.inf:
        raise InputError(f"margin={text!r} is not valid. Give a share such as 1%, or an amount such as 0.005.")
    return value / 100 * abs(quality) if text.endswith("%") else value


def learns(untrained: Sequence[float], trained: Sequence[float], direction: int, margin: float) -> bool:
    """Whether every trained model beats every untrained one, and on average by more than the margin.

    Otherwise doing nothing at all would keep the prototype's quality.
    """
    before = [direction * score for score in untrained if math.isfinite(score)]
    after = [direction * score for score in trained]
    if not all(map(math.isfinite, after)):
        return False
    return not before or (min(after) > max(before) and statistics.fmean(after) - statistics.fmean(before) > margin)


def mean_and_noise(runs: Sequence[Result], split: str) -> tuple[float, float]:
    scores = [run.score(split) for run in runs]
    return statistics.fmean(scores), statistics.stdev(scores)
