"""The separator and the header of a text file, from its first lines."""

import csv
import glob
import math
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rampup.errors import InputError
from rampup.readers.entries import Entry
from rampup.readers.limits import COLUMNS, LINE_BYTES
from rampup.readers.options import TableOptions
from rampup.readers.tables.sql import Database, literal

KnownNames = Callable[[Sequence[str]], int]  # how many of a line's fields are names that the caller looks for

_ANY_SEPARATOR = re.compile(r"[\t,;|]|::")
_NUMBER_OR_DATE = re.compile(r"\s*(-?\d+([.,]\d+)?\s*$|\d+[-/.:]\d+[-/.:]\d)")
_LONGEST_SNIFFED = 2**18  # characters of a line, well within the sniffer's own limit


class Record(NamedTuple):
    line: int  # its last
    fields: list[str]

    @property
    def filled(self) -> int:
        return sum(bool(field.strip(" \t\xa0\x1a")) for field in self.fields)

    @property
    def is_words(self) -> bool:
        return not any(map(_NUMBER_OR_DATE.match, self.fields))


class Dialect(NamedTuple):
    separator: str
    skip: int  # the lines before the first row
    header: list[str] | None
    rows: list[list[str]]  # the first ones
    passed_over: int = 0  # lines before the rows that are as wide as one
    is_unclear: bool = False  # The header could also be a row.

    @property
    def names(self) -> list[str]:
        if self.header:
            return [name.strip() for name in self.header]
        return [f"column {place + 1}" for place in range(_usual_width(self.rows))]


def records(lines: Iterable[str], separator: str, quote: str | None, strict: bool = False) -> Iterator[Record]:
    """DuckDB reads the rows, but it does not tell which line one is on. If `strict`, a stray quote is a `csv.Error`."""
    csv.field_size_limit(max(csv.field_size_limit(), LINE_BYTES))
    if len(separator) > 1:
        lines = (line.replace(separator, "\x1f") for line in lines)
    reader = csv.reader(
        lines,
        delimiter="\x1f" if len(separator) > 1 else separator,
        skipinitialspace=separator not in " \t",
        quoting=csv.QUOTE_NONE if quote == "none" else csv.QUOTE_MINIMAL,
        escapechar="\\" if quote == "backslash" else None,
        strict=strict,
    )
    return (Record(reader.line_num, fields) for fields in reader)


def find_separator(db: Database, entry: Entry, lines: list[str], known: KnownNames, sample: Path) -> str:
    """Asks DuckDB's sniffer, which knows neither `::` nor spaces. A title would mislead it, so it is shown none."""
    lines = [line for line in lines if line.strip()] or [""]
    split = [Record(0, _ANY_SEPARATOR.split(line.replace('"', ""), COLUMNS)) for line in lines]
    named = [_names_in(record, known) for record in split]
    start = named.index(max(named)) if any(named) else len(lines) // 2
    widths = {line: len(record.fields) for line, record in zip(lines[start:], split[start:], strict=True)}
    if min(widths.values()) > COLUMNS:
        raise too_wide(entry)
    body = [line[:_LONGEST_SNIFFED] for line in lines[start:] if 1 < widths[line] <= COLUMNS]
    is_separated = body and (any(named) or len(body) > len(lines[start:]) / 2)
    if not is_separated:
        return " " if all(" " in line.strip() for line in widths) else ","
    if body[0].count("::") > max(map(body[0].count, "\t,;|")):
        return "::"
    sample.write_text("\n".join(line.rstrip("\n") for line in body), encoding="utf-8")
    sniffing = f"sniff_csv({literal(glob.escape(str(sample)))}, all_varchar = true, ignore_errors = true)"
    ((separator,),) = db.sql(f"SELECT Delimiter FROM {sniffing}").fetchall()
    return str(separator)


def find_header(lines: list[str], separator: str, options: TableOptions, known: KnownNames) -> Dialect:
    found = [record for record in records(lines, separator, options.quote) if record.filled]
    found = [record for record in found if len(record.fields) > 1] or found  # A title has one field.
    if not found:
        return Dialect(separator, 0, None, [[""]])
    width = _usual_width([record.fields for record in found])
    first = next((record for record in found if not _is_title(record, width, options)), found[-1])
    header = None if options.header is False else _named_line(found, options, known)
    is_unclear = False
    if not header and (options.header or (options.header is None and width > 1 and first.is_words)):
        header = first
        is_unclear = options.header is None and any(each.is_words for each in found if each.line > first.line)
    skip = _start_of_rows(found, header) if header else first.line - 1
    rows = [record.fields for record in found if record.line > skip]
    above = sum(each.line <= skip and each is not header and len(each.fields) >= width for each in found)
    return Dialect(
        separator, skip, header and _without_trailing_separator(header.fields, rows), rows, above, is_unclear
    )


def too_wide(entry: Entry) -> InputError:
    return InputError(f"{entry} has over {COLUMNS:,} columns, the limit. Leave some out.")


def _named_line(found: list[Record], options: TableOptions, known: KnownNames) -> Record | None:
    """One name alone, such as `book`, may be an id. So it marks the header only if no whole row is above it."""
    best = max(found, key=lambda record: (_names_in(record, known), record.filled))
    names = _names_in(best, known)
    is_below_a_row = any(each.filled == len(best.fields) for each in found if each.line < best.line)
    needed = (math.inf if options.header else 2) if is_below_a_row else 1
    return best if names >= needed else None


def _start_of_rows(found: list[Record], header: Record) -> int:
    """Sorting a file can move its header below some rows. They are read, and it counts as a repeated header."""
    above = [each for each in found if each.line < header.line]
    rows = [each for each in above if each.filled == len(header.fields) > 2 and not each.is_words]
    return rows[0].line - 1 if rows else header.line


def _without_trailing_separator(names: list[str], rows: list[list[str]]) -> list[str]:
    """For a header that alone ends with one."""
    while not names[-1].strip() and all(len(fields) < len(names) for fields in rows):
        names = names[:-1]
    return names


def _names_in(record: Record, known: KnownNames) -> int:
    words = [field for field in record.fields[: COLUMNS + 1] if not _NUMBER_OR_DATE.match(field)]
    count = known(words) if words else 0
    return count if count > 1 or len(words) == len(record.fields) else 0


def _is_title(record: Record, width: int, options: TableOptions) -> bool:
    is_padded = record.filled == 1 < width and options.header is not False
    return record.is_words and (len(record.fields) != width or is_padded)


def _usual_width(rows: list[list[str]]) -> int:
    return Counter(map(len, rows)).most_common(1)[0][0]
