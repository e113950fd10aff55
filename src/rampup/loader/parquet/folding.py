"""Rows while they wait in a lane, with their numbers folded into one array of bytes.

The wider a table, the fewer of its rows fit a lane. An Arrow array costs about 20 microseconds and a kilobyte on its
way there, so with one for each column the time would grow with the square of the width.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types


class Folded(NamedTuple):
    numbers: NDArray[np.uint8]  # a row of bytes for each row
    others: list[pa.Table]  # of each band that has any

    def between(self, start: int, stop: int, copy: bool) -> "Folded":
        if copy:
            return Folded(self.numbers[start:stop].copy(), [each.take(np.arange(start, stop)) for each in self.others])
        return Folded(self.numbers[start:stop], [each.slice(start, stop - start) for each in self.others])


def one_after_another(parts: Iterable[Folded]) -> Folded:
    numbers, others = zip(*parts, strict=True)
    return Folded(np.concatenate(numbers), [pa.concat_tables(band) for band in zip(*others, strict=True)])


def side_by_side(bands: Iterable[Folded]) -> Folded:
    numbers, others = zip(*bands, strict=True)
    return Folded(np.concatenate(numbers, axis=1), [table for band in others for table in band])


class Folding:
    """How one band is folded: a record holds the bits of each number, and a bit for each that says if it is null."""

    def __init__(self, band: pa.Schema) -> None:
        self._band = band
        self._fields = [field for field in band if _is_number(field.type)]
        self.others = pa.schema(field for field in band if field not in self._fields)
        nulls = [("nulls", np.min_scalar_type(2 ** len(self._fields) - 1))] if self._fields else []
        self.record = np.dtype([(str(n), f"u{field.type.byte_width}") for n, field in enumerate(self._fields)] + nulls)

    def fold(self, table: pa.Table) -> Folded:
        if not self._fields:
            return Folded(np.empty((len(table), 0), np.uint8), [table])
        records: Any = np.zeros(len(table), self.record)
        for number, field in enumerate(self._fields):
            bits = table[field.name].combine_chunks().view(pa.from_numpy_dtype(self.record[number]))
            if bits.null_count:
                is_null = bits.is_null().to_numpy(zero_copy_only=False)
                records["nulls"] |= is_null.astype(self.record["nulls"]) << number
                bits = bits.fill_null(0)
            records[str(number)] = bits.to_numpy()
        others = [table.select(self.others.names)] if self.others else []
        return Folded(records.view(np.uint8).reshape(len(table), -1), others)

    def unfold(self, numbers: NDArray[np.uint8], others: Iterator[pa.Table]) -> pa.Table:
        """It takes the next of `others` if the band has any."""
        if not self._fields:
            return next(others)
        records: Any = np.ascontiguousarray(numbers).view(self.record)[:, 0]
        columns = dict(zip(self.others.names, next(others).columns, strict=True)) if self.others else {}
        nulls = records["nulls"].copy()
        with_nulls = int(np.bitwise_or.reduce(nulls))  # a bit for each field that has any
        for number, field in enumerate(self._fields):
            is_null = nulls & (1 << number) > 0 if with_nulls & (1 << number) else None
            bits = pa.array(records[str(number)].copy(), mask=is_null)
            columns[field.name] = bits.view(field.type)
        return pa.table({name: columns[name] for name in self._band.names})


def unfolded(rows: Folded, foldings: Sequence[Folding]) -> Iterator[pa.Table]:
    """A table for each band."""
    others, stop = iter(rows.others), 0
    for folding in foldings:
        start, stop = stop, stop + folding.record.itemsize
        yield folding.unfold(rows.numbers[:, start:stop], others)


def _is_number(kind: pa.DataType) -> bool:
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_timestamp(kind) or types.is_date(kind))
