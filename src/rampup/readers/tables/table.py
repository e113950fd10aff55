"""Users' files to one typed table, in which each value is as it was written and each row is used or counted."""

from collections.abc import Sequence
from pathlib import Path

from rampup.errors import InputError
from rampup.readers.entries import Entry
from rampup.readers.options import TableOptions
from rampup.readers.tables.dialect import KnownNames
from rampup.readers.tables.formats import add_file
from rampup.readers.tables.numbers import MACROS, number_reading
from rampup.readers.tables.raw import SKIP_THEM, Choose, Column, Raw
from rampup.readers.tables.sql import Database
from rampup.readers.tables.staging import TRIMMED, Staging
from rampup.readers.tables.times import time_reading
from rampup.text import UNDECODED, encoding_problem

REVISION = 3  # Raise it when the same files would be read or prepared differently, so that the cache is not used.

# 17850.0 is 17850 after a trip through floats, but 007 is not 7, and 1,000 may not be 1.
_WITH_ZEROS = r"^(-?\d+)[.,](00?|0{4,})$|^(-?(\d{4,}|0))[.,]000$"  # The whole number is group 1 or 3.
_ROUNDED_ID = r"\d([.,]\d+)?[eE]\+\d+"
_ID = rf"""CASE WHEN NOT regexp_matches(cell, '^-?\d+[.,]|\+') THEN cell
    WHEN NOT regexp_full_match(cell, '{_ROUNDED_ID}') THEN regexp_replace(cell, '{_WITH_ZEROS}', '\1\3') END"""
_LABEL = "CASE WHEN {0} IN (0, 1) THEN {0} END".format(
    "coalesce(TRY_CAST(replace(cell, ',', '.') AS FLOAT), TRY_CAST(cell AS BOOLEAN)::FLOAT)"
)
_ROUNDED = "rounded", "is an id that was rounded, by a spreadsheet or as a float. Export ids as text."
_NOT_A_NUMBER = "unreadable", "is not a number."
_PROBLEMS = {
    "id": _ROUNDED,
    "category": _ROUNDED,
    "text": ("unreadable", "is no text."),  # Any is.
    "number": _NOT_A_NUMBER,
    "number or word": _NOT_A_NUMBER,
    "time": ("unreadable", "is not a time. Give its form with --set time_format=PATTERN, or another time_column."),
    "label": ("unreadable", "is neither 0 nor 1."),
}


def read_table(
    db: Database, entries: Sequence[Entry], options: TableOptions, known: KnownNames, choose: Choose, work: Path
) -> Raw:
    """Makes the table `clean`: each row's `number` and `file`, its roles' values, and any `fault` that drops it.

    A missing value drops its row only where the kind of column needs one. A wrong value is an error, unless bad rows
    are to be skipped. `choose` must give the same roles for each file.
    """
    raw = Raw(db, options)
    db.execute(f"{TRIMMED}; {MACROS}")
    for entry in entries:
        add_file(Staging(raw, entry, known, choose, work))
    if not raw.files:
        raise InputError(f"{entries[0]} is empty{', like the other files' if entries[1:] else ''}. Check the export.")
    columns = raw.files[0].columns
    for role, column in columns.items():
        if raw.has_undecoded:  # Such bytes do no harm in a title or in a column that is not read.
            raw.refuse_first(role, f"contains(cell, '{UNDECODED}')", encoding_problem(options.encoding))
        db.execute(f'CREATE MACRO "read {role}"(cell, part) AS {_reading(raw, role, column)}')
    _make_clean(raw)
    faults = "SELECT fault, count(*), min(number) FROM clean WHERE fault NOTNULL GROUP BY 1 ORDER BY 3"
    for fault, count, number in db.sql(faults).fetchall():
        word, _, role = fault.partition(" ")
        if word in ("rounded", "unreadable") and not options.skip_bad_rows:
            more = f" {count - 1:,} more rows are like it." if count > 1 else ""
            is_wrong = f'number = {number} AND cell NOTNULL AND "read {role}"(cell, part) ISNULL'
            raw.refuse_first(role, is_wrong, f"{_PROBLEMS[columns[role].kind][1]}{more} {SKIP_THEM}")
        raw.dropped[fault] += count
    db.execute("DROP TABLE raw")
    return raw


def _reading(raw: Raw, role: str, column: Column) -> str:
    """Gives SQL from a `cell` to its value, which is NULL if the cell cannot be read."""
    if column.kind == "time":
        return time_reading(raw, role)
    if column.kind in ("number", "number or word"):
        return number_reading(raw, role, words_are_missing=column.kind == "number or word")
    return {"label": _LABEL, "text": "cell"}.get(column.kind, _ID)


def _make_clean(raw: Raw) -> None:
    values, blank, missing, wrong = [], [], {}, {}
    for role, column in raw.files[0].columns.items():
        text, value, read = f'"{role}"', f'"value of {role}"', f'"read {role}"'
        if column.is_list:
            values.append(f"list_transform({text}, lambda cell, part: {read}(cell, part)) AS {value}")
            written, readable = f"list_count({text})", f"list_count({value})"
        else:
            values.append(f"{read}({text}, 1) AS {value}")
            written, readable = f"({text} NOTNULL)::INT", f"({value} NOTNULL)::INT"
        blank.append(f"{written} = 0")
        wrong[f"{_PROBLEMS[column.kind][0]} {role}"] = f"{readable} < {written}"
        if column.kind in ("id", "time", "label"):
            missing[f"no {role}"] = f"{written} = 0"
    faults = {"repeated header": "is_header", "blank": " AND ".join(blank), **missing, **wrong}
    fault = " ".join(f"WHEN {condition} THEN '{reason}'" for reason, condition in faults.items())
    named = ", ".join(f'"value of {role}" AS "{role}"' for role in raw.files[0].columns)
    rows = f"SELECT *, rowid AS number, {', '.join(values)} FROM raw"
    rows = f"SELECT *, CASE {fault} END AS fault FROM ({rows})"
    raw.db.execute(f"CREATE TABLE clean AS SELECT number, file, fault, {named} FROM ({rows})")
