"""A table that fits in memory, through the one reader."""

import tempfile
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from rampup.readers.entries import Entry
from rampup.readers.options import TableOptions
from rampup.readers.tables.raw import Choose, File, dropped_text
from rampup.readers.tables.sql import database
from rampup.readers.tables.table import read_table


class Loaded(NamedTuple):
    rows: pa.Table  # with each role, and the `file` as a place in `files`
    files: list[File]
    remarks: list[str]  # on the rows that were dropped


def load_table(entries: Sequence[Entry], options: TableOptions, names: Collection[str], choose: Choose) -> Loaded:
    """`names` are those, in lower case, by which a line is known to be the header."""

    def known(fields: Sequence[str]) -> int:
        return sum(field.strip().casefold() in names for field in fields)

    for entry in entries:
        entry.require_fits_in_memory()
    with tempfile.TemporaryDirectory(prefix="rampup-") as work, database(Path(work)) as db:
        raw = read_table(db, entries, options, known, choose, Path(work))
        rows = pa.table(db.sql("SELECT * EXCLUDE (number, fault) FROM clean WHERE fault ISNULL ORDER BY number"))
    return Loaded(rows, raw.files, dropped_text(+raw.dropped))


def place_of(header: Sequence[str], names: Sequence[str]) -> int | None:
    """Finds the first of the names that the header has, in any case."""
    folded = [name.casefold() for name in header]
    return next((folded.index(name.casefold()) for name in names if name.casefold() in folded), None)
