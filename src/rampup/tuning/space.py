"""The recipes that the search chooses from, as rows of numbers that a model can be fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.results import Description, Measurement
from rampup.runs.throughput import seconds_for
from rampup.techniques.registry import all_techniques, at_batch_size, optimizer_of, turned_on
from rampup.techniques.technique import OptimizerTechnique, Settings, Technique
from rampup.techniques.warmup import with_warmup_and_cooldown
from rampup.tuning.probe import Speeds

# A point's columns. The optimizer and the batch are places in the space's lists. The rate is in doublings from the
# suggested one, and the length in doublings from what the prototype needs. Then comes a 0 or 1 for each switch.
OPTIMIZER, BATCH, RATE, LENGTH, FIRST_SWITCH = range(5)
Points = NDArray[np.float64]

# All are guesses.
_RATES = np.arange(-8, 8.1, 2 / 3)
_FEWEST_STEPS = 16
_LONGEST = 1.5  # times the prototype's length. Past this, a recipe needs a smaller batch and not more time.
_RATE_WITH_COOLDOWN = 2  # times a prototype's rate, which is most often constant and careful
RATE_BY_LENGTH = -0.3  # the exponent: a shorter run takes a higher rate (Bjorck et al. 2024 find -0.32)
_GAIN_OF_EXACTNESS = 1.05


@dataclass(frozen=True)
class Switch:
    """A technique that is on or off, with any optimizer."""

    technique: Technique
    expected_gain: float
    # For an approximation that the probe chose, on means going without it: these settings, and so much slower.
    exact: Settings | None = None
    slowdown: float = 1


class Space:
    """Knows each point's recipe, and from the probe how long it takes.

    Args:
        samples: That the prototype needs to reach the bar.
        evaluation_seconds: Of one validation.
    """

    def __init__(
        self, workload: Description, prototype: Recipe, speeds: Speeds, samples: float, evaluation_seconds: float
    ) -> None:
        self.workload, self.prototype, self.samples = workload, prototype, samples
        self._speeds, self._evaluation_seconds = speeds, evaluation_seconds
        self.sizes = np.array([each.settings["batch_size"] for each in speeds.by_batch])
        self._plain = with_warmup_and_cooldown(prototype).replace(max_steps=None, target=None, patience=None)
        self.rates: Points = _RATES
        self.optimizers, self.switches = self._techniques()

    def _techniques(self) -> tuple[list[Technique | None], list[Switch]]:
        """Gives the optimizers, of which the first is the prototype's, and the switches."""
        workload, prototype, speeds = self.workload, self.prototype, self._speeds
        usable = [each for each in all_techniques() if each.title not in speeds.failures]
        starts = [(each, start) for each in usable if (start := each.start_from(self._plain, workload))]
        rivals = [each for each, start in starts if _is_rival(each, start, prototype)]
        bases = [self._plain, *(start for each, start in starts if each in rivals)]
        switches = [
            Switch(each, each.expected_gain)
            for each in usable
            if not isinstance(each, OptimizerTechnique) and any(each.start_from(base, workload) for base in bases)
        ]
        for each in usable:
            if not each.keeps_mathematics and (gain := speeds.gains.get(each.title, 1)) > 1 and self._has(each):
                exact = {key: getattr(prototype, key) for key in each.keys}
                switches.append(Switch(each, _GAIN_OF_EXACTNESS, exact, slowdown=gain))
        return [None, *rivals], switches

    def _has(self, technique: Technique) -> bool:
        return any(key in each.settings for each in self._speeds.by_batch for key in technique.keys)

    def recipe(self, point: Points) -> Recipe:
        prototype, speed = self.prototype, self._speeds.by_batch[int(point[BATCH])]
        samples = self.samples * 2 ** point[LENGTH]
        recipe = at_batch_size(self._plain, speed.settings["batch_size"])
        lr = recipe.lr * _RATE_WITH_COOLDOWN * (samples / self._prototypes_samples) ** RATE_BY_LENGTH
        recipe = recipe.replace(**speed.settings, lr=lr, epochs=self._epochs(samples, speed))
        if rival := self.optimizers[int(point[OPTIMIZER])]:
            recipe = rival.start_from(recipe, self.workload) or recipe
        if optimizer := optimizer_of(recipe):
            recipe = recipe.replace(**optimizer.follow_batch(recipe, prototype))
        recipe = recipe.replace(lr=rounded(recipe.lr * 2 ** point[RATE]))
        for switch in self.switches_of(point):
            changed = (
                recipe.replace(**switch.exact) if switch.exact else switch.technique.start_from(recipe, self.workload)
            )
            recipe = changed or recipe
        return recipe

    def _epochs(self, samples: float, speed: Measurement) -> float:
        """Where a step is compiled, a last batch of another size would be compiled anew. So there is none."""
        rows, size = self.workload.rows["train"], speed.settings["batch_size"]
        if not any(each.compiles_each_shape for each in turned_on(speed.settings)):
            return rounded(samples / rows)
        epochs, rest = divmod(samples, rows)
        in_whole_steps = epochs + min(rows, math.ceil(rest / size) * size) / rows
        return round(float(in_whole_steps), len(str(rows)))

    def trial(self, point: Points) -> Recipe:
        """Gives the recipe with one validation. A run that cools down shows its worth only at the end."""
        recipe = self.recipe(point)
        return recipe.replace(eval_every=math.ceil(recipe.epochs))

    def switches_of(self, point: Points) -> list[Switch]:
        return [switch for switch, is_on in zip(self.switches, point[FIRST_SWITCH:], strict=True) if is_on]

    def batch_sizes(self, points: Points) -> NDArray[np.int64]:
        sizes: NDArray[np.int64] = self.sizes[points[:, BATCH].astype(int)]
        return sizes

    def seconds(self, points: Points) -> Points:
        """Estimates whole runs on the whole machine, which validate as often as the prototype does."""
        epochs = self.samples * 2 ** points[:, LENGTH] / self.workload.rows["train"]
        more_validations = np.maximum(0, epochs / self.prototype.eval_every - 0.5)
        seconds: Points = self.trial_seconds(points) + more_validations * self._evaluation_seconds
        return seconds

    def trial_seconds(self, points: Points) -> Points:
        """Estimates trials on the whole machine, with their start-up and their one validation."""
        by_batch, batch = self._speeds.by_batch, points[:, BATCH].astype(int)
        samples = self.samples * 2 ** points[:, LENGTH]
        updates = np.array([self._speeds.update_seconds.get(each.title, 0) if each else 0 for each in self.optimizers])
        slowdown = np.exp(points[:, FIRST_SWITCH:] @ np.log([each.slowdown for each in self.switches]))
        alone = np.empty(len(points))
        for number, measurement in enumerate(by_batch):
            alone[batch == number] = seconds_for(measurement, samples[batch == number])
        updating = updates[points[:, OPTIMIZER].astype(int)] * samples / self.sizes[batch]
        seconds: Points = slowdown * alone + updating + self._evaluation_seconds
        return seconds

    def at_lengths(self, points: Points, lengths: Points | Sequence[float] | float) -> Points:
        """Gives the points with these lengths, or with the nearest that the space has."""
        fewest_steps = min(_FEWEST_STEPS, math.ceil(self.workload.steps / _FEWEST_STEPS))
        shortest = np.log2(fewest_steps * self.batch_sizes(points) / self.samples)
        moved = points.copy()
        moved[:, LENGTH] = np.clip(lengths, shortest, math.log2(_LONGEST * self._prototypes_samples / self.samples))
        return moved

    @property
    def _prototypes_samples(self) -> float:
        return max(self.samples, self.prototype.epochs * self.workload.rows["train"])


def _is_rival(technique: Technique, start: Recipe, prototype: Recipe) -> bool:
    """Nothing is known of what a workload's own kind of optimizer does besides, so it stays."""
    return isinstance(technique, OptimizerTechnique) and prototype.optimizer not in ("own", start.optimizer)
