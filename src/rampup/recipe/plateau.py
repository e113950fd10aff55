"""A rate that falls when validation stalls."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Plateau:
    """A workload's `schedule` that has no shape of its own, and follows the scores.

    Args:
        factor_after: Gives the factor on the rate, from all the scores so far.
        steps: How often it is given a score in a whole run.
        monitor: The metric that it follows. "loss" is the validation loss, and None the quality measure.
    """

    factor_after: Callable[[Sequence[float]], float]
    steps: int
    monitor: str | None

    def __call__(self, progress: float) -> float:
        return 1.0
