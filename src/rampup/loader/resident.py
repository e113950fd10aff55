"""Rows of a `Dataset` that are decoded once and then kept in memory."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rampup.loader.randomness import generator_positions, lent_generators
from rampup.loader.sources import Items, Source

_CHECKED_ROWS = 64  # Read twice, they miss an augmentation of one row in twenty once in 700 times.
_BYTES_AROUND_A_VALUE = 300  # about what Python and torch add to a small tensor
_PLAIN = (bool, int, float, complex, str, bytes, np.generic, type(None))


class ResidentRows:
    """Hands out copies, since a collate function may change the rows that it gets."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self._rows: dict[int, Any] = {}
        self._batches = 0
        self._are_constant = True

    def take(self, numbers: list[int]) -> list[Any] | None:
        """Gives None from the moment that any row turns out to be random, as when only a rare class is augmented.

        A draw from a global generator shows at once. For other sources of change, one kept row of each batch is read
        again.
        """
        if not self._are_constant:
            return None
        before, self._batches = generator_positions(), self._batches + 1
        kept = [number for number in numbers if number in self._rows]
        sampled = [kept[self._batches % len(kept)]] if kept else []
        unchanged = all(_is_same_row(self._dataset[number], self._rows[number]) for number in sampled)
        for number in numbers:
            if number not in self._rows:
                self._rows[number] = _copied(self._dataset[number])  # A dataset may fill one buffer for every row.
        if unchanged and generator_positions() == before:
            return [_copied(self._rows[number]) for number in numbers]
        self._rows, self._are_constant = {}, False
        return None


def resident_rows(source: Source, budget_bytes: int) -> ResidentRows | None:
    """Gives None unless a sample shows that the rows fit the budget, and come out the same each time."""
    if not isinstance(source, Items):
        return None
    numbers = np.linspace(0, len(source) - 1, min(len(source), _CHECKED_ROWS)).astype(int).tolist()
    sampled_bytes = 0
    with lent_generators():
        before = generator_positions()
        for number in numbers:
            row = _copied(source.dataset[number])
            if not _is_same_row(row, source.dataset[number]):
                return None
            sampled_bytes += sum(_BYTES_AROUND_A_VALUE + _size(each) for each in _values(row))
            if sampled_bytes * len(source) / len(numbers) > budget_bytes:
                return None
        return ResidentRows(source.dataset) if generator_positions() == before else None


def _copied(row: Any) -> Any:
    if isinstance(row, _PLAIN):
        return row
    if type(row) in (tuple, list):
        return type(row)(map(_copied, row))
    if type(row) is dict:
        return {name: _copied(value) for name, value in row.items()}
    return row.clone() if hasattr(row, "clone") else copy.deepcopy(row)


def _values(row: Any) -> Iterator[Any]:
    if isinstance(row, Mapping | tuple | list):
        for part in row.values() if isinstance(row, Mapping) else row:
            yield from _values(part)
    else:
        yield row


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | bytes) else getattr(value, "nbytes", 0)


def _is_same_row(first: Any, second: Any) -> bool:
    ours, theirs = list(_values(first)), list(_values(second))
    return len(ours) == len(theirs) and all(map(_is_same, ours, theirs))


def _is_same(first: Any, second: Any) -> bool:
    """Of an object that is no array and no plain value, nothing is known."""
    is_plain = isinstance(first, _PLAIN)
    if not is_plain and not (hasattr(first, "nbytes") and first.shape == second.shape):
        return False
    both_missing = (first != first) & (second != second)  # NaN is not equal to itself.
    is_equal = (first == second) | both_missing
    return bool(is_equal if is_plain else is_equal.all())
