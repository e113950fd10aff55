"""A table's cells as they were written, and where each came from."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import pyarrow as pa

from rampup.errors import InputError
from rampup.readers.entries import Entry
from rampup.readers.options import TableOptions
from rampup.readers.tables.sql import Database
from rampup.text import UNDECODED

Kind = Literal["id", "category", "text", "number", "number or word", "time", "label"]

SKIP_THEM = "Fix the row, or leave such rows out with --set skip_bad_rows=true."


class Column(NamedTuple):
    """What to read for one role. A row without its id, time or label is dropped."""

    kind: Kind
    places: tuple[int, ...]  # The parts of a time are joined.
    is_list: bool = False  # of all the places' values. A role for each of a thousand columns would be slow.


class Head(NamedTuple):
    """What there is to choose a file's columns by."""

    entry: Entry
    names: list[str]
    rows: Sequence[Sequence[str]]  # the first ones
    has_header: bool = True
    types: Sequence[pa.DataType] = ()  # if the file has any. Of its rows, only whole numbers and text are then given.
    keys: Sequence[str] = ()  # of its partition. They are the last of the names, and in none of the rows.


Choose = Callable[[Head], Mapping[str, Column]]  # by role. A file for which it gives none is passed over.
Locate = Callable[[int, Sequence[int], str], str]  # from a row's number in its file, places and their text to "line 7"


class File(NamedTuple):
    head: Head
    columns: Mapping[str, Column]
    locate: Locate
    separator: str = ""

    def name_of(self, role: str) -> str:
        return ", ".join(self.head.names[place] for place in self.columns[role].places)


@dataclass
class Raw:
    """The database's table `raw` has a `file`'s number, the text of each role, and whether it is a repeated header."""

    db: Database
    options: TableOptions
    files: list[File] = field(default_factory=list)
    dropped: Counter[str] = field(default_factory=Counter)  # rows, by reason
    has_undecoded: bool = False

    def cells(self, role: str) -> str:
        """A query of the role's `cell`s, each with its row's `number` and its `part` of a list, from 1."""
        chosen = f'"{role}" AS cell, 1 AS part'
        if self.files[0].columns[role].is_list:
            chosen = f'unnest("{role}") AS cell, generate_subscripts("{role}", 1) AS part'
        return f"(SELECT rowid AS number, file, {chosen} FROM raw WHERE NOT is_header)"

    def refuse_first(self, role: str, condition: str, problem: str) -> None:
        """Raises for the first cell that meets the condition, if any does, with its file and line."""
        query = f"SELECT number, file, cell, part FROM {self.cells(role)} WHERE {condition} ORDER BY 1, 4 LIMIT 1"
        for number, which, cell, part in self.db.sql(query).fetchall():
            file = self.files[which]
            ((first,),) = self.db.sql(f"SELECT min(rowid) FROM raw WHERE file = {which}").fetchall()
            column = file.columns[role]
            places = column.places[part - 1 : part] if column.is_list else column.places
            where, name = file.locate(number - first, places, cell), file.head.names[places[-1]]
            raise InputError(f"{file.head.entry}, {where}: {cell[:80].replace(UNDECODED, '?')!r} in {name} {problem}")


def dropped_text(counts: Mapping[str, int], what: str = "row") -> list[str]:
    """A remark for a data label, or none."""
    reasons = ", ".join(f"{count:,} {reason}" for reason, count in counts.items())
    return [f"{sum(counts.values()):,} {what}(s) dropped: {reasons}"] if counts else []
