"""Reading CSV and its kin, with each line that is no row counted or refused."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import duckdb

from rampup.errors import InputError
from rampup.readers.limits import LINE_BYTES
from rampup.readers.tables.dialect import Dialect, records
from rampup.readers.tables.raw import SKIP_THEM, Head
from rampup.readers.tables.sql import from_file, literal
from rampup.readers.tables.staging import Staging
from rampup.text import UNDECODED, encoding_problem

_QUOTING = {"double": ('"', '"'), "backslash": ('"', "\\"), "none": ("", "")}


def add_delimited(staging: Staging, copy: Path, dialect: Dialect, has_quotes: bool) -> None:
    options, width = staging.raw.options, len(dialect.names)
    stored = {place: f"c{place}" for place in _open(staging, dialect)}
    if not stored:
        return
    staging.raw.dropped["above the first row"] += dialect.passed_over
    how = _how(width, dialect.separator, options.quote or "double", dialect.skip)
    try:
        staging.insert(stored, from_file("read_csv", copy, how))
    except duckdb.InvalidInputException:  # It can list the bad lines itself, but at a great cost in memory.
        with (sound := copy.with_name("sound")).open("w", encoding="utf-8", newline="") as target:
            csv.writer(target, lineterminator="\n").writerows(_sound_rows(staging, copy, dialect))
        staging.insert(stored, from_file("read_csv", sound, _how(width, ",", "double", skip=0)))
        sound.unlink()
    if has_quotes and not options.quote and width > 1:
        _refuse_swallowed_rows(staging, from_file("read_csv", copy, f"{how}, ignore_errors = true"), dialect)


def _open(staging: Staging, dialect: Dialect) -> list[int]:
    entry, options, names = staging.entry, staging.raw.options, dialect.names

    def locate(row: int, places: Sequence[int], text: str) -> str:
        with entry.text(options.encoding) as source, suppress(csv.Error):
            for line, fields in records(source, dialect.separator, options.quote):
                parts = [fields[place].strip() for place in places if place < len(fields)]
                if line > dialect.skip and text in (" ".join(parts), "-".join(parts), *parts[-1:]):
                    return f"line {line}"
        return f"row {row + 1:,}"

    try:
        used = staging.open(Head(entry, names, dialect.rows, bool(dialect.header)), locate, dialect.separator)
    except InputError:
        if UNDECODED in "".join(names):
            raise InputError(f"{entry}: the header {encoding_problem(options.encoding)}") from None
        raise
    if dialect.is_unclear:
        start = dialect.separator.join(names)[:60]
        raise InputError(f"{entry}: is {start!r} a header or a row? Say --set header=true or header=false.")
    return list(used)


def _how(width: int, separator: str, quoting: str, skip: int) -> str:
    columns = {f"c{place}": "VARCHAR" for place in range(width)}
    quote, escape = _QUOTING[quoting]
    return (
        f"columns = {columns}, delim = {literal(separator)}, skip = {skip}, header = false, auto_detect = false, "
        f"quote = '{quote}', escape = '{escape}', compression = 'none', max_line_size = {LINE_BYTES + 1}, "
        f"buffer_size = {2 * LINE_BYTES}"
    )


def _sound_rows(staging: Staging, copy: Path, dialect: Dialect) -> Iterator[list[str]]:
    raw, width, line = staging.raw, len(dialect.names), 0
    try:
        with copy.open(encoding="utf-8") as source:
            for record in records(source, dialect.separator, raw.options.quote, strict=True):
                if record.line > line + 1 and len("".join(record.fields).encode()) > LINE_BYTES // 2:
                    raise csv.Error  # Two quotes that are so far apart are no pair.
                line, fields = record
                if line <= dialect.skip or not fields:
                    continue
                if len(fields) >= width and not any(fields[width:]):
                    yield fields[:width]
                elif not record.filled:
                    raw.dropped["blank"] += 1
                elif raw.options.skip_bad_rows:
                    raw.dropped["wrong number of fields"] += 1
                else:
                    text = dialect.separator.join(fields)
                    problem = f"does not have {width} fields. {SKIP_THEM}"
                    problem = encoding_problem(raw.options.encoding) if UNDECODED in text else problem
                    raise InputError(f"{staging.entry}, line {line}: {text[:80].replace(UNDECODED, '?')!r} {problem}")
    except csv.Error:  # It may have swallowed any number of rows, so they could not be counted.
        raise InputError(
            f"{staging.entry}, line {line + 1}: the row has a stray quote. Fix it, or say --set quote=none if quotes "
            'are ordinary characters, or quote=backslash if they are written as \\".'
        ) from None


def _refuse_swallowed_rows(staging: Staging, source: str, dialect: Dialect) -> None:
    """Two stray quotes make one value of the rows between them. It then has a row's separators for each line."""
    separator, width = literal(dialect.separator), len(dialect.names)
    rows = r"len(regexp_extract_all(cell, '\n+'))"
    is_prose = f"contains(cell, {separator} || ' ')"
    swallows = f"len(split(cell, {separator})) - 1 = {rows} * {width - 1} AND NOT {is_prose}"
    cells = f"SELECT unnest([*COLUMNS(*)]) AS cell FROM {source}"
    query = f"FROM ({cells}) WHERE CASE WHEN contains(cell, chr(10)) THEN {swallows} END LIMIT 1"
    for (cell,) in staging.raw.db.sql(query).fetchall():
        raise InputError(
            f"{staging.entry}: the quoted value {cell[:80]!r} looks like several rows. Say --set quote=none if quotes "
            "are ordinary characters in this file, or quote=double if it is one value."
        )
