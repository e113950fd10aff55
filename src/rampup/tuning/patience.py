"""How long `scale` waits for a quiet machine, and how much it measures again."""

import time
from collections.abc import Callable

from rampup.tuning.load import Load, has_room
from rampup.wording import duration

# All are guesses. They keep the cost of a machine that is always busy in proportion to the work.
REPEATED_RUNS = 3  # of the prototype's length
_REPEATS_SHARE, _WAITING_SHARE = 0.25, 0.125  # of what is left of the budget
_LONGEST_WAIT_SECONDS = 300
_LOOK_SECONDS = 0.3


class Patience:
    """For one stage: waits that add up to one run of the prototype, and repeats that add up to three."""

    def __init__(self, run_seconds: float, budget_seconds: float, say: Callable[[str], None]) -> None:
        self._run_seconds, self._say = run_seconds, say
        self._repeats_left = min(REPEATED_RUNS * run_seconds, _REPEATS_SHARE * budget_seconds)
        self._most_waiting = min(run_seconds, _WAITING_SHARE * budget_seconds)
        self._waited = 0.0

    def allows_repeat(self, load: Load, cost_seconds: float, worked_seconds: float) -> bool:
        """Waits until a repeat of a disturbed run would be undisturbed. Says whether to make it.

        On a busy machine the length of a run can be far overrated, so the waits also stay under half of the time that
        all runs so far have really taken.
        """
        if min(cost_seconds, self._run_seconds) > self._repeats_left or self._repeats_left <= 0:
            return False
        started = time.perf_counter()
        most = min(_LONGEST_WAIT_SECONDS, min(self._most_waiting, worked_seconds / 2) - self._waited)
        quiet = has_room(load.cores, _LOOK_SECONDS)
        if not quiet and most > _LOOK_SECONDS:
            self._say(f"  The machine is busy. Waiting up to {duration(most)} for it.")
            while not quiet and time.perf_counter() - started < most:
                quiet = has_room(load.cores, _LOOK_SECONDS)
            self._waited += time.perf_counter() - started
        if not quiet:
            self._repeats_left -= _LOOK_SECONDS  # Even looking ends, on a machine that stays busy.
        return quiet

    def repeated(self, seconds: float) -> None:
        self._repeats_left -= seconds
