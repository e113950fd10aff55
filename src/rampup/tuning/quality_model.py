"""What the trials so far say of every recipe's validation quality: a Gaussian process.

It models the *lead*, which is by how many doublings of its length a run is ahead of the bar. On that scale much is
known beforehand, whatever the metric: twice the length adds about 1, a rate is worse on both sides of its best, and
samples count for less past a critical batch (McCandlish et al. 2018). A search can afford some twenty trials, too few
to learn that from, so it is the process's mean. Optuna's samplers take no such mean, and BoTorch imports torch.
"""

import itertools
import math
from dataclasses import dataclass

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist

from rampup.tuning.space import FIRST_SWITCH, LENGTH, OPTIMIZER, RATE, Points, Space

# All are guesses, in doublings.
_HEAD_START = 1.3  # that a tuned rate with a cooldown has over a prototype
_LOSS_BY_RATE = 0.15  # times the squared distance from the best rate
_CRITICAL_BY_STEPS = 1 / 6  # The critical batch is the prototype's, times this and the root of its number of steps.
_USUAL_LENGTH = -2
_LEAST_NOISE = 0.1  # which a smooth model leaves unexplained
_NOISE_FAR_BEHIND = 0.15  # of the part of a shortfall that is beyond one doubling
_ERRATIC_STEPS = 20  # at which a run's noise is one doubling
_DIVERGED, _NOISE_OF_DIVERGED = -2, 1.5  # against the worst trial
_REACH = np.array([2.5, 2, 3])  # in batch, rate and length, over which the rest of the landscape is smooth

_LEAD_AT_ONE_GAP = 2  # by the definition of `Bar.gap`
_FACTORS = 2.0 ** np.arange(-2, 3)  # that are tried on the gap, the noise and the roughness


@dataclass(frozen=True)
class Bar:
    """The quality to reach, signed so that higher is better."""

    quality: float
    gap: float  # by which the prototype falls short of it after a quarter of the samples that it needs
    noise: float  # between seeds


class QualityModel:
    """Fits itself to the points' qualities, of which a diverged trial's is minus infinity."""

    def __init__(self, space: Space, bar: Bar, points: Points, qualities: Points) -> None:
        self._space, self._bar, self._points = space, bar, points
        self.roughness, self.noise = 1.0, _LEAD_AT_ONE_GAP * bar.noise / bar.gap
        own = space.prototype.batch_size
        self._critical_batch = _CRITICAL_BY_STEPS * own * math.sqrt(space.samples / own)
        self._surprises = self._noises = np.zeros(0)
        if len(points):
            self._fit(qualities)
        self._solve()

    def mean(self, points: Points) -> Points:
        mean: Points = self._prior_mean(points) + self._kernel(points, self._points) @ self._weights
        return mean

    def deviation(self, points: Points) -> Points:
        seen = self._kernel(points, self._points)
        prior = (self._trends(points) ** 2).sum(axis=1) + (self.roughness / 2) ** 2
        deviation: Points = np.sqrt(np.maximum(0, prior - ((seen @ self._precision) * seen).sum(axis=1)))
        return deviation

    def covariance(self, some: Points, others: Points) -> Points:
        explained = self._kernel(some, self._points) @ self._precision @ self._kernel(self._points, others)
        return self._kernel(some, others) - explained

    def trial_noise(self, points: Points) -> Points:
        noise: Points = np.hypot(self._misfit(points, self.mean(points)), self.noise)
        return noise

    def _misfit(self, points: Points, leads: Points) -> Points:
        """A run of few steps, or one far behind, may not have left the first plateau, and says little of a full one."""
        misfit: Points = _LEAST_NOISE + _NOISE_FAR_BEHIND * np.maximum(0, -1 - leads) + self.erratic(points)
        return misfit

    def erratic(self, points: Points) -> Points:
        """Gives the noise that runs have for taking so few steps."""
        steps = self._space.samples * 2 ** points[:, LENGTH] / self._space.batch_sizes(points)
        noise: Points = (_ERRATIC_STEPS / steps) ** 2
        return noise

    def expect(self, point: Points) -> None:
        """Takes a trial that is about to run as done, with the expected result. The next one then looks elsewhere."""
        noise = self.trial_noise(point[None])
        self._surprises = np.append(self._surprises, self.mean(point[None]) - self._prior_mean(point[None]))
        self._points, self._noises = np.vstack([self._points, point]), np.append(self._noises, noise)
        self._solve()

    def _solve(self) -> None:
        self._precision = np.linalg.inv(self._kernel(self._points, self._points) + np.diag(self._noises**2))
        self._weights = self._precision @ self._surprises

    def _fit(self, qualities: Points) -> None:
        """Picks the gap, the noise and the roughness under which the qualities are likeliest."""
        points, best = self._points, -math.inf
        trends, rest, prior_mean = self._trends(points), self._rest(points, points), self._prior_mean(points)
        for factors in itertools.product(_FACTORS, _FACTORS[1:4], _FACTORS[1:4]):
            gap, noise, roughness = self._bar.gap * factors[0], self._bar.noise * factors[1], factors[2]
            leads, noises, log_slopes = self._leads(qualities, gap, noise)
            root = cho_factor(trends @ trends.T + roughness**2 * rest + np.diag(noises**2))
            misfit = (leads - prior_mean) @ cho_solve(root, leads - prior_mean) + (np.log2(factors) ** 2).sum()
            likelihood = log_slopes - misfit / 2 - np.log(root[0].diagonal()).sum()
            if likelihood > best:
                best, self.roughness, self._surprises, self._noises = likelihood, roughness, leads - prior_mean, noises
                self.noise = _LEAD_AT_ONE_GAP / math.asinh(1) * noise / gap

    def _leads(self, qualities: Points, gap: float, noise: float) -> tuple[Points, Points, float]:
        """Gives the leads, their noises, and the logarithm of how much that stretches the qualities.

        It is linear near the bar, and logarithmic far from it, where a shortfall shrinks by a power of the length.
        """
        is_scored, lengths = np.isfinite(qualities), self._points[:, LENGTH]
        ahead = np.where(is_scored, qualities - self._bar.quality, 0)
        leads = _LEAD_AT_ONE_GAP / math.asinh(1) * np.arcsinh(ahead / gap)
        slopes = _LEAD_AT_ONE_GAP / math.asinh(1) / np.hypot(ahead, gap)
        noises = np.hypot(self._misfit(self._points, leads), slopes * noise)
        worst = (leads - lengths)[is_scored].min(initial=_DIVERGED) + _DIVERGED + lengths
        log_slopes = float(np.log(slopes[is_scored]).sum())
        return np.where(is_scored, leads, worst), np.where(is_scored, noises, _NOISE_OF_DIVERGED), log_slopes

    def _prior_mean(self, points: Points) -> Points:
        space = self._space
        optimizers = np.log2([each.expected_gain if each else 1 for each in space.optimizers])
        switches = np.log2([each.expected_gain for each in space.switches])
        techniques = optimizers[points[:, OPTIMIZER].astype(int)] + points[:, FIRST_SWITCH:] @ switches
        wasted = self._waste(points) + _LOSS_BY_RATE * points[:, RATE] ** 2
        mean: Points = _HEAD_START + points[:, LENGTH] + techniques - wasted
        return mean

    def _waste(self, points: Points) -> Points:
        """Gives the doublings that a batch needs more than the prototype's does."""
        own, critical = self._space.prototype.batch_size, self._critical_batch
        waste: Points = np.log2((critical + self._space.batch_sizes(points)) / (critical + own))
        return waste

    def _kernel(self, some: Points, others: Points) -> Points:
        kernel: Points = self._trends(some) @ self._trends(others).T + self.roughness**2 * self._rest(some, others)
        return kernel

    def _trends(self, points: Points) -> Points:
        """Gives the ways in which the mean may be wrong throughout, each times its standard deviation."""
        rate, length, waste = points[:, RATE], points[:, LENGTH] - _USUAL_LENGTH, self._waste(points)
        batch = np.log2(self._space.batch_sizes(points) / self._critical_batch)
        shared = [1.3 * np.ones(len(points)), 0.25 * length, 0.04 * length**2, 0.45 * rate, 0.05 * rate**2]
        shared += [0.5 * waste, 0.2 * batch, 0.08 * rate * length, 0.08 * rate * batch]
        by_optimizer = [0.6 * np.ones(len(points)), 0.25 * rate, 0.12 * length, 0.2 * waste]
        chosen = [points[:, OPTIMIZER] == number for number in range(len(self._space.optimizers))]
        own = [trend * is_chosen for is_chosen in chosen for trend in by_optimizer]
        return np.column_stack([*shared, *own, 0.25 * (points[:, FIRST_SWITCH:] - 0.5)])

    def _rest(self, some: Points, others: Points) -> Points:
        """Gives a Matérn kernel. Another optimizer or another switch leaves a part of the likeness."""

        def place(points: Points) -> Points:
            batch = np.log2(self._space.batch_sizes(points))
            scaled: Points = np.column_stack([batch, points[:, [RATE, LENGTH]]]) / _REACH
            return scaled

        distance = math.sqrt(5) * cdist(place(some), place(others))
        same_optimizer = some[:, OPTIMIZER, None] == others[:, OPTIMIZER]
        other_switches = cdist(some[:, FIRST_SWITCH:], others[:, FIRST_SWITCH:], "cityblock")
        likeness = np.where(same_optimizer, 1, 0.4) * 0.95**other_switches
        rest: Points = likeness * (1 + distance + distance**2 / 3) * np.exp(-distance) / 4
        return rest
