"""Finding a straggler: a rank that the others keep waiting for."""

import socket
import statistics
from collections.abc import Callable
from typing import Any

# All are guesses.
_SYNCS_PER_LOOK = 12  # about three seconds
_SLOWER = 1.5  # than the median of the others
_LEAST_SHARE_OF_STEP = 0.2  # that the delay must take to matter


class StragglerWatch:
    """All ranks' steps take equally long, so it compares the parts in which a rank waits for no other."""

    def __init__(self, gather: Callable[[Any], list[Any]]) -> None:
        self._gather = gather
        self._own: list[float] = []
        self._whole: list[float] = []
        self._suspect: int | None = None

    def observe(self, own_seconds: float, step_seconds: float) -> dict[str, str]:
        """Notes a step's times. Returns, by kind, a warning about a rank that is slow in two looks in a row."""
        self._own.append(own_seconds)
        self._whole.append(step_seconds)
        if len(self._own) < _SYNCS_PER_LOOK:
            return {}
        seconds, hosts = zip(*self._gather((statistics.median(self._own), socket.gethostname())), strict=True)
        step_seconds = statistics.median(self._whole)
        self._own, self._whole = [], []

        slowest = max(seconds)
        rank = seconds.index(slowest)
        others = statistics.median(seconds[:rank] + seconds[rank + 1 :])
        is_slow = slowest > _SLOWER * others and slowest - others > _LEAST_SHARE_OF_STEP * step_seconds
        was_slow = self._suspect == rank
        self._suspect = rank if is_slow else None
        if not (is_slow and was_slow):
            return {}
        slow = f"Rank {rank} on {hosts[rank]} is slow"
        return {
            slow: f"{slow}: its data and forward pass take {slowest * 1e3:.1f} ms a step, and "
            f"the others' {others * 1e3:.1f} ms. All ranks wait for it. Check that node's load, disk and device."
        }
