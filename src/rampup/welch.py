"""Welch's bound on the difference of two means. For a single mean it is Student's."""

import math
import statistics
from collections.abc import Sequence


def half_width(sides: Sequence[Sequence[float]], risk: float) -> float:
    """Gives the distance from a mean, or from the difference of two, to its one-sided bound."""
    return half_width_from([(statistics.variance(side), len(side)) for side in sides], risk)


def half_width_from(sides: Sequence[tuple[float, int]], risk: float) -> float:
    """Gives the same from each side's variance and count."""
    from scipy.special import stdtrit

    squared_error = sum(variance / count for variance, count in sides)
    if squared_error == 0:
        return 0.0
    freedom = 1 / sum((variance / count / squared_error) ** 2 / (count - 1) for variance, count in sides)
    return float(stdtrit(freedom, 1 - risk)) * math.sqrt(squared_error)
