"""Columns in memory, from which any rows can be taken quickly.

A column is an array, a tensor or a `Ragged`. Text stays in Arrow, which is compact, until it is taken.
"""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.loader.ragged import Ragged

_NARROW_TYPES = tuple((np.dtype(kind), np.iinfo(kind).min, np.iinfo(kind).max) for kind in ("i1", "i2", "i4"))


class Columns:
    """Lists that share their `offsets` object have the places of their values worked out once."""

    def __init__(self, columns: Mapping[str, Any], types: Mapping[str, Any] | None = None) -> None:
        """`types` are what columns that are stored in narrower ones become when they are taken."""
        self.stored, self.types = columns, types or {}

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        taken, runs = {}, {}
        for name, column in self.stored.items():
            if not isinstance(column, Ragged):
                taken[name] = _take(column, rows, self.types.get(name))
                continue
            if id(column.offsets) not in runs:
                runs[id(column.offsets)] = _runs(np.asarray(column.offsets), rows)
            places, offsets = runs[id(column.offsets)]
            taken[name] = Ragged(_take(column.values, places, self.types.get(name)), offsets)
        return taken


def _runs(offsets: NDArray[Any], rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    starts, stops = offsets.take(rows, mode="wrap"), offsets[1:].take(rows, mode="wrap")
    lengths, new = np.subtract(stops, starts, dtype=np.int64), np.zeros(len(rows) + 1, dtype=np.int64)
    lengths.cumsum(out=new[1:])
    places = (stops - new[1:]).repeat(lengths)
    places += np.arange(len(places))
    return places, new


def _take(values: Any, rows: NDArray[np.int64], kind: Any) -> Any:
    if isinstance(values, pa.Array):
        return values.take(rows).to_numpy(zero_copy_only=False)
    # `take` is the faster of the two, but would first copy the whole of an array that is not contiguous.
    # No row is out of range, and "wrap" is the mode that checks least.
    quick = type(values) is np.ndarray and values.flags.c_contiguous
    taken = values.take(rows, axis=0, mode="wrap") if quick else values[rows]
    return taken if kind is None else taken.astype(kind, copy=False)


class Collector:
    """Copies parts end to end as they come, with whole numbers in the narrowest type that holds them.

    A shuffled epoch is bound by fresh memory and by cache misses, so each byte that is not stored saves time.
    """

    def __init__(self, rows: int) -> None:
        self._rows = rows
        self._done: Counter[str] = Counter()
        self._values: dict[str, _Growing] = {}
        self._lengths: dict[str, _Growing] = {}
        self._types: dict[str, Any] = {}

    def add(self, columns: Mapping[str, Any], types: Mapping[str, Any] | None = None) -> None:
        for name, column in columns.items():
            self._done[name] += len(column)
            share = self._done[name] / self._rows
            values = self._values.setdefault(name, _Growing())
            if isinstance(column, Ragged):
                self._lengths.setdefault(name, _Growing()).add(column.lengths, share)
                column = column.values
            values.add(column, share)
            if isinstance(column, np.ndarray):
                self._types[name] = (types or {}).get(name, column.dtype)

    def finish(self) -> Columns:
        columns = {name: values.finish() for name, values in self._values.items()}
        known: list[tuple[Any, Any]] = []
        for name, growing in self._lengths.items():
            lengths = growing.finish()
            offsets = next((offsets for each, offsets in known if np.array_equal(each, lengths)), None)
            if offsets is None:
                offsets = np.zeros(len(lengths) + 1, np.int32 if len(columns[name]) < 2**31 else np.int64)
                lengths.cumsum(dtype=offsets.dtype, out=offsets[1:])
                known.append((lengths, offsets))
            columns[name] = Ragged(columns[name], offsets)
        return Columns(columns, self._types)


class _Growing:
    """Plain arrays go into one buffer. Text and arrays with nulls are kept as parts, and joined at the end."""

    def __init__(self) -> None:
        self.count = 0
        self._buffer: Any = None
        self._parts: list[Any] = []

    def add(self, values: Any, share: float) -> None:
        """`share` is how much of the whole has come with these values."""
        start, self.count = self.count, self.count + len(values)
        if self._parts or type(values) is not np.ndarray:
            if not self._parts and self._buffer is not None:
                self._parts.append(self._buffer[:start])
            # A copy, since a slice would keep all that it is a slice of.
            self._parts.append(pa.concat_arrays([values]) if isinstance(values, pa.Array) else values.copy())
            return
        old = self._buffer
        kind = _holding(values, None if old is None else old.dtype)
        if old is None or kind != old.dtype or self.count > len(old):
            room = int(self.count / share * 1.25) if share < 1 else self.count  # What is never touched costs nothing.
            self._buffer = np.empty((room, *values.shape[1:]), kind)
            if old is not None:
                self._buffer[:start] = old[:start]
        self._buffer[start : self.count] = values

    def finish(self) -> Any:
        if not self._parts:
            return self._buffer[: self.count]
        return pa.concat_arrays(self._parts) if isinstance(self._parts[0], pa.Array) else np.ma.concatenate(self._parts)


def _holding(values: NDArray[Any], least: Any) -> Any:
    """The narrowest type that holds `values` and all of the type `least`."""
    kind = values.dtype
    if kind.kind == "i" and (least is None or least.itemsize < kind.itemsize):
        low, high = 0, int(values.view(f"u{kind.itemsize}").max(initial=0))  # One pass, unless some are negative.
        if high > np.iinfo(kind).max:
            low, high = int(values.min()), int(values.max())
        kind = next((each for each, first, last in _NARROW_TYPES if first <= low and high <= last), kind)
    return kind if least is None else np.promote_types(kind, least)
