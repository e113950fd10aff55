"""The separator and the header of a text file, from its first lines."""

import csv
import glob
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rampup.errors import InputError
from rampup.readers.entries import Entry
from rampup.readers.limits import COLUMNS
from rampup.readers.options import TableOptions
from rampup.readers.tables.sql import Database, literal

KnownNames = Callable[[Sequence[str]], int]  # how many of a line's fields are names that the caller looks for
Record = tuple[int, list[str]]  # the number of its last line, and its fields

_ANY_SEPARATOR = re.compile(r"[\t,;|]|::")
_NUMBER_OR_DATE = re.compile(r"\s*(-?\d+([.,]\d+)?\s*$|\d+[-/.:]\d+[-/.:]\d)")


class Dialect(NamedTuple):
    separator: str
    skip: int  # the lines before the first row
    header: list[str] | None
    rows: list[list[str]]  # the first ones
    is_unclear: bool = False  # The header could also be a row.

    @property
    def names(self) -> list[str]:
        if self.header:
            return [name.strip() for name in self.header]
        return [f"column {place + 1}" for place in range(_usual_width(self.rows))]


def records(lines: Iterable[str], separator: str, quote: str | None) -> Iterator[Record]:
    """Yields each record that is not blank. DuckDB reads the rows, but does not tell which line one is on."""
    if separator == "::":
        lines, separator = (line.replace("::", "\x1f") for line in lines), "\x1f"
    reader = csv.reader(
        lines,
        delimiter=separator,
        skipinitialspace=separator not in " \t",
        quoting=csv.QUOTE_NONE if quote == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quote == "backslash" else None,
    )
    try:
        yield from ((reader.line_num, fields) for fields in reader if _filled(fields))
    except csv.Error:
        return


def sniff(
    db: Database, entry: Entry, lines: list[str], options: TableOptions, known: KnownNames, work: Path
) -> Dialect:
    def naming(fields: list[str]) -> int:
        count = known(fields) if len(fields) <= COLUMNS else 0
        return count if count > 1 or _is_words(fields) else 0

    separator = _separator(db, entry, lines, naming, work / "sample")
    found = list(records(lines, separator, options.quote))
    found = [(line, fields) for line, fields in found if len(fields) > 1] or found  # A title has one.
    if not found:
        return Dialect(separator, 0, None, [[""]])
    if options.header is not False and any(naming(fields) for _, fields in found):
        return _with_header(separator, found, max(found, key=lambda record: (naming(record[1]), _filled(record[1]))))

    width = _usual_width([fields for _, fields in found])
    while _is_title(found[0][1], width) and len(found) > 1:
        found = found[1:]
    (line, first), rows = found[0], [fields for _, fields in found]
    if options.header or (options.header is None and width > 1 and _is_words(first)):
        is_unclear = options.header is None and any(map(_is_words, rows[1:]))
        return _with_header(separator, found, found[0])._replace(is_unclear=is_unclear)
    return Dialect(separator, line - 1, None, rows)


def _separator(db: Database, entry: Entry, lines: list[str], naming: Callable[[list[str]], int], sample: Path) -> str:
    """Asks DuckDB's sniffer, which knows neither `::` nor spaces. A title would mislead it, so it is shown none."""
    split = [_ANY_SEPARATOR.split(line.replace('"', ""), COLUMNS) for line in lines]
    named = list(map(naming, split))
    start = named.index(max(named)) if any(named) else len(lines) // 2
    if min(len(fields) for fields in split[start:]) > COLUMNS:
        raise too_wide(entry)
    body = [line for line, fields in zip(lines[start:], split[start:], strict=True) if 1 < len(fields) <= COLUMNS]
    if len(body) <= sum(map(bool, map(str.strip, lines[start:]))) / 2 and not any(named):
        return " " if all(" " in line.strip() for line in lines[start:] if line.strip()) else ","
    if body and "::" in body[0] and "\t" not in body[0]:
        return "::"
    sample.write_text("".join(body), encoding="utf-8")
    sniffing = f"sniff_csv({literal(glob.escape(str(sample)))}, all_varchar = true, ignore_errors = true)"
    ((separator,),) = db.sql(f"SELECT Delimiter FROM {sniffing}").fetchall()
    return str(separator)


def too_wide(entry: Entry) -> InputError:
    return InputError(f"{entry} has over {COLUMNS:,} columns, the limit. Leave some out.")


def _with_header(separator: str, found: list[Record], header: Record) -> Dialect:
    """Sorting a file can move its header below some rows. They are read, and it counts as a repeated header."""
    skip, names = header
    above = [line for line, fields in found if line < skip and _filled(fields) == len(names) and not _is_words(fields)]
    if above and len(names) > 2:
        skip = above[0] - 1
    rows = [fields for line, fields in found if line > skip]
    while not names[-1].strip() and all(len(fields) < len(names) for fields in rows):
        names = names[:-1]  # Only the header ends with a separator.
    return Dialect(separator, skip, names, rows)


def _is_title(fields: list[str], width: int) -> bool:
    return _is_words(fields) and (len(fields) != width or _filled(fields) == 1 < width)


def _is_words(fields: list[str]) -> bool:
    return not any(map(_NUMBER_OR_DATE.match, fields))


def _filled(fields: list[str]) -> int:
    return sum(bool(field.strip()) for field in fields)


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]
