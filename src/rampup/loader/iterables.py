"""An `IterableDataset` as a source. Each rank goes through all of it, and keeps the rows of its own share."""

import time
from collections.abc import Iterator
from itertools import count, islice
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.digests import short_digest
from rampup.errors import InputError
from rampup.loader.batch import as_numpy, map_leaves
from rampup.loader.randomness import key, lent_generators

_LOOKED_AT = 8  # rows
_MOST_COUNTING_SECONDS = 60
_END = object()


class Stream:
    """A row's number is its place in a pass. The global generators are seeded anew before each row.

    Args:
        rows_of_a_run: For a dataset without a length. Its passes then follow each other, and so many rows are an epoch.
    """

    def __init__(self, dataset: Any, rows_of_a_run: int | None = None) -> None:
        self.dataset, self._name = dataset, type(dataset).__name__
        self._is_endless = rows_of_a_run is not None and not hasattr(dataset, "__len__")
        first, second = self._look(), self._look()
        self._first_rows, self.is_repeatable = first, first == second
        if hasattr(dataset, "__len__"):
            self._length = len(dataset)
        else:
            self._length = rows_of_a_run or self._counted()
        self._reading: tuple[int, int] | None = None  # the seed, and the epoch at which the pass began
        self._rows: Iterator[Any] = iter(())
        self._position = 0

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        return short_digest((self._name, self._first_rows if self.is_repeatable else None), 8)

    def take(self, rows: NDArray[np.int64], seed: int = 0, epoch: int = 0) -> Iterator[Any]:
        """Reads on from the last call. For an earlier row, as after a resume, it starts anew and skips."""
        reading, offset = ((seed, 0), epoch * self._length) if self._is_endless else ((seed, epoch), 0)
        wanted = [offset + row for row in rows.tolist()]
        if reading != self._reading or min(wanted) < self._position:
            self._reading, self._position = reading, 0
            self._rows = self._passes() if self._is_endless else self._pass(epoch)
        found = dict.fromkeys(wanted)
        with lent_generators() as set_seed:
            for position in range(self._position, max(wanted) + 1):
                set_seed(key(*reading, position))
                if (row := next(self._rows, _END)) is _END:
                    self._refuse_length(f"ended after {position:,}")
                if position in found:
                    found[position] = row
            self._position = max(wanted) + 1
            if self._position == self._length and not self._is_endless and next(self._rows, _END) is not _END:
                self._refuse_length("went on")
        return (found[position] for position in wanted)

    def _pass(self, epoch: int) -> Iterator[Any]:
        if hasattr(self.dataset, "set_epoch"):
            self.dataset.set_epoch(epoch)
        yield from self.dataset

    def _passes(self) -> Iterator[Any]:
        for epoch in count():
            is_empty = True
            for row in self._pass(epoch):
                is_empty = False
                yield row
            if is_empty:
                return

    def _look(self) -> str:
        with lent_generators() as set_seed:
            set_seed(0)
            return short_digest(map_leaves(_plain, list(islice(self._pass(0), _LOOKED_AT))), 8)

    def _counted(self) -> int:
        deadline, rows = time.monotonic() + _MOST_COUNTING_SECONDS, 0
        with lent_generators() as set_seed:
            set_seed(0)
            for _ in self._pass(0):
                rows += 1
                if time.monotonic() > deadline:
                    raise InputError(
                        f"{self._name} has no __len__, and had not ended after {_MOST_COUNTING_SECONDS} s of counting. "
                        "Give it __len__, or for training rows give the recipe's length in steps."
                    )
        return rows

    def _refuse_length(self, what: str) -> None:
        raise InputError(
            f"{self._name} should have {self._length:,} rows, and a pass over it {what}. Each pass must start anew and "
            "give as many rows, with no sharding of its own."
        )


def _plain(leaf: Any) -> Any:
    """An object's text may hold its address, so it goes by its type."""
    leaf = as_numpy(leaf.float() if "bfloat16" in str(getattr(leaf, "dtype", "")) else leaf)
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.tolist()
    return leaf if isinstance(leaf, str | bytes | int | float) else type(leaf).__name__
