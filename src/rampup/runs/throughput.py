"""Reading measurements of throughput."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from rampup.runs.results import Measurement

Amount = TypeVar("Amount", float, NDArray[np.float64])


def seconds_for(measurement: Measurement, samples: Amount) -> Amount:
    """Estimates a run of so many samples, start-up included."""
    seconds = measurement.startup_seconds + samples / measurement.samples_per_second
    if later := measurement.later_epochs:
        saved = max(0, 1 / measurement.samples_per_second - 1 / later.samples_per_second)
        more_samples = samples - later.after_samples
        seconds = seconds - saved * more_samples * (more_samples > 0)
    return seconds


def knee(by_batch: Sequence[Measurement], share_of_peak: float) -> Measurement:
    """Finds the smallest batch that reaches this share of the best throughput."""
    peak = max(each.samples_per_second for each in by_batch)
    return next(each for each in by_batch if each.samples_per_second >= share_of_peak * peak)
