"""The two sides' times, from runs that took turns on the machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from rampup.runs.results import Result
from rampup.tuning.clock import Run, calibrated, no_slower_than
from rampup.tuning.verdict import FIRST_LOOK

# Both are guesses. Over two seconds a step rate repeats to a few percent.
_STRETCH_SHARE, _LEAST_STRETCH_SECONDS = 0.05, 2


def stretch_seconds(run_seconds: float, seconds_left: float = math.inf) -> float:
    """For how long a stored run of the prototype is repeated after its first step, to set its clock.

    The root is for runs near a minute, whose steps may be so slow that two seconds hold only a dozen.
    """
    wanted = max(math.sqrt(run_seconds), _STRETCH_SHARE * run_seconds)
    return min(run_seconds, max(_LEAST_STRETCH_SECONDS, min(wanted, seconds_left)))


@dataclass(frozen=True)
class Pair:
    """A run of the winner, and the run of the prototype that followed it."""

    winner: Run
    reference: Run
    stretch: Run | None = None  # If the reference is from earlier, this repeats its first steps, or all of them.

    @property
    def beside(self) -> Run:
        return self.stretch or self.reference

    @property
    def disturbed(self) -> bool:
        return self.winner.load.disturbed or self.beside.load.disturbed


def prototype_runs(pairs: Sequence[Pair]) -> list[Result]:
    """Each pair's reference, by the clock of the moment at which its winner ran.

    One that met more load than its winner is given the best pace that the prototype has shown, so that no load counts
    as a gain.
    """
    best_pace = min(run.pace for pair in pairs for run in (pair.reference, pair.beside))
    results = []
    for pair in pairs:
        result = calibrated(pair.reference, pair.stretch) if pair.stretch else pair.reference.result
        one_sided = pair.beside.load.is_worse_than(pair.winner.load)
        results.append(no_slower_than(result, best_pace) if one_sided else result)
    return results


def counted(disturbed: Sequence[bool]) -> list[int]:
    """Which pairs the speed-up rests on: the undisturbed ones if they are enough for an interval, or else all."""
    calm = [number for number, was in enumerate(disturbed) if not was]
    return calm if len(calm) >= FIRST_LOOK else list(range(len(disturbed)))
