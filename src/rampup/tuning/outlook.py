"""What the two models make of the space: how soon each recipe reaches the bar, and which trial would teach the most."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
from scipy.special import ndtri

from rampup.tuning.failures import Failures
from rampup.tuning.quality_model import QualityModel
from rampup.tuning.space import FIRST_SWITCH, LENGTH, OPTIMIZER, Points, Space
from rampup.tuning.time_model import TimeModel

# All are guesses.
_CONTENDERS, _WORTH_A_TRIAL, _SWITCHED = 160, 50, 12
_HOPE = 1.5  # standard deviations, by which a contender may be better than expected
_LEAST_DOUBT = 0.2  # doublings. A winner that falls just short costs many seeds, and often the verdict.
_FINAL_LENGTHS = np.arange(-1, 2.01, 0.125)
_OUTCOMES = ndtri((np.arange(21) + 0.5) / 21)  # equally likely results of a trial, in standard deviations


class Outlook:
    """Holds `points`, each at the length at which it is expected to reach the bar, and their `merits`.

    A merit is minus the binary logarithm of that run's seconds.

    Args:
        tried: The points of the trials so far.
    """

    def __init__(self, space: Space, quality: QualityModel, time: TimeModel, failures: Failures, tried: Points) -> None:
        self._space, self.quality, self.time, self.failures = space, quality, time, failures
        switches = [
            each.expected_gain > each.slowdown and each.technique.title not in failures.by_technique
            for each in space.switches
        ]
        self.points, self.merits = np.zeros((0, FIRST_SWITCH + len(switches))), np.zeros(0)
        self._add(tried)
        self._add(self._grid(self.best[FIRST_SWITCH:] if len(self.points) else switches))
        for _ in range(2):
            self._add(self._switched(self.points[np.argsort(-self.merits, kind="stable")[:_SWITCHED]]))

    @property
    def best(self) -> Points:
        best: Points = self.points[self.merits.argmax()]
        return best

    def best_with(self, optimizer: int) -> Points | None:
        chosen = np.flatnonzero(self.points[:, OPTIMIZER] == optimizer)
        return self.points[chosen[self.merits[chosen].argmax()]] if len(chosen) else None

    def at_the_bar(self, points: Points) -> tuple[Points, Points]:
        """Gives the points at the lengths that reach the bar, and their merits. A shortfall counts as more length."""
        for _ in range(4):
            points = self._space.at_lengths(points, points[:, LENGTH] - 0.8 * self.quality.mean(points))
        return points, np.minimum(0, self.quality.mean(points)) - np.log2(self.time.seconds(points))

    def most_telling(
        self, seconds_to_beat: float, free_seconds: float, most_seconds: float, shortest: float
    ) -> tuple[Points, float] | None:
        """Finds the trial that is expected to raise the best merit most for its cost, and by how much.

        That is the knowledge gradient (Frazier, Powell and Dayanik 2009).

        Args:
            seconds_to_beat: A recipe that takes longer is worth nothing.
            free_seconds: That the round takes in any case.
            most_seconds: That a trial may cost.
            shortest: The doublings by which a trial may be shorter than it takes to reach the bar.
        """
        longer = self._space.at_lengths(self.points, self.points[:, LENGTH] + 1)
        gain_by_lead = np.log2(self.time.seconds(longer) / self.time.seconds(self.points)).clip(0.3, 1)
        hopes = self.merits + _HOPE * gain_by_lead * self.quality.deviation(self.points)
        chosen = np.unique([self.merits.argmax(), *np.argsort(-hopes, kind="stable")[:_CONTENDERS]])
        first = np.vstack([self.best, self.points[np.argsort(-hopes, kind="stable")[:_WORTH_A_TRIAL]]])
        trials = np.vstack(
            [self._space.at_lengths(first, first[:, LENGTH] - less) for less in (0, shortest / 2, shortest)]
        )
        trials = trials[self.time.cost(trials) <= most_seconds]
        if not len(trials):
            return None

        spread = np.hypot(self.quality.deviation(trials), self.quality.trial_noise(trials))
        moves = self.quality.covariance(trials, self.points[chosen]) * gain_by_lead[chosen] / spread[:, None]
        floor = -math.log2(seconds_to_beat)
        after = (self.merits[chosen] + _OUTCOMES[:, None, None] * moves).max(axis=2).clip(min=floor).mean(axis=0)
        gains = after - max(floor, self.merits.max())
        pick = (gains / np.maximum(free_seconds, self.time.cost(trials))).argmax()
        return trials[pick], float(gains.max())

    def most_hopeful(self, seconds_to_beat: float, most_seconds: float) -> Points | None:
        """Finds the trial that may be furthest ahead of the bar for its cost.

        A merit takes it that more length makes up for a shortfall, which on a plateau it does not.
        """
        trials = self._around_their_lengths(self.points)
        trials = trials[(self.time.seconds(trials) < seconds_to_beat) & (self.time.cost(trials) <= most_seconds)]
        hopes = (self.quality.mean(trials) + _HOPE * self.quality.deviation(trials)) / self.time.cost(trials)
        return trials[hopes.argmax()] if hopes.max(initial=0) > 0 else None

    def safe(self, points: Points, caution: float, noises: float) -> Points:
        """Gives the points at each length that is ahead by `caution` standard deviations and so many seed noises.

        The quickest comes first.
        """
        runs = self._around_their_lengths(self.at_the_bar(points[self.failures.allow(points)])[0])
        least_doubt = _LEAST_DOUBT * max(1, self.quality.roughness)  # On a rough landscape, a cliff may be near.
        doubt = np.maximum(least_doubt, self.quality.deviation(runs)) + self.quality.erratic(runs)
        runs = runs[self.quality.mean(runs) >= caution * doubt + noises * self.quality.noise]
        return runs[np.argsort(self.time.seconds(runs), kind="stable")]

    def leaders(self) -> Points:
        return self.points[np.argsort(-self.merits, kind="stable")[:_WORTH_A_TRIAL]]

    def _around_their_lengths(self, points: Points) -> Points:
        return np.vstack([self._space.at_lengths(points, points[:, LENGTH] + change) for change in _FINAL_LENGTHS])

    def _add(self, points: Points) -> None:
        known = {kind_of(point) for point in self.points}
        fresh = {kind: point for point in points[self.failures.allow(points)] if (kind := kind_of(point)) not in known}
        if fresh:
            points, merits = self.at_the_bar(np.array(list(fresh.values())))
            self.points, self.merits = np.vstack([self.points, points]), np.append(self.merits, merits)

    def _grid(self, switches: Sequence[float] | Points) -> Points:
        space = self._space
        settings = itertools.product(range(len(space.optimizers)), range(len(space.sizes)), space.rates)
        return np.array([[*each, -2, *switches] for each in settings], float)

    def _switched(self, points: Points) -> Points:
        """Gives each point with each one of its switches turned."""
        turns = np.eye(points.shape[1], dtype=bool)[FIRST_SWITCH:]
        return np.where(turns[:, None], 1 - points, points).reshape(-1, points.shape[1])


def kind_of(point: Points) -> tuple[float, ...]:
    """Gives all of a point but its length."""
    values = point.tolist()
    return *values[:LENGTH], *values[FIRST_SWITCH:]
