"""Reading measurements of throughput."""

from collections.abc import Sequence

from rampup.runs.results import Measurement


def seconds_for(measurement: Measurement, samples: float) -> float:
    """Estimates a run of so many samples, start-up included."""
    return measurement.startup_seconds + samples / measurement.samples_per_second


def knee(by_batch: Sequence[Measurement], share_of_peak: float) -> Measurement:
    """Finds the smallest batch that reaches this share of the best throughput."""
    peak = max(each.samples_per_second for each in by_batch)
    return next(each for each in by_batch if each.samples_per_second >= share_of_peak * peak)
