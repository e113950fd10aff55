"""Copying parts of columns end to end, into as few bytes as hold them.

A shuffled epoch is bound by fresh memory and by cache misses, so each byte that is not stored saves time.
"""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.loader.columns import Columns, Records
from rampup.loader.ragged import Ragged

_NARROW_TYPES = tuple((np.dtype(kind), np.iinfo(kind).min, np.iinfo(kind).max) for kind in ("i1", "i2", "i4"))
_RECORD_FIELDS = 16  # Of 4 bytes each, they fill a cache line.
_MOVED_PARTS = 16  # Rows that move to new records are widened on the way, so they go a part at a time.


class Collector:
    """Collects `rows` rows of each column. A part may hold only some of the columns."""

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._holders: dict[str, Any] = {}  # by column, in their order

    def add(self, columns: Mapping[str, Any]) -> None:
        self._holders |= {name: None for name in columns if name not in self._holders}
        for group in self._groups(columns):
            self._holder(group).add(group)

    def finish(self) -> Columns:
        finished = {holder: holder.finish() for holder in set(self._holders.values())}
        return Columns({name: finished[holder] for name, holder in self._holders.items()})

    def _groups(self, columns: Mapping[str, Any]) -> Iterable[dict[str, Any]]:
        """Neighbours stay together while they are plain numbers, or lists of them with the same lengths."""
        groups: dict[object, dict[str, Any]] = {}
        for number, (name, column) in enumerate(columns.items()):
            is_list, values = isinstance(column, Ragged), _values(column)
            key = (number // _RECORD_FIELDS, self._holders[name], is_list, len(values))
            first = next(iter(groups[key].values())) if key in groups else column
            fits = first is column or not is_list or np.array_equal(first.offsets, column.offsets)
            groups.setdefault(key if fits and _is_plain(column) and values.ndim == 1 else name, {})[name] = column
        return groups.values()

    def _holder(self, group: Mapping[str, Any]) -> Any:
        """The group's own, or a new one with its rows so far if the group has split or has its first nulls."""
        name, column = next(iter(group.items()))
        old, is_plain = self._holders[name], _is_plain(column)
        if isinstance(old, _Loose) or (old and is_plain and old.types.keys() == group.keys()):
            return old
        new = _Packed(self._rows) if is_plain else _Loose()
        if old:
            records = old.finish()
            for rows in np.array_split(np.arange(old.rows), min(old.rows, _MOVED_PARTS)):
                earlier = records.take(rows)
                new.add({name: earlier[name] for name in group})
        self._holders |= dict.fromkeys(group, new)
        return new


class _Packed:
    """Columns that go into one buffer of records, with whole numbers in the narrowest type that holds them."""

    def __init__(self, all_rows: int) -> None:
        self._all_rows, self.rows, self._count = all_rows, 0, 0
        self.types: dict[str, Any] = {}
        self._buffer: NDArray[Any] = np.empty(0)
        self._fields: list[tuple[str, Any, tuple[int, ...]]] = []
        self._offsets: Any = None  # in bytes, if the columns are lists

    def add(self, group: Mapping[str, Any]) -> None:
        first, arrays = next(iter(group.values())), [_values(column) for column in group.values()]
        self.types = self.types or {name: _values(each).dtype for name, each in group.items()}
        first_row, self.rows = self.rows, self.rows + len(first)
        start, self._count = self._count, self._count + len(arrays[0])
        least = [kind for _, kind, _ in self._fields] or [None] * len(arrays)
        fields = [(str(n), _holding(values, least[n]), values.shape[1:]) for n, values in enumerate(arrays)]
        if fields != self._fields or self._count > len(self._buffer):
            self._grow(fields, first_row, start, isinstance(first, Ragged))
        part = self._buffer[start : self._count]
        for number, values in enumerate(arrays):
            part[str(number)] = values
        if self._offsets is not None:
            ends = self._offsets[first_row + 1 : self.rows + 1]
            np.add(first.offsets[1:], start, out=ends, dtype=ends.dtype)
            ends *= part.itemsize

    def finish(self) -> Records:
        offsets = None if self._offsets is None else self._offsets[: self.rows + 1]
        return Records(self._buffer[: self._count], self.types, offsets)

    def _grow(self, fields: list[Any], rows: int, count: int, holds_lists: bool) -> None:
        """Moves the first `rows` rows, of `count` records, to a buffer with these fields and with room for the rest."""
        old, old_offsets = self._buffer, self._offsets
        spare = 1.25 if holds_lists and self.rows < self._all_rows else 1  # What is never touched costs nothing.
        self._buffer = np.empty(math.ceil(self._count * self._all_rows / self.rows * spare), fields)
        self._fields = fields
        if count:
            self._buffer[:count] = old[:count]
        if holds_lists:
            self._offsets = np.zeros(self._all_rows + 1, np.int32 if self._buffer.nbytes < 2**31 else np.int64)
            if rows:
                self._offsets[: rows + 1] = old_offsets[: rows + 1] // old.itemsize
                self._offsets[: rows + 1] *= self._buffer.itemsize


class _Loose:
    """A column of text or with nulls, which is kept as parts and joined at the end."""

    def __init__(self) -> None:
        self._parts: list[Any] = []
        self._lengths: list[NDArray[Any]] = []

    def add(self, group: Mapping[str, Any]) -> None:
        (column,) = group.values()
        if isinstance(column, Ragged):
            self._lengths.append(column.lengths)
        values = _values(column)  # It is copied, since a slice would keep all that it is a slice of.
        self._parts.append(pa.concat_arrays([values]) if isinstance(values, pa.Array) else values.copy())

    def finish(self) -> Any:
        if isinstance(self._parts[0], pa.Array):
            values = pa.concat_arrays(self._parts)
        else:
            has_nulls = any(map(np.ma.isMaskedArray, self._parts))
            values = np.ma.concatenate(self._parts) if has_nulls else np.concatenate(self._parts)
        return Ragged(values, np.concatenate([[0], *self._lengths]).cumsum()) if self._lengths else values


def _values(column: Any) -> Any:
    return column.values if isinstance(column, Ragged) else column


def _is_plain(column: Any) -> bool:
    values = _values(column)
    return type(values) is np.ndarray and not values.dtype.hasobject


def _holding(values: NDArray[Any], least: Any) -> Any:
    """The narrowest type that holds `values` and all of the type `least`."""
    kind = values.dtype
    if kind.kind == "i" and (least is None or least.itemsize < kind.itemsize):
        low, high = 0, int(values.view(f"u{kind.itemsize}").max(initial=0))  # One pass, unless some are negative.
        if high >> (8 * kind.itemsize - 1):
            low, high = int(values.min()), int(values.max())
        kind = next((each for each, first, last in _NARROW_TYPES if first <= low and high <= last), kind)
    return kind if least is None else np.promote_types(kind, least)
