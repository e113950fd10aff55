"""How long a recipe takes: the probe's estimate, corrected by the trials so far."""

import math
import statistics
from collections.abc import Sequence

import numpy as np

from rampup.tuning.clock import Run
from rampup.tuning.space import FIRST_SWITCH, OPTIMIZER, Points, Space

# Guesses at standard deviations of the logarithm of a time
_NOISE = 0.15  # of one trial
_BY_TECHNIQUE, _IN_A_SLOT = 0.12, 0.5  # of the probe's error


class TimeModel:
    """A ridge regression of the trials' times on their techniques. Those that other work disturbed are left out.

    Args:
        slots: How many trials share the machine.
        overheads: The seconds that each round took beyond its longest run, as for loading the workload.
    """

    def __init__(
        self, space: Space, slots: int, points: Points, runs: Sequence[Run], overheads: Sequence[float]
    ) -> None:
        self._space, self._overhead = space, statistics.median(overheads or [1])
        self._slot_guess = math.sqrt(slots) if not space.workload.machine.gpus else 1
        timed = np.array([run.result.status == "completed" and not run.load.disturbed for run in runs], bool)
        seconds = np.array([run.result.seconds for run in runs])[timed]
        errors = np.log(seconds / (self._slot_guess * space.trial_seconds(points[timed])))
        terms = np.column_stack([np.full(timed.sum(), _IN_A_SLOT), self._techniques(points[timed])])
        fitted = np.linalg.solve(terms.T @ terms + _NOISE**2 * np.eye(terms.shape[1]), terms.T @ errors)
        self._slot_factor, self._effects = self._slot_guess * math.exp(_IN_A_SLOT * fitted[0]), fitted[1:]

    def seconds(self, points: Points) -> Points:
        """Of a run that has the machine to itself."""
        seconds: Points = self._space.seconds(points) * self._correction(points)
        return seconds

    def cost(self, points: Points) -> Points:
        """Of a trial, from its launch to its end."""
        return self._overhead + self._slot_factor * self._space.trial_seconds(points) * self._correction(points)

    def _correction(self, points: Points) -> Points:
        correction: Points = np.exp(self._techniques(points) @ self._effects)
        return correction

    def _techniques(self, points: Points) -> Points:
        rivals = points[:, OPTIMIZER, None] == np.arange(1, len(self._space.optimizers))
        return _BY_TECHNIQUE * np.column_stack([rivals, points[:, FIRST_SWITCH:] / 2])
