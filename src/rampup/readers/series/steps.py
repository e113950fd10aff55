"""The even step between a series' times: so many microseconds, months or whole numbers."""

from collections.abc import Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_SHORTEST_MONTH = np.timedelta64(28, "D")
_DAY = np.timedelta64(1, "D")


class Step(NamedTuple):
    size: int
    unit: str | None  # NumPy's "us" or "M", or None for times that are numbers

    def __str__(self) -> str:
        if self.unit == "us":
            return str(timedelta(microseconds=self.size)).removesuffix(", 0:00:00")
        return f"{self.size} month(s)" if self.unit else str(self.size)

    def counted(self, times: NDArray[Any]) -> NDArray[np.int64]:
        return (times.astype(f"datetime64[{self.unit}]") if self.unit else times).astype(np.int64)

    def after(self, time: Any, count: int) -> NDArray[Any]:
        """The times that follow. Months keep their day, and the last day of one stays the last."""
        steps = np.arange(1, count + 1) * self.size
        if self.unit != "M":
            following: NDArray[Any] = time + steps
            return following
        month = time.astype("datetime64[M]")
        into, last_days = (
            time - month,
            (month + steps + 1).astype(time.dtype) - _DAY + (time - time.astype("datetime64[D]")),
        )
        is_last = (time + _DAY).astype("datetime64[M]") != month
        return np.asarray(last_days if is_last else np.minimum(month + steps + into, last_days))

    def text(self, time: Any) -> str:
        return str(time.item()) if self.unit else f"step {time}"


def usual_step(times_by_series: Sequence[NDArray[Any]]) -> Step:
    """Gives the commonest."""
    differences = np.concatenate([np.diff(times) for times in times_by_series] or [np.zeros(0, np.int64)])
    is_dated = differences.dtype.kind == "m"
    step = Step(1, "us" if is_dated else None)
    positive = differences[differences.astype(np.int64) > 0]
    if is_dated and len(positive) and positive.min() >= _SHORTEST_MONTH and (positive % np.timedelta64(7, "D")).any():
        step = Step(1, "M")
    sizes = np.concatenate([np.diff(step.counted(times)) for times in times_by_series] or [np.zeros(0, np.int64)])
    values, counts = np.unique(sizes[sizes > 0], return_counts=True)
    return step._replace(size=int(values[counts.argmax()])) if len(values) else step
