"""Every file of a log into one table, `raw`, which has a column of text for each role."""

import io
import json
import re
import shutil
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.parquet.schemas import partition_values
from rampup.readers.logs.dialect import Dialect, records, sniff
from rampup.readers.logs.entries import Entry
from rampup.readers.logs.roles import LogOptions, Roles, assign_roles, is_feature
from rampup.readers.logs.sql import Database, file_literal, literal

SKIP_THEM = "Fix the row, or leave such rows out with --set skip_bad_rows=true."

_NESTED = "holds lists or records, but a log has one row per interaction. Flatten it first."
_SAMPLE_CHARACTERS = 2**18
_SAMPLE_LINES = 200
_WHOLE_TIME = r"'^(\d{9}|\d+[-/]\d+[-/]\d|\d+\.\d+\.\d{4})'"
_QUOTING = {"double": ('"', '"'), "backslash": ('"', "\\"), "none": ("", "")}
_SPACES = " \t\xa0"


@dataclass
class Staged:
    """What became of one file."""

    entry: Entry
    names: list[str]
    roles: Roles
    locate: Callable[[int, str, str], str]  # from a row's number in the file, a role and its text, to "line 7"
    dropped: Counter[str] = field(default_factory=Counter)
    rows: range = range(0)  # in `raw`


def stage(db: Database, entries: Sequence[Entry], options: LogOptions, work: Path) -> list[Staged]:
    db.execute('CREATE TABLE raw ("user" VARCHAR, session VARCHAR, item VARCHAR, time VARCHAR, rating VARCHAR)')
    # `trim` costs more than all the rest of reading, so it is kept for the few values that need it.
    padded = " OR ".join(f"{end}(x, '{space}')" for end in ("prefix", "suffix") for space in _SPACES)
    db.execute(
        f"CREATE MACRO trimmed(x) AS CASE WHEN x = '' OR {padded} THEN nullif(trim(x, '{_SPACES}'), '') ELSE x END"
    )
    files: list[Staged] = []
    for entry, partition in zip(entries, partition_values([entry.found for entry in entries]), strict=True):
        with entry.binary() as file:
            is_parquet = file.read(4) == b"PAR1" or entry.name.endswith(".parquet")
        copy = work / "unpacked"
        staged = _parquet(db, entry, options, copy, partition) if is_parquet else _text(db, entry, options, copy)
        copy.unlink(missing_ok=True)
        if staged is None:
            continue
        staged.rows = range(files[-1].rows.stop if files else 0, db.sql("SELECT count(*) FROM raw").fetchall()[0][0])
        if files and (odd := staged.roles.keys() ^ files[0].roles.keys()):
            role = min(odd)
            having, lacking = (staged, files[0]) if role in staged.roles else (files[0], staged)
            raise InputError(
                f"{having.entry} has a {role} column and {lacking.entry} has none. Give only files of one log, or "
                f"--set {role.partition('_')[0] if is_feature(role) else f'{role}_column'}=none."
            )
        files.append(staged)
    return files


def _insert(db: Database, roles: Roles, column: Callable[[int], str], source: str) -> None:
    def text(places: tuple[int, ...]) -> str:
        parts = [f"trimmed({column(place)})" for place in places]
        if len(parts) == 2:  # A "time" beside a date may be the time of day, or the whole time.
            whole = f"regexp_matches({parts[1]}, {_WHOLE_TIME})"
            return f"CASE WHEN {whole} THEN {parts[1]} ELSE {parts[0]} || coalesce(' ' || {parts[1]}, '') END"
        return " || '-' || ".join(parts)

    for role in filter(is_feature, roles):
        db.execute(f'ALTER TABLE raw ADD COLUMN IF NOT EXISTS "{role}" VARCHAR')
    chosen = ", ".join(f'{text(places)} AS "{role}"' for role, places in roles.items())
    db.execute(f"INSERT INTO raw BY NAME SELECT {chosen} FROM {source}")


def _parquet(
    db: Database, entry: Entry, options: LogOptions, copy: Path, partition: dict[str, pa.Scalar]
) -> Staged | None:
    path = entry.found.path
    if entry.member or entry.name.endswith((".gz", ".bz2", ".xz")):
        with entry.binary() as source, (path := copy).open("wb") as target:
            shutil.copyfileobj(source, target)
    if not (files := ParquetFiles([path], allow_empty=True)).rows:
        return None
    stored = files.schema.names
    names = [*stored, *(name for name in partition if name not in stored)]
    roles = assign_roles(names, options, str(entry))
    used = {place: names[place] for places in roles.values() for place in places}
    for name in used.values():
        if name in stored and pa.types.is_nested(files.schema.field(name).type):
            raise InputError(f"{entry}: column {name!r} {_NESTED}")
    for table in ParquetFiles([path], [name for name in used.values() if name in stored]).tables():
        columns = [table[name] if name in stored else pa.repeat(partition[name], len(table)) for name in used.values()]
        columns = [each.cast(pa.string()) if pa.types.is_decimal256(each.type) else each for each in columns]
        db.register("part", pa.table(columns, names=[f"c{place}" for place in used]))
        floats = {place for place, column in zip(used, columns, strict=True) if pa.types.is_floating(column.type)}
        texts = {place: f"nullif(c{place}, 'NaN')::DOUBLE" if place in floats else f"c{place}" for place in used}
        _insert(db, roles, lambda place: f"{texts[place]}::VARCHAR", "part")  # noqa: B023
        db.unregister("part")
    return Staged(entry, names, roles, lambda row, role, text: f"row {row + 1:,}")


def _text(db: Database, entry: Entry, options: LogOptions, copy: Path) -> Staged | None:
    with entry.text() as source:
        sample = source.read(_SAMPLE_CHARACTERS)
        if "\0" in sample:
            raise InputError(f"{entry} is not text, Parquet or a known archive. Unpack it, or save it as UTF-8 CSV.")
        if not sample.strip():
            return None
        lines = list(islice(io.StringIO(sample), _SAMPLE_LINES))
        is_json = sample.lstrip().startswith("{") or sample.lstrip("[ \t\n").startswith("{")
        dialect = None if is_json else sniff(entry, lines, options)
        with copy.open("w", encoding="utf-8") as target:
            # DuckDB counts lines only if those before the rows hold no quotes.
            skip = dialect.skip if dialect else 0
            target.write("#\n" * skip + sample[sum(map(len, lines[:skip])) :])
            has_quotes = '"' in sample
            while text := source.read(2**22):
                has_quotes |= '"' in text
                target.write(text)
    if dialect is None:
        return _json(db, entry, options, copy, "array" if sample.lstrip().startswith("[") else "newline_delimited")

    def locate(row: int, role: str, text: str) -> str:
        with entry.text() as source:
            for line, fields in records(source, dialect.separator, options.quote):
                parts = [fields[place].strip() for place in dialect.roles[role] if place < len(fields)]
                if line > dialect.skip and text in (" ".join(parts), "-".join(parts), *parts[-1:]):
                    return f"line {line}"
        return f"row {row + 1:,}"

    columns = {f"c{place}": "VARCHAR" for place in range(len(dialect.names))}
    quote, escape = _QUOTING[options.quote or "double"]
    reading = (
        f"read_csv({file_literal(copy)}, columns = {columns}, delim = {literal(dialect.separator)}, skip = {skip}, "
        f"header = false, auto_detect = false, quote = '{quote}', escape = '{escape}', compression = 'none'"
    )
    _insert(db, dialect.roles, lambda place: f"c{place}", f"{reading}, store_rejects = true)")
    dropped = _rejected(db, entry, options, len(columns))
    if has_quotes and not options.quote:
        _refuse_swallowed_rows(db, entry, f"{reading}, ignore_errors = true)", dialect)
    return Staged(entry, dialect.names, dialect.roles, locate, dropped)


def _refuse_swallowed_rows(db: Database, entry: Entry, source: str, dialect: Dialect) -> None:
    """Two stray quotes make one value of the rows between them. Its lines then have just a row's separators."""
    separator, width = re.escape(dialect.separator), len(dialect.names)
    value = f"[^{separator}\\n]*"
    more = f"(?:{separator}(?:[^ {separator}\\n]{value})?)"  # In prose, a space follows a comma.
    shapes = (
        f"{value}{more}{{{width - 1 - place}}}(?:\\n+{value}{more}{{{width - 1}}})*\\n+{value}{more}{{{place}}}"
        for place in range(width)
    )
    cases = " ".join(
        f"WHEN contains(c{place}, chr(10)) AND regexp_full_match(c{place}, {literal(shape)}) THEN c{place}"
        for place, shape in enumerate(shapes)
    )
    if found := db.sql(f"SELECT CASE {cases} END AS odd FROM {source} WHERE odd NOTNULL LIMIT 1").fetchall():
        raise InputError(
            f"{entry}: the quoted value {found[0][0][:80]!r} looks like several rows. Say --set quote=none if quotes "
            "are ordinary characters in this file, or quote=double if it is one value."
        )


def _rejected(db: Database, entry: Entry, options: LogOptions, width: int) -> Counter[str]:
    dropped: Counter[str] = Counter()
    for reason, count, line, text in db.sql(
        r"""
        SELECT CASE WHEN regexp_full_match(csv_line, '[\s,;|:\x1a]*') THEN 'blank'
                    WHEN error_type NOT IN ('MISSING COLUMNS', 'TOO MANY COLUMNS') THEN 'quote'
                    ELSE 'wrong number of fields' END AS reason,
               count(DISTINCT line), min(line), arg_min(trim(csv_line, chr(10))[:80], line)
        FROM reject_errors GROUP BY reason ORDER BY min(line)
        """
    ).fetchall():
        if reason == "quote":  # It may have swallowed any number of rows, so they could not be counted.
            raise InputError(
                f"{entry}, line {line}: {text!r} has a stray quote or is over 2 MB long. Fix the row, or say --set "
                'quote=none if quotes are ordinary characters, or quote=backslash if they are written as \\".'
            )
        if reason != "blank" and not options.skip_bad_rows:
            raise InputError(f"{entry}, line {line}: {text!r} does not have {width} fields. {SKIP_THEM}")
        dropped[reason] += count
    db.execute("DROP TABLE reject_errors; DROP TABLE reject_scans")
    return dropped


def _json(db: Database, entry: Entry, options: LogOptions, copy: Path, form: str) -> Staged:
    def locate(row: int, role: str = "", text: str = "") -> str:
        with entry.text() as source:
            filled = (number for number, line in enumerate(source, 1) if line.strip())
            return f"record {row + 1:,}" if form == "array" else f"line {next(islice(filled, row, None))}"

    source = f"read_json_objects({file_literal(copy)}, format = '{form}', ignore_errors = {form != 'array'})"
    try:
        db.execute(f"CREATE OR REPLACE TABLE objects AS SELECT json, json_type(json) = 'OBJECT' AS sound FROM {source}")
    except duckdb.InvalidInputException:
        raise InputError(f"{entry} is not valid JSON. Save it with one object on each line.") from None
    ((broken, first),) = db.sql("SELECT count(*), min(rowid) FROM objects WHERE sound IS NOT TRUE").fetchall()
    if broken and not options.skip_bad_rows:
        raise InputError(f"{entry}, {locate(first)} is not a whole JSON object. {SKIP_THEM}")
    sample = db.sql("SELECT json FROM objects WHERE sound LIMIT 2000").fetchall()
    names = list(dict.fromkeys(name for (text,) in sample for name in json.loads(text)))
    roles = assign_roles(names, options, str(entry))
    pointers = ["/" + name.replace("~", "~0").replace("/", "~1") for name in names]
    for place in (place for places in roles.values() for place in places):
        nested = f"sound AND json_type(json, {literal(pointers[place])}) IN ('ARRAY', 'OBJECT')"
        if (row := db.sql(f"SELECT min(rowid) FROM objects WHERE {nested}").fetchall()[0][0]) is not None:
            raise InputError(f"{entry}, {locate(row)}: {names[place]!r} {_NESTED}")
    _insert(db, roles, lambda place: f"(json ->> {literal(pointers[place])})", "objects WHERE sound")
    db.execute("DROP TABLE objects")
    return Staged(entry, names, roles, locate, +Counter({"not JSON": broken}))
