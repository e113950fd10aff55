"""All that `scale` knows of what it tunes, and what it is asked to do with it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

from rampup.recipe import Recipe
from rampup.runs.spec import RunSpec

_SEARCH_SEEDS, _CONFIRM_SEEDS = 1000, 2000  # offsets from the run's seed


class Trainable(Protocol):
    """Says which run answers each of the search's questions.

    Every answer holds the identity of its work, so the search notices when the thing that it tunes has changed.
    """

    @property
    def name(self) -> str: ...

    @property
    def seed(self) -> int:
        """The prototype's first, from which all others count."""

    @property
    def same_code(self) -> bool:
        """Whether the user vouches that changes to the code leave earlier work valid."""

    def describing(self, untrained_seeds: list[int]) -> RunSpec:
        """Gives the run that leaves a `Description`, with the scores of a fresh model from each seed."""

    def probing(self, recipe: Recipe, variants: list[dict[str, Any]], **options: Any) -> RunSpec:
        """Gives the run that leaves a `Probe` of these changes to the recipe."""

    def training(
        self, recipe: Recipe, seed: int, score: Literal["valid", "test"], max_seconds: float | None
    ) -> RunSpec:
        """Gives the run that leaves a `Result`, with its curve and its warnings."""

    def tracing(self, recipe: Recipe) -> RunSpec:
        """Gives the run that leaves a `Trace` of the recipe's steps, with random draws off."""

    def asked_otherwise(self, stored: RunSpec) -> str:
        """Says how a stored run differs in what its result does not record. It is empty if in nothing."""


@dataclass(frozen=True)
class TrainableWorkload:
    """A workload, with its data and options, as the prototype's spec names it."""

    spec: RunSpec

    @property
    def name(self) -> str:
        return Path(self.spec.workload).name

    @property
    def seed(self) -> int:
        return self.spec.seed

    @property
    def same_code(self) -> bool:
        return self.spec.same_code

    def describing(self, untrained_seeds: list[int]) -> RunSpec:
        return self.spec.replace(kind="describe", hold_back=True, untrained_seeds=untrained_seeds)

    def probing(self, recipe: Recipe, variants: list[dict[str, Any]], **options: Any) -> RunSpec:
        return self._with(recipe).replace(kind="probe", variants=variants, **options)

    def training(
        self, recipe: Recipe, seed: int, score: Literal["valid", "test"], max_seconds: float | None
    ) -> RunSpec:
        return self._with(recipe).replace(kind="train", seed=seed, score=score, max_seconds=max_seconds)

    def tracing(self, recipe: Recipe) -> RunSpec:
        return self._with(recipe).replace(kind="trace", score="none")

    def asked_otherwise(self, stored: RunSpec) -> str:
        """A result of format 1 does not record the workload, its options or its initial weights."""
        alike = self.spec.model_dump(include={"recipe", "settings", "seed", "auto_batch"})
        return self.spec.conflict(stored.replace(**alike)) if stored.format == 1 else ""

    def _with(self, recipe: Recipe) -> RunSpec:
        return self.spec.replace(recipe=recipe.model_dump(), as_declared=False, settings={}, hold_back=True)


class TrainableCommand(TrainableWorkload):
    """A user's command. It can only be run whole, so it has neither probes nor traces of its steps."""

    def training(
        self, recipe: Recipe, seed: int, score: Literal["valid", "test"], max_seconds: float | None
    ) -> RunSpec:
        assert self.spec.command is not None
        feasible = self.spec.command.shortest(recipe) if recipe.max_steps else recipe
        return super().training(feasible, seed, score, max_seconds)


@dataclass(frozen=True)
class Request:
    """What `scale` is asked to do."""

    trainable: Trainable
    command: str
    devices: int | None = None  # the most to use; by default all GPUs
    nodes: int = 1
    margin: str | float | None = None
    budget_seconds: float = math.inf
    target: float | None = None
    references: Sequence[Path] = ()
    ladder: bool = False
    quick: bool = False
    candidate: Mapping[str, Any] | None = None  # changes to the prototype, to be judged in place of a search

    @property
    def search_seeds(self) -> range:
        return range(self.trainable.seed + _SEARCH_SEEDS, self.trainable.seed + _SEARCH_SEEDS + 100)

    @property
    def first_confirming_seed(self) -> int:
        return self.trainable.seed + _CONFIRM_SEEDS
