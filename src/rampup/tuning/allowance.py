"""How long the search may go on."""

import math
from collections.abc import Callable

from rampup.tuning.clock import Run
from rampup.tuning.verdict import FIRST_LOOK

# Without a budget, in runs of the prototype, each of which counts as at least 90 s. All are guesses.
_LEAST_RUN_SECONDS = 90
_ONCE_FOUND, _AT_MOST = 0.5, 3
_DISTURBED_RUNS = 2 * _AT_MOST  # of real time, however little of it counts


def usual_search_seconds(run_seconds: float) -> float:
    return max(run_seconds, _LEAST_RUN_SECONDS)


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
        self._usual_seconds, self._began = usual_search_seconds(run_seconds), spent()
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
