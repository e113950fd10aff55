"""Parquet as a source of rows."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import types

from rampup.loader.arrow import check_schema, from_arrow
from rampup.loader.batch import nulls_error
from rampup.loader.collecting import Collector
from rampup.loader.columns import Columns
from rampup.loader.lanes import Layout, Piece, plan_layout
from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.parquet.folding import Folded, Folding, one_after_another, side_by_side, unfolded
from rampup.loader.parquet.scratch import Scratch
from rampup.loader.paths import PathLike

_UNFOLDED_TABLES = 16  # for each window. Each costs time for every column.
_AHEAD_SHARE = 8  # One part in so many of the budget may be fetched ahead.


class Parquet:
    """Rows are taken at random if all of them fit the memory budget. Otherwise they are read piece by piece."""

    def __init__(
        self, places: Sequence[PathLike], columns: Sequence[str] | None, fill_nulls: Mapping[str, Any], budget: int
    ) -> None:
        self.files = ParquetFiles(places, columns, optional=list(fill_nulls), ahead_bytes=budget // _AHEAD_SHARE)
        check_schema(self.files.schema, fill_nulls)
        self.group_rows = np.array([group.rows for group in self.files.groups])
        self.row_bytes = self.files.bytes / self.files.rows
        self.budget = budget
        self.fill_nulls = fill_nulls
        self._foldings = [Folding(band) for band in self.files.bands]
        self._scratch = Scratch(self.files, self._foldings)

    def __len__(self) -> int:
        return self.files.rows

    def layout(self, shuffle: bool) -> Layout | None:
        return plan_layout(self.files.groups, self.budget, shuffle)

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return self._everything.take(rows)

    def decode(self, piece: Piece) -> Folded:
        group = self.files.groups[piece.group]
        if piece.rows:
            return self._scratch.read(group, piece.part, piece.rows)
        bands = zip(self._foldings, self.files.by_band(group), strict=True)
        # Joining the parts leaves the decoder's spare room behind.
        return side_by_side(folding.fold(pa.concat_tables(parts).combine_chunks()) for folding, parts in bands)

    def joined(self, stretches: Iterator[Folded], count: int, rows: int) -> Columns:
        """Unfolding copies the rows twice, so it takes a part at a time, unless the table is too wide for many."""
        at_once = math.ceil(count * len(self._foldings) / _UNFOLDED_TABLES)
        parts = (one_after_another(islice(stretches, at_once)) for _ in range(0, count, at_once))
        return self._collected(rows, (table for part in parts for table in unfolded(part, self._foldings)))

    def fingerprint(self) -> str:
        return self.files.fingerprint

    def require_tensors(self) -> None:
        """Raises now what converting a batch would raise later, as far as the footers tell."""
        whole = (types.is_integer, types.is_boolean)
        names = {field.name for field in self.files.schema if any(test(field.type) for test in whole)}
        names -= set(self.fill_nulls)
        if not names:
            return
        for group in self.files.groups:
            for name, statistics in self.files.statistics(group, names).items():
                if statistics.null_count:
                    raise nulls_error(f"Column {name!r} of {group.file.path}")

    @cached_property
    def _everything(self) -> Columns:
        return self._collected(len(self), self.files.band_tables())

    def _collected(self, rows: int, tables: Iterable[pa.Table]) -> Columns:
        collector = Collector(rows)
        for table in tables:
            collector.add(from_arrow(table, self.fill_nulls))
        return collector.finish()
