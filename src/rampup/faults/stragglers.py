"""Finding a rank that the others keep waiting for."""

import socket
import statistics

from rampup.engine.backend import Backend

_MEETINGS_PER_LOOK = 12
_SLOWER = 1.5
_LEAST_SHARE_OF_STEP = 0.2


class Pace:
    """All ranks' steps take equally long, so it compares the parts in which a rank waits for no other."""

    def __init__(self, backend: Backend, size: int) -> None:
        self._backend, self._size = backend, size
        self._own: list[float] = []
        self._whole: list[float] = []
        self._suspect: int | None = None

    def after_meeting(self, step_seconds: float) -> dict[str, str]:
        """By kind, a warning about a rank that is slow in two looks in a row."""
        if self._size == 1:
            return {}
        self._own.append(self._backend.own_seconds())
        self._whole.append(step_seconds)
        if len(self._own) < _MEETINGS_PER_LOOK:
            return {}
        seconds, hosts = zip(*self._backend.gather((statistics.median(self._own), socket.gethostname())), strict=True)
        step_seconds, self._own, self._whole = statistics.median(self._whole), [], []
        rank = seconds.index(slowest := max(seconds))
        others = statistics.median(seconds[:rank] + seconds[rank + 1 :])
        is_slow = slowest > _SLOWER * others and slowest - others > _LEAST_SHARE_OF_STEP * step_seconds
        before, self._suspect = self._suspect, rank if is_slow else None
        if not is_slow or before != rank:
            return {}
        slow = f"Rank {rank} on {hosts[rank]} is slow"
        return {
            slow: f"{slow}: its data and forward pass take {slowest * 1e3:.1f} ms a step, and "
            f"the others' {others * 1e3:.1f} ms. All ranks wait for it. Check that node's load, disk and device."
        }
