"""The recipes that the search chooses from for a user's command, which has only what it marks."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.command import Command
from rampup.runs.results import Description
from rampup.techniques.technique import Technique
from rampup.tuning.probe import Speeds
from rampup.tuning.space import BATCH, LENGTH, OPTIMIZER, RATE, RATE_BY_LENGTH, Points, Space, Switch

# Both are guesses.
_CLEARLY_FASTER = 1.1
_GAIN_OF_A_CHOICE = 1.05  # Above 1, each gets a trial.


class CommandSpace(Space):
    """A choice that the probe found faster is a switch. Any other may be another optimizer, and is modelled as one."""

    def __init__(self, workload: Description, prototype: Recipe, speeds: Speeds, samples: float) -> None:
        assert workload.command is not None
        self._command: Command = workload.command
        super().__init__(workload, prototype, speeds, samples, evaluation_seconds=0)
        if "lr" not in self._command.numbers:
            self.rates = np.zeros(1)

    def _techniques(self) -> tuple[list[Technique | None], list[Switch]]:
        optimizers: list[Technique | None] = [None]
        switches = []
        titles = [f"{name}={option}" for name, options in self._command.choices.items() for option in options[1:]]
        gains = {title: self._speeds.gains.get(title, 1) for title in titles if title not in self._speeds.failures}
        for title in sorted(gains, key=gains.__getitem__):  # Of two values that are both on, the faster is set last.
            choice = Technique(title=title, start_from=partial(_with_choice, title), expected_gain=_GAIN_OF_A_CHOICE)
            if gains[title] > _CLEARLY_FASTER:
                switches.append(Switch(choice, expected_gain=1, slowdown=1 / gains[title]))
            else:
                optimizers.append(choice)
        if self._command.numbers.get("weight_decay"):
            decay = Technique(title="Weight decay by length", start_from=self._with_decay)
            switches.append(Switch(decay, expected_gain=1))
        return optimizers, switches

    def recipe(self, point: Points) -> Recipe:
        prototype, size = self.prototype, int(self.sizes[int(point[BATCH])])
        epochs = self.samples * 2 ** point[LENGTH] / self._command.rows
        epochs = round(epochs) if self._command.takes_whole_epochs else rounded(epochs)
        recipe = prototype.replace(batch_size=size, epochs=epochs if self._command.has_length else prototype.epochs)
        if "lr" in self._command.numbers:
            suggested = math.sqrt(size / prototype.batch_size) * (recipe.epochs / prototype.epochs) ** RATE_BY_LENGTH
            recipe = recipe.replace(lr=rounded(prototype.lr * suggested * 2 ** point[RATE]))
        switched = [switch.technique for switch in self.switches_of(point)]
        for technique in filter(None, [*switched, self.optimizers[int(point[OPTIMIZER])]]):
            recipe = technique.start_from(recipe, self.workload) or recipe
        return recipe

    def trial(self, point: Points) -> Recipe:
        return self.recipe(point)

    def at_lengths(self, points: Points, lengths: Points | Sequence[float] | float) -> Points:
        moved, rows = super().at_lengths(points, lengths), self._command.rows
        if not self._command.has_length:
            moved[:, LENGTH] = math.log2(self.prototype.epochs * rows / self.samples)
        elif self._command.takes_whole_epochs:
            epochs = np.maximum(1, np.round(self.samples * 2 ** moved[:, LENGTH] / rows))
            moved[:, LENGTH] = np.log2(epochs * rows / self.samples)
        return moved

    def _with_decay(self, recipe: Recipe, workload: Description) -> Recipe:
        """Has the weights shrink as far over the run as the prototype's do."""
        shrinking = [each.lr * each.epochs / each.batch_size for each in (self.prototype, recipe)]
        return recipe.replace(weight_decay=rounded(self.prototype.weight_decay * shrinking[0] / shrinking[1]))


def _with_choice(choice: str, recipe: Recipe, workload: Description) -> Recipe:
    name = choice.partition("=")[0]
    others = [each for each in recipe.command_choices if each.partition("=")[0] != name]
    return recipe.replace(command_choices=tuple(sorted([*others, choice])))
