"""The time of `scale`: how long each stage is expected to take, and how long the search may go on."""

import math
from collections.abc import Callable, Sequence

from rampup.errors import InputError
from rampup.tuning.clock import Run
from rampup.tuning.probe import MEASUREMENT_SECONDS, PROBES_SHARE
from rampup.tuning.prototype import Prototype
from rampup.tuning.timing import stretch_seconds
from rampup.tuning.trainable import Request
from rampup.tuning.verdict import FIRST_LOOK
from rampup.wording import duration

# Without a budget, for the probes and the search together. All are guesses.
_RUNS, _LEAST_SECONDS = 2, 180  # in runs of the prototype, and at least
_RUNS_ONCE_FOUND, _SECONDS_ONCE_FOUND = 4, 10  # added up, for the search alone, so that a tiny model is soon done
_MOST_FOR_PROBES = 0.5  # of that
_IN_HAND = 0.95  # The rest is for a round that takes longer than expected.
_DISTURBED_FACTOR = 3  # on the real time, however little of it counts

# Rough figures from searches of the built-in workloads
_SETTINGS_MEASURED = 10
_WINNERS_SHARE = 0.25  # of the prototype's time
_MOST_TRIALS = 40
_RUNGS = 10


def expected_seconds(request: Request, prototype: Prototype) -> dict[str, float]:
    """By stage, from a few timed steps, if three seeds settle the verdict. Raises if the reference is over budget."""
    run, left = prototype.estimated_seconds, request.budget_seconds
    reference = max(0, FIRST_LOOK - len(prototype.runs)) * run if request.target is None else 0
    if reference > left:
        raise InputError(
            f"The reference alone would take about {duration(reference)}, which is over the budget of "
            f"{duration(left)}.{prototype.doubt} Raise --budget, or skip it with --reference or --target."
        )
    left -= reference
    measurement = MEASUREMENT_SECONDS + (prototype.profile.startup_seconds if prototype.profile else 0)
    sizes = math.log2(max(2, prototype.workload.rows["train"] / prototype.recipe.batch_size))
    usual = _usual_seconds(run)
    probe = min((sizes + _SETTINGS_MEASURED) * measurement, PROBES_SHARE * left, most_probe_seconds(run))
    winner = _WINNERS_SHARE * run + measurement
    timing = stretch_seconds(run) if request.target is None else measurement
    confirm = min(FIRST_LOOK * (winner + timing), left - probe)
    allowed = left - probe - confirm if left < math.inf else min(usual - probe, _once_found(run))
    stages = {"reference": reference, "probe": probe, "search": min(_MOST_TRIALS * winner, allowed), "confirm": confirm}
    if request.candidate is not None:
        stages |= {"probe": 0, "search": 0}
    return stages | ({"ladder": _RUNGS * winner} if request.ladder else {})


def most_probe_seconds(run_seconds: float) -> float:
    return _MOST_FOR_PROBES * _usual_seconds(run_seconds)


def _usual_seconds(run_seconds: float) -> float:
    return max(_RUNS * run_seconds, _LEAST_SECONDS)


def _once_found(run_seconds: float) -> float:
    return _RUNS_ONCE_FOUND * run_seconds + _SECONDS_ONCE_FOUND


class Allowance:
    """Counts the search's time. What other work on the machine took of it is not counted, except against a budget.

    Args:
        timing_seconds: What it takes to time the prototype beside one of the winner's runs.
        probe_seconds: What the probes took, as far as it counts.
        spent: Gives the seconds that `scale` has taken so far.
    """

    def __init__(
        self,
        budget_seconds: float,
        run_seconds: float,
        timing_seconds: float,
        probe_seconds: float,
        spent: Callable[[], float],
    ) -> None:
        self._budget_seconds, self._timing_seconds, self._spent = budget_seconds, timing_seconds, spent
        self._run_seconds, self._began = run_seconds, spent()
        whole = _IN_HAND * _usual_seconds(run_seconds)
        self._usual_seconds = whole - min(probe_seconds, _MOST_FOR_PROBES * whole)
        self._counted = 0.0

    def charge(self, runs: Sequence[Run], expected_seconds: float) -> None:
        """Counts a round. A disturbed one costs what it was expected to."""
        seconds = sum(run.cost_seconds for run in runs)
        self._counted += min(seconds, expected_seconds) if any(run.load.disturbed for run in runs) else seconds

    def seconds_left(self, winner_seconds: float | None) -> float:
        """Once there is a winner, which takes so long, enough of a budget is kept back to confirm it."""
        if self._budget_seconds < math.inf:
            confirming = 0 if winner_seconds is None else FIRST_LOOK * (winner_seconds + self._timing_seconds)
            return self._budget_seconds - self._spent() - confirming
        allowed = (
            self._usual_seconds if winner_seconds is None else min(self._usual_seconds, _once_found(self._run_seconds))
        )
        return min(allowed - self._counted, _DISTURBED_FACTOR * self._usual_seconds - (self._spent() - self._began))
