"""Columns in memory, from which any rows can be taken quickly.

A column is an array, a tensor, a `Ragged` or a field of `Records`. Text stays in Arrow, which is compact, until it is
taken.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rampup.loader.ragged import Ragged


class Records:
    """Columns that are stored row by row, so that taking a row misses the cache once and not for each column.

    With `byte_offsets` they are lists that are equally long in each row, and a record holds one value of each.

    Args:
        records: A structured array.
        types: For each field in turn, its column's name and type. The field's own type may be narrower.
        byte_offsets: Where each row's records start, and the last row's end.
    """

    def __init__(self, records: NDArray[Any], types: Mapping[str, Any], byte_offsets: Any) -> None:
        self._records, self._types, self._byte_offsets = records, types, byte_offsets
        if byte_offsets is not None:  # As a binary value, a row is one copy, where NumPy would index each value.
            kind = pa.binary() if byte_offsets.dtype == np.int32 else pa.large_binary()
            buffers = [None, pa.py_buffer(byte_offsets), pa.py_buffer(records.view(np.uint8))]
            self._rows = pa.Array.from_buffers(kind, len(byte_offsets) - 1, buffers)

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        if self._byte_offsets is None:
            return self._columns(self._records.take(rows, mode="wrap"), None)
        self._byte_offsets.take(rows, mode="wrap")  # Fills the cache with many misses at once. Arrow waits for each.
        _, offsets, values = pc.take(self._rows, rows, boundscheck=False).buffers()
        offsets = np.frombuffer(offsets, self._byte_offsets.dtype, len(rows) + 1) // self._records.itemsize
        records = np.frombuffer(values, self._records.dtype, offsets[-1])
        return self._columns(records, offsets.astype(np.int64))

    def _columns(self, records: NDArray[Any], offsets: NDArray[np.int64] | None) -> dict[str, Any]:
        columns = {}
        for field, (name, kind) in zip(records.dtype.names or (), self._types.items(), strict=True):
            values = np.ascontiguousarray(records[field], kind)
            columns[name] = values if offsets is None else Ragged(values, offsets)
        return columns


class Columns:
    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._names = list(columns)
        self._records = list(dict.fromkeys(each for each in columns.values() if isinstance(each, Records)))
        self._others = {name: each for name, each in columns.items() if not isinstance(each, Records)}

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        taken = {name: _take(column, rows) for name, column in self._others.items()}
        for records in self._records:
            taken |= records.take(rows)
        return {name: taken[name] for name in self._names}


def _take(column: Any, rows: NDArray[np.int64]) -> Any:
    if isinstance(column, Ragged):
        places, offsets = _runs(np.asarray(column.offsets), rows)
        return Ragged(_take(column.values, places), offsets)
    if isinstance(column, pa.Array):
        return column.take(rows).to_numpy(zero_copy_only=False)
    # `take` is the faster of the two, but would first copy the whole of an array that is not contiguous.
    # No row is out of range, and "wrap" is the mode that checks least.
    quick = type(column) is np.ndarray and column.flags.c_contiguous
    return column.take(rows, axis=0, mode="wrap") if quick else column[rows]


def _runs(offsets: NDArray[Any], rows: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    starts, stops = offsets.take(rows, mode="wrap"), offsets[1:].take(rows, mode="wrap")
    lengths, new = np.subtract(stops, starts, dtype=np.int64), np.zeros(len(rows) + 1, dtype=np.int64)
    lengths.cumsum(out=new[1:])
    places = (stops - new[1:]).repeat(lengths)
    places += np.arange(len(places))
    return places, new
