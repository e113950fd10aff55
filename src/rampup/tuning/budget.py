"""The time of `scale`: how long each stage is expected to take, and how long the search may go on."""

import math
from collections.abc import Callable

from rampup.errors import InputError
from rampup.tuning.clock import Run
from rampup.tuning.probe import PROBES_SHARE
from rampup.tuning.prototype import Prototype
from rampup.tuning.timing import stretch_seconds
from rampup.tuning.trainable import Request
from rampup.tuning.verdict import FIRST_LOOK
from rampup.wording import duration

# Without a budget, in runs of the prototype, each of which counts as at least 90 s. All are guesses.
_LEAST_RUN_SECONDS = 90
_ONCE_FOUND, _AT_MOST = 0.5, 3
_DISTURBED_RUNS = 2 * _AT_MOST  # of real time, however little of it counts

# Rough figures from searches of the built-in workloads
MEASUREMENT_SECONDS = 1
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
    measurement = prototype.profile.startup_seconds + MEASUREMENT_SECONDS
    sizes = math.log2(max(2, prototype.workload.rows["train"] / prototype.recipe.batch_size))
    probe = min((sizes + _SETTINGS_MEASURED) * measurement, PROBES_SHARE * left)
    winner = _WINNERS_SHARE * run + measurement
    timing = stretch_seconds(run) if request.target is None else measurement
    confirm = min(FIRST_LOOK * (winner + timing), left - probe)
    allowed = left - probe - confirm if left < math.inf else max(run, _LEAST_RUN_SECONDS)
    stages = {"reference": reference, "probe": probe, "search": min(_MOST_TRIALS * winner, allowed), "confirm": confirm}
    if request.candidate is not None:
        stages |= {"probe": 0, "search": 0}
    return stages | ({"ladder": _RUNGS * winner} if request.ladder else {})


class Allowance:
    """Counts the search's time. What other work on the machine took of it is not counted, except against a budget.

    Args:
        spent: Gives the seconds that `scale` has taken so far.
        timing_seconds: What it takes to time the prototype beside one of the winner's runs.
    """

    def __init__(
        self, budget_seconds: float, run_seconds: float, timing_seconds: float, spent: Callable[[], float]
    ) -> None:
        self._budget_seconds, self._timing_seconds, self._spent = budget_seconds, timing_seconds, spent
        self._usual_seconds, self._began = max(run_seconds, _LEAST_RUN_SECONDS), spent()
        self._costs = [0.0]
        self._start_up_seconds = math.inf
        self.ran_out = False

    def charge(self, trial: Run, expected_seconds: float) -> None:
        """A disturbed trial costs what the probe says that its steps take, and the quickest start-up seen."""
        self._start_up_seconds = min(self._start_up_seconds, max(0, trial.cost_seconds - trial.result.seconds))
        undisturbed = min(trial.cost_seconds, self._start_up_seconds + expected_seconds)
        self._costs.append(undisturbed if trial.load.disturbed else trial.cost_seconds)

    def has_time(self, passed: bool, exploring: bool) -> bool:
        """Whether one more trial fits. Once a recipe has `passed`, enough of a budget is kept back to confirm it."""
        if self._budget_seconds < math.inf:
            last = self._costs[-1]
            confirming = last + FIRST_LOOK * (last + self._timing_seconds) if passed else 0
            fits = self._spent() + last + confirming < self._budget_seconds
        else:
            runs = _ONCE_FOUND if passed and exploring else _AT_MOST
            fits = sum(self._costs) < runs * self._usual_seconds
            fits &= self._spent() - self._began < _DISTURBED_RUNS * self._usual_seconds
        self.ran_out |= not fits
        return fits
