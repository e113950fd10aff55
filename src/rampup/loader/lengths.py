"""Batches of rows that are about equally long, so that little of a step is spent on padding."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.order import Order, Span, rows_at
from rampup.loader.ragged import Ragged
from rampup.loader.randomness import hashes, key, lent_generators
from rampup.loader.sources import Arrays, Items, Source

WINDOW_BATCHES = 16  # With so many, about a sixteenth of the range of lengths is left in a batch.
_SAMPLED_ROWS = 64
_UNEVEN = 0.8  # A guess: rows that fill more of the longest on average have too little padding to matter.
_UNKNOWN = -1


class LengthGroups:
    """An epoch's shuffled order, with each window of it sorted by length, cut into batches, and those shuffled.

    It is still a permutation that depends on neither the rank nor what was read before.
    """

    def __init__(self, source: Source, batch_size: int, order: Order = rows_at) -> None:
        if not isinstance(source, Arrays | Items):
            raise InputError("group_by_length needs rows in memory or a Dataset. Leave it out.")
        self._source, self._batch_size, self._order = source, batch_size, order
        self._lengths = np.full(len(source), _UNKNOWN, np.int32)  # Each is found when its window is first read.
        self._latest: dict[tuple[int, int, int | None], NDArray[np.int64]] = {}

    def rows_at(self, span: Span, count: int, seed: int | None) -> NDArray[np.int64]:
        size = WINDOW_BATCHES * self._batch_size
        parts = [np.empty(0, np.int64)]
        for start in range(span.start // size * size, span.stop, size):
            window = span.epoch, start, seed
            if window not in self._latest:
                self._latest = {window: self._grouped(Span(span.epoch, start, min(count, start + size)), count, seed)}
            parts.append(self._latest[window][max(0, span.start - start) : span.stop - start])
        return np.concatenate(parts)

    def _grouped(self, window: Span, count: int, seed: int | None) -> NDArray[np.int64]:
        """The rows of an epoch's short last batch stay as they are."""
        draws = self._order(window, count, seed)
        rows = draws % len(self._source)  # A sampler may draw a row again.
        whole = len(rows) - len(rows) % self._batch_size
        if len(unknown := rows[self._lengths[rows] == _UNKNOWN]):
            self._lengths[unknown] = lengths_of(self._source, unknown)
            if not _come_again(self._source, unknown, self._lengths[unknown]):
                raise InputError(
                    "group_by_length needs a row to be equally long each time that it is read, and this Dataset's are "
                    "not. Draw from the global generator of Python, NumPy or torch, or leave group_by_length out."
                )
        batches = draws[np.argsort(self._lengths[rows[:whole]], kind="stable")].reshape(-1, self._batch_size)
        shuffled = np.argsort(hashes(np.arange(len(batches)), key(seed or 0, window.epoch, window.start, "groups")))
        return np.concatenate([batches[shuffled].ravel(), draws[whole:]])


def has_uneven_rows(source: Source) -> bool:
    if not isinstance(source, Arrays | Items):
        return False
    rows = np.linspace(0, len(source) - 1, _SAMPLED_ROWS).astype(np.int64)
    lengths = lengths_of(source, rows)
    return bool(lengths.mean() < _UNEVEN * lengths.max()) and _come_again(source, rows, lengths)


def _come_again(source: Arrays | Items, rows: NDArray[np.int64], lengths: NDArray[Any]) -> bool:
    """With a generator of its own, a `Dataset` would have each rank and each resume sort otherwise, and lose rows."""
    return isinstance(source, Arrays) or np.array_equal(lengths_of(source, rows), lengths)


def lengths_of(source: Arrays | Items, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Counts each row's values but for its padding."""
    lengths = np.zeros(len(rows), np.int64)
    if isinstance(source, Items):
        with lent_generators() as seed:
            for place, row in enumerate(rows.tolist()):
                seed(key("length", row))
                lengths[place] = _length(source.dataset[row])
        return lengths
    for column in source.take(rows).values():
        if isinstance(column, Ragged):
            lengths += np.diff(column.offsets)
        elif holds_ids(column, axes=2):
            lengths += _unpadded(np.asarray(column))
    return lengths


def holds_ids(value: Any, axes: int) -> bool:
    """Whether it is an array of whole numbers or booleans, as token ids and their masks are."""
    kind = str(getattr(value, "dtype", ""))
    return getattr(value, "ndim", 0) == axes and value.shape[-1] > 1 and ("int" in kind or "bool" in kind)


def _length(row: Any) -> int:
    if holds_ids(row, axes=1):
        return int(_unpadded(np.asarray(row)[None])[0])
    if hasattr(row, "shape"):
        return int(np.prod(row.shape))
    if isinstance(row, Mapping | tuple | list):
        return sum(map(_length, row.values() if isinstance(row, Mapping) else row))
    return len(row) if isinstance(row, str | bytes) else 1


def _unpadded(ids: NDArray[Any]) -> NDArray[np.int64]:
    """Takes the run of equal values at a row's end for its padding, which is near enough to sort by."""
    lengths: NDArray[np.int64] = ((ids != ids[:, -1:]) * np.arange(1, ids.shape[1] + 1)).max(axis=1)
    return lengths
