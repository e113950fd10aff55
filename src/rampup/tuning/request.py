"""What `scale` is asked to do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from rampup.tuning.trainable import Trainable

_SEARCH_SEEDS, _CONFIRM_SEEDS = 1000, 2000  # offsets from the run's seed


@dataclass(frozen=True)
class Request:
    trainable: Trainable
    command: str
    devices: int | None = None  # the most to use; by default all GPUs
    nodes: int = 1
    margin: str | float | None = None
    budget_seconds: float = math.inf
    target: float | None = None
    references: Sequence[Path] = ()
    ladder: bool = False

    @property
    def search_seeds(self) -> range:
        return range(self.trainable.seed + _SEARCH_SEEDS, self.trainable.seed + _SEARCH_SEEDS + 4)

    @property
    def first_confirming_seed(self) -> int:
        return self.trainable.seed + _CONFIRM_SEEDS
