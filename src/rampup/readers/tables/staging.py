"""Every file of a table, whatever its format, into the rows of `raw`."""

import io
import json
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles
from rampup.readers.entries import Entry
from rampup.readers.limits import COLUMNS, LINE_BYTES
from rampup.readers.tables.dialect import Dialect, KnownNames, records, sniff, too_wide
from rampup.readers.tables.raw import SKIP_THEM, Choose, Column, File, Head, Locate, Raw
from rampup.readers.tables.sql import from_file, literal
from rampup.text import UNDECODED, encoding_problem

_NESTED = "holds lists or records, where one value is wanted. Flatten it first."
_SAMPLE_ROWS = 200
_SAMPLE_OBJECTS = 2000  # A key that only later objects have is not found.
_WHOLE_TIME = r"'^(\d{9}|\d+[-/]\d+[-/]\d|\d+\.\d+\.\d{4})'"
_QUOTING = {"double": ('"', '"'), "backslash": ('"', "\\"), "none": ("", "")}
_SPACES = " \t\xa0"
# `trim` costs more than all the rest of reading, so it is kept for the few values that need it.
_PADDED = " OR ".join(f"{end}(x, '{space}')" for end in ("prefix", "suffix") for space in _SPACES)
TRIMMED = f"CREATE MACRO trimmed(x) AS CASE WHEN x = '' OR {_PADDED} THEN nullif(trim(x, '{_SPACES}'), '') ELSE x END"


@dataclass
class Staging:
    """Adds one file."""

    raw: Raw
    entry: Entry
    partition: Mapping[str, str]
    known: KnownNames
    choose: Choose
    work: Path

    def add(self) -> None:
        with self.entry.binary() as file:
            is_parquet = file.read(4) == b"PAR1" or self.entry.name.endswith(".parquet")
        if is_parquet:
            self._add_parquet()
        else:
            self._add_text()
        self._copy.unlink(missing_ok=True)

    @property
    def _copy(self) -> Path:
        return self.work / "unpacked"

    def _open(self, head: Head, locate: Locate, separator: str = "") -> dict[int, Column]:
        """Has the file's columns chosen. Returns those that are stored in it, by place."""
        if len(head.names) > COLUMNS:
            raise too_wide(self.entry)
        keys = [name for name in self.partition if name not in head.names]
        whole = head._replace(names=[*head.names, *keys], keys=keys)
        columns, files = self.choose(whole), self.raw.files
        if not columns:
            return {}
        if not files:
            roles = ", ".join(f'"{role}" VARCHAR{"[]" if each.is_list else ""}' for role, each in columns.items())
            self.raw.db.execute(f"CREATE TABLE raw (file INTEGER, is_header BOOLEAN, {roles})")
        files.append(File(whole, columns, locate, separator))
        return {place: each for each in columns.values() for place in each.places if place < len(head.names)}

    def _insert(self, stored: Mapping[int, str], source: str) -> None:
        """`stored` has the SQL for each cell that is in the file. The others are its partition's."""
        file = self.raw.files[-1]
        names = file.head.names

        def cell(place: int) -> str:
            return stored.get(place) or literal(self.partition[names[place]])

        chosen = ", ".join(f'{_text_of(column, cell)} AS "{role}"' for role, column in file.columns.items())
        is_header = "false"
        if file.separator and file.head.has_header:
            same = (f"trimmed({stored[place]}) IS NOT DISTINCT FROM {literal(names[place])}" for place in stored)
            is_header = " AND ".join(islice(same, 2))
        ours = f"{len(self.raw.files) - 1} AS file, {is_header} AS is_header"
        self.raw.db.execute(f"INSERT INTO raw BY NAME SELECT {ours}, {chosen} FROM {source}")

    def _add_parquet(self) -> None:
        path = self.entry.found.path
        if self.entry.member or self.entry.name.endswith((".gz", ".bz2", ".xz", ".zst")):
            path = self._copy
            with self.entry.binary() as source, path.open("wb") as target:
                shutil.copyfileobj(source, target)
        files = ParquetFiles([path], allow_empty=True)
        if not files.rows:
            return
        names, first = files.schema.names, next(files.stream(files.groups[0], 1))
        floats = {field.name for field in files.schema if pa.types.is_floating(field.type)}
        head = Head(self.entry, names, [[str(column[0]) for column in first.columns]], floats=floats)
        used = self._open(head, lambda row, places, text: f"row {row + 1:,}")
        stored = {}
        for place, column in used.items():
            if pa.types.is_nested(files.schema.field(place).type) and not column.is_list:
                raise InputError(f"{self.entry}: column {names[place]!r} {_NESTED}")
            is_float = names[place] in floats and not column.is_list  # A float32 id would print with too few digits.
            stored[place] = f"nullif(c{place}, 'NaN')::DOUBLE::VARCHAR" if is_float else f"c{place}::VARCHAR"
        for table in ParquetFiles([path], [names[place] for place in used]).tables() if used else ():
            columns = [each.cast(pa.string()) if pa.types.is_decimal256(each.type) else each for each in table.columns]
            self.raw.db.register("arrow", pa.table(columns, names=[f"c{place}" for place in used]))
            self._insert(stored, "arrow")

    def _add_text(self) -> None:
        """DuckDB is given a plain copy in UTF-8."""
        options = self.raw.options
        with self.entry.text(options.encoding) as source:
            start = source.read(2**12)
        is_array = bool(re.match(r"\s*\[\s*\{", start))
        blocks = self.entry.blocks(options.encoding, any_length=is_array)
        sample = next(blocks, "")
        if not sample.strip():
            return
        dialect, has_quotes, has_undecoded = None, '"' in sample, UNDECODED in sample
        if not is_array and not re.search(r'\A\s*\{|\n\{"', start):
            lines = list(islice(io.StringIO(sample), _SAMPLE_ROWS))
            dialect = sniff(self.raw.db, self.entry, lines, options, self.known, self.work)
            # DuckDB counts lines only if those before the rows hold no quotes.
            sample = "#\n" * dialect.skip + sample[sum(map(len, lines[: dialect.skip])) :]
        with self._copy.open("w", encoding="utf-8") as target:
            target.write(sample)
            for block in blocks:
                has_quotes |= '"' in block
                has_undecoded |= UNDECODED in block
                target.write(block)
        self.raw.has_undecoded |= has_undecoded
        if dialect:
            self._add_csv(dialect, has_quotes)
        else:
            self._add_json(is_array)

    def _add_csv(self, dialect: Dialect, has_quotes: bool) -> None:
        options, names = self.raw.options, dialect.names

        def locate(row: int, places: Sequence[int], text: str) -> str:
            with self.entry.text(options.encoding) as source:
                for line, fields in records(source, dialect.separator, options.quote):
                    parts = [fields[place].strip() for place in places if place < len(fields)]
                    if line > dialect.skip and text in (" ".join(parts), "-".join(parts), *parts[-1:]):
                        return f"line {line}"
            return f"row {row + 1:,}"

        try:
            used = self._open(Head(self.entry, names, dialect.rows, bool(dialect.header)), locate, dialect.separator)
        except InputError:
            if UNDECODED in "".join(names):
                raise InputError(f"{self.entry}: the header {encoding_problem(options.encoding)}") from None
            raise
        if dialect.is_unclear:
            start = dialect.separator.join(names)[:60]
            raise InputError(f"{self.entry}: is {start!r} a header or a row? Say --set header=true or header=false.")
        if not used:
            return
        columns = {f"c{place}": "VARCHAR" for place in range(len(names))}
        quote, escape = _QUOTING[options.quote or "double"]
        how = (
            f"columns = {columns}, delim = {literal(dialect.separator)}, skip = {dialect.skip}, header = false, "
            f"auto_detect = false, quote = '{quote}', escape = '{escape}', compression = 'none', "
            f"max_line_size = {LINE_BYTES + 1}, buffer_size = {2 * LINE_BYTES}"
        )
        self._insert(
            {place: f"c{place}" for place in used}, from_file("read_csv", self._copy, f"{how}, store_rejects = true")
        )
        self._count_rejects(len(names))
        if has_quotes and not options.quote and len(names) > 1:
            self._refuse_swallowed_rows(from_file("read_csv", self._copy, f"{how}, ignore_errors = true"), dialect)

    def _count_rejects(self, width: int) -> None:
        for reason, count, line, text in self.raw.db.sql(
            r"""
            SELECT CASE WHEN error_type NOT IN ('MISSING COLUMNS', 'TOO MANY COLUMNS') THEN 'quote'
                        WHEN regexp_full_match(csv_line, '[\s,;|:\x1a]*') THEN 'blank'
                        ELSE 'wrong number of fields' END AS reason,
                   count(DISTINCT line), min(line), arg_min(trim(csv_line, chr(10))[:80], line)
            FROM reject_errors GROUP BY reason ORDER BY min(line)
            """
        ).fetchall():
            where = f"{self.entry}, line {line}: {text.replace(UNDECODED, '?')!r}"
            if reason != "blank" and UNDECODED in text and not self.raw.options.skip_bad_rows:
                raise InputError(f"{where} {encoding_problem(self.raw.options.encoding)}")
            if reason == "quote":  # It may have swallowed any number of rows, so they could not be counted.
                raise InputError(
                    f"{where} has a stray quote. Fix the row, or say --set quote=none if quotes are ordinary "
                    'characters, or quote=backslash if they are written as \\".'
                )
            if reason != "blank" and not self.raw.options.skip_bad_rows:
                raise InputError(f"{where} does not have {width} fields. {SKIP_THEM}")
            self.raw.dropped[reason] += count
        self.raw.db.execute("DROP TABLE reject_errors; DROP TABLE reject_scans")

    def _refuse_swallowed_rows(self, source: str, dialect: Dialect) -> None:
        """Two stray quotes make one value of the rows between them. It then has a row's separators for each line."""
        separator, width = literal(dialect.separator), len(dialect.names)
        rows = r"len(regexp_extract_all(cell, '\n+'))"
        is_prose = f"contains(cell, {separator} || ' ')"
        swallows = f"len(split(cell, {separator})) - 1 = {rows} * {width - 1} AND NOT {is_prose}"
        cells = f"SELECT unnest([*COLUMNS(*)]) AS cell FROM {source}"
        query = f"FROM ({cells}) WHERE CASE WHEN contains(cell, chr(10)) THEN {swallows} END LIMIT 1"
        for (cell,) in self.raw.db.sql(query).fetchall():
            raise InputError(
                f"{self.entry}: the quoted value {cell[:80]!r} looks like several rows. Say --set quote=none if quotes "
                "are ordinary characters in this file, or quote=double if it is one value."
            )

    def _add_json(self, is_array: bool) -> None:
        db, entry = self.raw.db, self.entry

        def locate(row: int, places: Sequence[int] = (), text: str = "") -> str:
            if is_array:
                return f"record {row + 1:,}"
            with entry.text(self.raw.options.encoding) as source:
                filled = (number for number, line in enumerate(source, 1) if line.strip())
                return f"line {next(islice(filled, row, None))}"

        how = "format = 'array'" if is_array else "format = 'newline_delimited', ignore_errors = true"
        source = from_file("read_json_objects", self._copy, f"{how}, maximum_object_size = {LINE_BYTES}")
        try:
            db.execute(
                f"CREATE OR REPLACE TABLE objects AS SELECT json, json_type(json) = 'OBJECT' AS sound FROM {source}"
            )
        except duckdb.InvalidInputException:
            raise InputError(f"{entry} is not valid JSON. Save it with one object on each line.") from None
        ((broken, first),) = db.sql("SELECT count(*), min(rowid) FROM objects WHERE sound IS NOT TRUE").fetchall()
        if broken and not self.raw.options.skip_bad_rows:
            raise InputError(f"{entry}, {locate(first)} is not a whole JSON object. {SKIP_THEM}")
        sample = db.sql(f"SELECT json_keys(json) FROM objects WHERE sound LIMIT {_SAMPLE_OBJECTS}").fetchall()
        names = list(dict.fromkeys(name for (keys,) in sample for name in keys))
        firsts = [json.loads(text) for (text,) in db.sql("SELECT json FROM objects WHERE sound LIMIT 1").fetchall()]
        used = self._open(Head(entry, names, [[str(each.get(name)) for name in names] for each in firsts]), locate)
        if not used:
            return
        pointers = ", ".join(literal("/" + names[place].replace("~", "~0").replace("/", "~1")) for place in used)
        nested = (
            f"list_position(list_transform(json_type(json, [{pointers}]), lambda t: t IN ('ARRAY', 'OBJECT')), true)"
        )
        for row, part in db.sql(f"SELECT rowid, {nested} AS part FROM objects WHERE part NOTNULL LIMIT 1").fetchall():
            raise InputError(f"{entry}, {locate(row)}: {names[list(used)[part - 1]]!r} {_NESTED}")
        stored = {place: f"cells[{part}]" for part, place in enumerate(used, 1)}
        self._insert(stored, f"(SELECT json ->> [{pointers}] AS cells FROM objects WHERE sound)")
        self.raw.dropped["not JSON"] += broken


def _text_of(column: Column, cell: Callable[[int], str]) -> str:
    if column.is_list:
        return f"list_transform([{', '.join(map(cell, column.places))}]::VARCHAR[], lambda x: trimmed(x))"
    parts = [f"trimmed({cell(place)})" for place in column.places]
    if len(parts) == 2:  # A "time" beside a date may be the time of day, or the whole time.
        is_whole = f"regexp_matches({parts[1]}, {_WHOLE_TIME})"
        return f"CASE WHEN {is_whole} THEN {parts[1]} ELSE {parts[0]} || coalesce(' ' || {parts[1]}, '') END"
    return " || '-' || ".join(parts)
