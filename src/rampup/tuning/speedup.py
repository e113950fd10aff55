"""How much sooner the winner gets to its quality than the prototype does."""

import math
import statistics
from collections.abc import Sequence

from rampup.runs.files import Record
from rampup.runs.results import Evaluation, Result
from rampup.welch import half_width

_CONFIDENCE = 0.95
_LEAST_GAIN, _LEAST_SECONDS_SAVED = 1.1, 0.1


class Speedup(Record):
    median: float
    low: float
    high: float
    confidence: float | None = None  # of that interval. Without one, as in format 1, it is the range over the seeds.
    device_seconds: float  # the median speed-up, with each side's time multiplied by its devices
    prototype_seconds: float
    winner_seconds: float
    estimate: bool = False  # the prototype was timed for a moment only, and not run

    @property
    def is_worthwhile(self) -> bool:
        return self.median >= _LEAST_GAIN and self.prototype_seconds - self.winner_seconds >= _LEAST_SECONDS_SAVED

    @property
    def may_be_worthwhile(self) -> bool:
        return self.high >= _LEAST_GAIN

    @property
    def is_shown(self) -> bool:
        """Whether it is worthwhile, and no gain at all lies outside its interval."""
        return self.is_worthwhile and self.low > 1


def first_reach(run: Result, quality: float) -> Evaluation:
    """The run's first evaluation that is as good as `quality`, or else its best.

    A prototype that never gets there is charged only for the time to its own best, however long it then goes on.
    """
    assert run.best is not None
    return next((point for point in run.curve if run.direction * (point.quality - quality) >= 0), run.best)


def measure_speedup(prototype_seconds: Sequence[float], prototype_devices: int, winners: Sequence[Result]) -> Speedup:
    """The winner is charged for its complete schedule."""
    return speedup_of(prototype_seconds, prototype_devices, [run.seconds for run in winners], winners[0].world_size)


def speedup_of(
    prototype_seconds: Sequence[float], prototype_devices: int, winner_seconds: Sequence[float], winner_devices: int
) -> Speedup:
    """The interval is Welch's on the logarithms of the times, widened if need be to hold the ratio of the medians."""
    slow, fast = statistics.median(prototype_seconds), statistics.median(winner_seconds)
    logs = [[math.log(seconds) for seconds in side] for side in (prototype_seconds, winner_seconds)]
    middle, reach = statistics.fmean(logs[0]) - statistics.fmean(logs[1]), half_width(logs, (1 - _CONFIDENCE) / 2)
    return Speedup(
        median=slow / fast,
        low=min(slow / fast, math.exp(middle - reach)),
        high=max(slow / fast, math.exp(middle + reach)),
        confidence=_CONFIDENCE,
        device_seconds=slow * prototype_devices / (fast * winner_devices),
        prototype_seconds=slow,
        winner_seconds=fast,
    )
