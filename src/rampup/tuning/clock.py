"""A run's time at each of its steps: how even it was, and what it would be by the clock of another run."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from rampup.runs.folder import RunFolder
from rampup.runs.results import Result
from rampup.runs.tail import Tail
from rampup.tuning.load import Load

# All three are guesses.
_PARTS = 10  # of a run, each long enough to even out rows of different lengths
_SLOWER = 1.25  # than the run's usual pace, for a part to count as held up
_WARMING_UP = 0.25  # the first share of a short stretch, which says little about the pace of the rest


@dataclass(frozen=True)
class Run:
    """A finished training run, with what is known of its time."""

    result: Result
    events: list[dict[str, Any]]
    load: Load
    cost_seconds: float = 0  # start-up included

    @property
    def has_score(self) -> bool:
        return self.result.status == "completed" and self.result.best is not None

    @property
    def pace(self) -> float:
        """Seconds for each sample, validation included."""
        return self.result.seconds / max(1, self.result.samples)

    def seconds_at(self, step: float) -> float:
        """The run's clock after a step and any validation that followed it."""
        readings = {0.0: 0.0}
        for event in self.events:
            if event["event"] == "train":
                readings[event["step"]] = event["seconds"]
        for point in self.result.curve:
            readings[point.step - 1e-6] = readings.get(point.step, point.seconds)
            readings[point.step] = point.seconds
        steps, seconds = zip(*sorted(readings.items()), strict=True)
        return float(np.interp(step, steps, seconds))


def read_events(folder: RunFolder) -> list[dict[str, Any]]:
    """The whole lines of `metrics.jsonl`. A run can do without them."""
    return Tail(folder.events, 0).events()


def held_up(result: Result, events: list[dict[str, Any]]) -> float:
    """The share of a run's training time that it lost in parts that were much slower than its usual pace."""
    rates = {event["samples"]: event["samples_per_second"] for event in events if event["event"] == "train"}
    if len(rates) <= _PARTS or (result.recipe and result.recipe.grow_batch > 1):
        return 0.0
    reached = np.array(sorted(rates))
    seconds = np.cumsum(np.diff(reached, prepend=0) / [rates[samples] for samples in reached])
    edges = np.linspace(reached[2], reached[-1], _PARTS + 1)  # The first steps compile and fill caches.
    parts = np.diff(np.interp(edges, reached, seconds))
    usual = np.quantile(parts, 0.25)
    return float((parts - usual)[parts > _SLOWER * usual].sum() / parts.sum())


def calibrated(stored: Run, fresh: Run) -> Result:
    """The stored run, timed as if it had run when `fresh` did, which repeats its first steps or all of them.

    Those steps take the fresh run's times, so start-up is counted once and scales nothing. The rest is scaled by how
    the two compare over the same steps. Of a disturbed run no time can be trusted, so its rest goes at the fresh pace.
    """
    end = min(fresh.result.steps, stored.result.steps)
    start = max(1, int(_WARMING_UP * end))
    old: Callable[[float], float] = float if stored.load.disturbed else stored.seconds_at  # `float` counts steps.
    if old(end) > old(start):
        scale = (fresh.seconds_at(end) - fresh.seconds_at(start)) / (old(end) - old(start))
    else:  # One step shows no pace.
        old, scale = stored.seconds_at, min(1.0, fresh.seconds_at(end) / stored.seconds_at(end))

    def seconds_at(step: int) -> float:
        return fresh.seconds_at(step) if step <= end else fresh.seconds_at(end) + scale * (old(step) - old(end))

    curve = [point.model_copy(update={"seconds": seconds_at(point.step)}) for point in stored.result.curve]
    return stored.result.model_copy(update={"curve": curve, "seconds": seconds_at(stored.result.steps)})


def no_slower_than(result: Result, pace: float) -> Result:
    """The run with each of its times cut to what `pace`, in seconds for each sample, would have taken."""
    curve = [point.model_copy(update={"seconds": min(point.seconds, pace * point.samples)}) for point in result.curve]
    return result.model_copy(update={"curve": curve, "seconds": min(result.seconds, pace * result.samples)})
