"""The devices that runs take turns on. No two runs ever hold the same one."""

import threading
from collections.abc import Sequence
from typing import NamedTuple


class Need(NamedTuple):
    """So many devices of one kind, from among some."""

    kind: str  # GPUs, cores, or the places for jobs at a site
    among: Sequence[int]
    size: int


WHOLE_MACHINE = Need("machine", (0,), 1)  # for a run that is timed, or that spreads over whatever it finds


class DevicePool:
    def __init__(self) -> None:
        self._held: set[tuple[str, int]] = set()
        self._changed = threading.Condition()

    def has_free(self, need: Need) -> bool:
        with self._changed:
            return len(self._free(need)) >= need.size

    def take(self, need: Need) -> list[int]:
        """Waits until enough devices are free, and returns the first of them."""
        with self._changed:
            self._changed.wait_for(lambda: self.has_free(need))
            ids = self._free(need)[: need.size]
            self._held |= {(need.kind, each) for each in ids}
            return ids

    def give_back(self, need: Need, ids: Sequence[int]) -> None:
        with self._changed:
            self._held -= {(need.kind, each) for each in ids}
            self._changed.notify_all()

    def _free(self, need: Need) -> list[int]:
        if self._held and WHOLE_MACHINE.kind in {need.kind, *(kind for kind, _ in self._held)}:
            return []
        return [each for each in need.among if (need.kind, each) not in self._held]
