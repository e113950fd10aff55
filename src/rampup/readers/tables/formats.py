"""Telling a file's format, and reading Parquet and JSON."""

import io
import json
import re
import shutil
from collections.abc import Sequence
from itertools import chain, islice
from pathlib import Path

import duckdb
import pyarrow as pa
from pyarrow import types

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles
from rampup.readers import limits
from rampup.readers.tables.delimited import add_delimited
from rampup.readers.tables.dialect import find_header, find_separator, too_wide
from rampup.readers.tables.raw import SKIP_THEM, Column, Head
from rampup.readers.tables.sql import from_file, literal
from rampup.readers.tables.staging import Staging
from rampup.text import UNDECODED

_NESTED = "holds lists or records, where one value is wanted. Flatten it first."
_JSON_ARRAY = re.compile(r"\s*\[\s*\{")
_JSON_LINES = re.compile(r'\s*((#|//|```).*\s*)?\{\s*["}]')
_SAMPLE_LINES, _SAMPLE_ROWS = 200, 20
_SAMPLE_OBJECTS = 2000  # A key that only later objects have is not found.


def add_file(staging: Staging) -> None:
    with staging.entry.binary() as file:
        is_parquet = file.read(4) == b"PAR1" or staging.entry.name.endswith(".parquet")
    add = _add_parquet if is_parquet else _add_text
    add(staging, copy := staging.work / "unpacked")
    copy.unlink(missing_ok=True)


def _add_parquet(staging: Staging, copy: Path) -> None:
    entry, path = staging.entry, staging.entry.found.path
    if entry.member or entry.name.endswith((".gz", ".bz2", ".xz", ".zst")):
        with entry.binary() as source, (path := copy).open("wb") as target:
            shutil.copyfileobj(source, target)
    files = ParquetFiles([path], allow_empty=True)
    if not files.rows:
        return
    names, kinds = files.schema.names, files.schema.types
    plain = [field.name for field in files.schema if types.is_integer(field.type) or "string" in str(field.type)[:12]]
    firsts = next(files.tables(most_bytes=2**16)).slice(0, _SAMPLE_ROWS).select(plain).to_pylist()
    head = Head(entry, names, [[str(row.get(name) or "") for name in names] for row in firsts], types=kinds)
    used = staging.open(head, lambda row, places, text: f"row {row + 1:,}")
    if not used:
        return
    for place, column in used.items():
        if types.is_nested(kinds[place]) and not column.is_list:
            raise InputError(f"{entry}: column {names[place]!r} {_NESTED}")
    files = ParquetFiles([path], [names[place] for place in used])
    limits.require_usual_ratio(entry, files.bytes, entry.found.path.stat().st_size)
    stored = {place: _typed_as_text(f"c{place}", kinds[place], column) for place, column in used.items()}
    for table in files.tables():
        is_foreign = [types.is_decimal256(kind) or types.is_float16(kind) for kind in table.schema.types]  # to DuckDB
        columns = [
            each.cast(pa.string()) if cast else each for each, cast in zip(table.columns, is_foreign, strict=True)
        ]
        staging.raw.db.register("arrow", pa.table(columns, names=[f"c{place}" for place in used]))
        staging.insert(stored, "arrow")


def _typed_as_text(cell: str, kind: pa.DataType, column: Column) -> str:
    if not (types.is_floating(kind) or types.is_decimal(kind)):
        return f"{cell}::VARCHAR"
    if column.kind.startswith("number"):  # With a fourth decimal, the point cannot be taken to mark thousands.
        return rf"regexp_replace({cell}::VARCHAR, '\.\d\d\d$', '\0' || '0')"
    if types.is_decimal(kind) or column.is_list:
        return f"{cell}::VARCHAR"
    return f"nullif({cell}::DOUBLE, 'NaN')::VARCHAR"  # As a float32, a large id would print with too few digits.


def _add_text(staging: Staging, copy: Path) -> None:
    """DuckDB is given a plain copy in UTF-8."""
    raw, entry, options = staging.raw, staging.entry, staging.raw.options
    with entry.text(options.encoding) as source:
        start = "" if options.separator else source.read(2**12)
    is_array = bool(_JSON_ARRAY.match(start))
    blocks = entry.blocks(options.encoding, any_length=is_array)
    sample = next(filter(str.strip, blocks), "")
    if not sample:
        return
    dialect, has_quotes = None, False
    if not is_array and not _JSON_LINES.match(start):
        lines = list(islice(io.StringIO(sample), _SAMPLE_LINES))
        separator = options.separator or find_separator(raw.db, entry, lines, staging.known, staging.work / "sample")
        dialect = find_header(lines, separator, options, staging.known)
        sample = "#\n" * dialect.skip + sample[sum(map(len, lines[: dialect.skip])) :]  # Titles may hold stray quotes.
    with copy.open("w", encoding="utf-8") as target:
        for block in chain([sample], blocks):
            has_quotes |= '"' in block
            raw.has_undecoded |= UNDECODED in block
            target.write(block)
    if dialect:
        add_delimited(staging, copy, dialect, has_quotes)
    else:
        _add_json(staging, copy, is_array)


def _add_json(staging: Staging, copy: Path, is_array: bool) -> None:
    raw, db, entry = staging.raw, staging.raw.db, staging.entry

    def locate(row: int, places: Sequence[int] = (), text: str = "") -> str:
        if is_array:
            return f"record {row + 1:,}"
        with entry.text(raw.options.encoding) as source:
            filled = (number for number, line in enumerate(source, 1) if line.strip())
            return f"line {next(islice(filled, row, None))}"

    how = "format = 'array'" if is_array else "format = 'newline_delimited', ignore_errors = true"
    source = from_file("read_json_objects", copy, f"{how}, maximum_object_size = {limits.LINE_BYTES}")
    try:
        db.execute(f"CREATE OR REPLACE TABLE objects AS SELECT json, json_type(json) = 'OBJECT' AS sound FROM {source}")
    except duckdb.InvalidInputException:
        raise InputError(f"{entry} is not valid JSON. Save it with one object on each line.") from None
    ((broken, first),) = db.sql("SELECT count(*), min(rowid) FROM objects WHERE sound IS NOT TRUE").fetchall()
    if broken and not raw.options.skip_bad_rows:
        raise InputError(f"{entry}, {locate(first)} is not a whole JSON object. {SKIP_THEM}")
    raw.dropped["not JSON"] += broken
    used = staging.open(head := _json_head(staging), locate)
    if not used:
        return
    names = [head.names[place] for place in used]
    pointers = ", ".join(literal("/" + name.replace("~", "~0").replace("/", "~1")) for name in names)
    are_nested = f"list_transform(json_type(json, [{pointers}]), lambda kind: kind IN ('ARRAY', 'OBJECT'))"
    nested = f"SELECT rowid, list_position({are_nested}, true) AS part FROM objects WHERE part NOTNULL LIMIT 1"
    for row, part in db.sql(nested).fetchall():
        raise InputError(f"{entry}, {locate(row)}: {names[part - 1]!r} {_NESTED}")
    stored = {place: f"cells[{part}]" for part, place in enumerate(used, 1)}
    staging.insert(stored, f"(SELECT json ->> [{pointers}] AS cells FROM objects WHERE sound)")


def _json_head(staging: Staging) -> Head:
    objects = []
    for (text,) in staging.raw.db.sql(f"SELECT json FROM objects WHERE sound LIMIT {_SAMPLE_OBJECTS}").fetchall():
        objects.append(json.loads(text))
        if len(objects[-1]) > limits.COLUMNS:
            raise too_wide(staging.entry)
    names = list(dict.fromkeys(name for each in objects for name in each))
    return Head(
        staging.entry, names, [[str(each.get(name) or "") for name in names] for each in objects[:_SAMPLE_ROWS]]
    )
