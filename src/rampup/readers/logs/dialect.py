"""The separator and the header of a text file, from its first lines."""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from rampup.errors import InputError
from rampup.readers.logs.entries import Entry
from rampup.readers.logs.roles import LogOptions, Roles, assign_roles, roles_named

# Where two split the lines equally well the earlier wins, since commas and spaces also occur inside values.
_SEPARATORS = ("\t", "::", ";", "|", ",", " ")
_NUMBER = re.compile(r"\s*-?\d+([.,]\d+)?\s*")
_RATING = re.compile(r"\s*(\d|10)([.,]\d+)?\s*")


class Dialect(NamedTuple):
    separator: str
    skip: int  # the lines before the first row
    names: list[str]
    roles: Roles


def records(lines: Iterable[str], separator: str, quote: str | None) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of its last line."""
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
        yield from ((reader.line_num, fields) for fields in reader if any(map(str.strip, fields)))
    except csv.Error:
        return


def sniff(entry: Entry, lines: list[str], options: LogOptions) -> Dialect:
    tried = {separator: list(records(lines, separator, options.quote)) for separator in _SEPARATORS}

    def naming(separator: str) -> int:
        return max((roles_named(fields, options) for _, fields in tried[separator]), default=0)

    def evenness(separator: str) -> int:
        widths = Counter(len(fields) for _, fields in tried[separator] if len(fields) > 1)
        return max(widths.values(), default=0)

    fitting = [separator for separator in _SEPARATORS if evenness(separator) > len(tried[separator]) / 2]
    separator = max(fitting or _SEPARATORS, key=lambda each: (each != " ", naming(each), evenness(each)))
    rows = [(line, fields) for line, fields in tried[separator] if sum(map(bool, map(str.strip, fields))) > 1]
    if not rows:
        raise InputError(f"{entry} has no columns: it starts with {''.join(lines).strip()[:60]!r}. Is it a log?")

    def named(fields: list[str]) -> int:
        count = roles_named(fields, options)
        return count if count > 1 or _is_words(fields) else 0

    line, first = max(rows, key=lambda row: named(row[1]))
    if options.header is False or not named(first):
        width = Counter(len(fields) for _, fields in rows).most_common(1)[0][0]
        rows = [row for row in rows if len(row[1]) == width or not _is_words(row[1])]
        line, first = rows[0]
        by_number = all((options.column(role) or "1").isdecimal() for role in ("user", "session", "item"))
        unclear = options.header is None and by_number and _is_words(first) and any(_is_words(r) for _, r in rows[1:])
        if unclear or not (_is_words(first) if options.header is None else options.header):
            names = [f"column {place + 1}" for place in range(width)]
            start = repr(lines[line - 1].strip()[:60])
            layout = _with_known_layout(entry, [fields for _, fields in rows], options)
            roles = assign_roles(names, layout, f"{entry} has no header with known names, and starts with {start}")
            if unclear:
                raise InputError(f"{entry}: is {start} a header or a row? Say --set header=true or header=false.")
            return Dialect(separator, line - 1, names, roles)
    while not first[-1].strip() and all(len(fields) < len(first) for number, fields in rows if number > line):
        first = first[:-1]  # Only the header ends with a separator.
    names = [name.strip() for name in first]
    return Dialect(separator, line, names, assign_roles(names, options, str(entry)))


def _is_words(fields: list[str]) -> bool:
    return not any(_NUMBER.fullmatch(field) or re.match(r"\s*\d+[-/.:]\d+[-/.:]\d", field) for field in fields)


def _with_known_layout(entry: Entry, rows: list[list[str]], options: LogOptions) -> LogOptions:
    """Four columns of which the third holds ratings are in MovieLens's order, unless an option says otherwise."""
    order: tuple[str | None, ...] = ()
    shaped = [fields for fields in rows if len(fields) >= 4 and not any(map(str.strip, fields[4:]))]
    if entry.is_yoochoose:
        order = ("session", "time", "item")
    elif sum(bool(_RATING.fullmatch(fields[2])) for fields in shaped) > 0.9 * len(rows):
        order = ("user", "item", "rating", "time")
    layout = {f"{role}_column": str(place + 1) for place, role in enumerate(order)}
    if entry.is_yoochoose and options.categorical == "auto" and shaped:
        layout["categorical"] = "4"
    given = options.model_dump(exclude_defaults=True)
    agrees = all(layout.get(name) == value for name, value in given.items() if name.endswith("_column"))
    return options.model_copy(update=layout) if agrees else options
