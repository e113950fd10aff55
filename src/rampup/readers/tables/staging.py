"""One file of a table on its way into the rows of `raw`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rampup.loader.parquet.schemas import NO_PARTITION, partition_texts
from rampup.readers.entries import Entry
from rampup.readers.limits import COLUMNS
from rampup.readers.tables.dialect import KnownNames, too_wide
from rampup.readers.tables.raw import Choose, Column, File, Head, Locate, Raw
from rampup.readers.tables.sql import literal, make_room

_WHOLE_TIME = r"'^(\d{9}|\d+[-/]\d+[-/]\d|\d+\.\d+\.\d{4})'"
_SPACES = " \t\xa0\ufeff"  # Joining files leaves their byte-order marks in the middle.
# `trim` costs more than all the rest of reading, so it is kept for the few values that need it.
_PADDED = " OR ".join(f"{end}(x, '{space}')" for end in ("prefix", "suffix") for space in _SPACES)
TRIMMED = f"CREATE MACRO trimmed(x) AS CASE WHEN x = '' OR {_PADDED} THEN nullif(trim(x, '{_SPACES}'), '') ELSE x END"


@dataclass
class Staging:
    """A format's reader first has the columns chosen by `open`, and then calls `insert`."""

    raw: Raw
    entry: Entry
    known: KnownNames
    choose: Choose
    work: Path

    def open(self, head: Head, locate: Locate, separator: str = "") -> dict[int, Column]:
        """Returns the chosen columns that are stored in the file, by place."""
        if len(head.names) > COLUMNS:
            raise too_wide(self.entry)
        keys = [name for name in partition_texts(self.entry.found) if name not in head.names]
        whole = head._replace(names=[*head.names, *keys], keys=keys)
        columns, files = self.choose(whole), self.raw.files
        if not columns:
            return {}
        if not files:
            roles = ", ".join(f'"{role}" VARCHAR{"[]" if each.is_list else ""}' for role, each in columns.items())
            self.raw.db.execute(f"CREATE TABLE raw (file INTEGER, is_header BOOLEAN, {roles})")
            make_room(self.raw.db, len(head.names))
        files.append(File(whole, columns, locate, separator))
        return {place: each for each in columns.values() for place in each.places if place < len(head.names)}

    def insert(self, stored: Mapping[int, str], source: str) -> None:
        """`stored` has the SQL for each cell that is in the file. The others are its partition's."""
        file, partition = self.raw.files[-1], partition_texts(self.entry.found)
        names = file.head.names

        def cell(place: int) -> str:
            return stored.get(place) or f"nullif({literal(partition[names[place]])}, '{NO_PARTITION}')"

        chosen = ", ".join(f'{_text_of(column, cell)} AS "{role}"' for role, column in file.columns.items())
        is_header = "false"
        if file.separator and file.head.has_header:
            same = (f"lower(trimmed({stored[place]})) = lower({literal(names[place])})" for place in stored)
            is_header = f"coalesce({' AND '.join(islice(same, 2))}, false)"
        ours = f"{len(self.raw.files) - 1} AS file, {is_header} AS is_header"
        self.raw.db.execute(f"INSERT INTO raw BY NAME SELECT {ours}, {chosen} FROM {source}")


def _text_of(column: Column, cell: Callable[[int], str]) -> str:
    if column.is_list:
        return f"list_transform([{', '.join(map(cell, column.places))}]::VARCHAR[], lambda x: trimmed(x))"
    parts = [f"trimmed({cell(place)})" for place in column.places]
    if len(parts) == 2:  # A "time" beside a date may be the time of day, or the whole time.
        is_whole = f"regexp_matches({parts[1]}, {_WHOLE_TIME})"
        return f"CASE WHEN {is_whole} THEN {parts[1]} ELSE {parts[0]} || coalesce(' ' || {parts[1]}, '') END"
    return " || '-' || ".join(parts)
