"""Parquet as a source of rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pyarrow import types

from rampup.loader.arrow import check_schema, from_arrow
from rampup.loader.batch import nulls_error
from rampup.loader.columns import Collector, Columns
from rampup.loader.lanes import Layout, Piece, plan_layout
from rampup.loader.parquet.files import Group, ParquetFiles
from rampup.loader.parquet.scratch import Scratch
from rampup.loader.paths import PathLike


class Parquet:
    """Rows are taken at random if all of them fit the memory budget. Otherwise they are read piece by piece."""

    def __init__(
        self, places: Sequence[PathLike], columns: Sequence[str] | None, fill_nulls: Mapping[str, Any], budget: int
    ) -> None:
        self.files = ParquetFiles(places, columns, optional=list(fill_nulls))
        check_schema(self.files.schema, fill_nulls)
        self.group_rows = np.array([group.rows for group in self.files.groups])
        self.row_bytes = self.files.bytes / self.files.rows
        self.budget = budget
        self.fill_nulls = fill_nulls
        self._scratch = Scratch(self.files)

    def __len__(self) -> int:
        return self.files.rows

    def layout(self, shuffle: bool) -> Layout | None:
        return plan_layout(self.files.groups, self.budget, shuffle)

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return self._everything.take(rows)

    def decode(self, piece: Piece) -> Columns:
        group = self.files.groups[piece.group]
        if not piece.rows:
            return self._decoded([group])
        bands = (from_arrow(table, self.fill_nulls) for table in self._scratch.read(group, piece.part, piece.rows))
        return Columns({name: column for band in bands for name, column in band.items()})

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
        return self._decoded(self.files.groups)

    def _decoded(self, groups: Sequence[Group]) -> Columns:
        collector = Collector(sum(group.rows for group in groups))
        for group in groups:
            for table in chain.from_iterable(self.files.by_band(group)):
                collector.add(from_arrow(table, self.fill_nulls))
        return collector.finish()
