"""Many Parquet files as one list of row groups."""

import hashlib
import os
import re
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from rampup.errors import InputError
from rampup.loader.arrow import plain_type
from rampup.loader.parquet.schemas import common_schema, partition_values
from rampup.loader.paths import PathLike, find_files

_MAGIC = b"PAR1"
_ENDINGS = (".parquet", ".parq", ".pq", ".pqt")
_VAGUE_ENDING = re.compile(r"|\.(snappy|gzip|gz|zstd|zst|brotli|lz4|\d+)")
_MEASURED_FILES, _MEASURED_ROWS = 32, 256  # at most, for the size of text. Guesses, as are the next two.
_SAMPLED_BYTES = 2**16  # at each end of a file, for the fingerprint
_BUFFER_BYTES = 2**20


@dataclass(frozen=True, eq=False)
class File:
    path: Path
    stamp: tuple[int, int]  # size and time of change, when it was opened
    partition: dict[str, Any]


class Group(NamedTuple):
    file: File
    number: int  # within the file
    first: int  # the number of its first row among all files' rows
    rows: int
    bytes: int  # of the chosen columns once decoded, estimated


class ParquetFiles:
    """Lists the files' row groups. It reads every footer, so a file that is cut short or does not fit shows at once."""

    def __init__(
        self,
        places: Sequence[PathLike],
        columns: Sequence[str] | None = None,
        optional: Sequence[str] = (),
        allow_empty: bool = False,
    ) -> None:
        found = find_files(places, is_parquet, "Parquet files")
        self.files: list[File] = []
        self.groups: list[Group] = []
        self.rows = 0
        schemas, digest = {}, hashlib.blake2b(digest_size=8)
        text_bytes, measured_at = 0.0, -len(found)
        for (path, _), partition in zip(found, partition_values(found), strict=True):
            with _naming(path):
                self.files.append(file := File(path, _stamp(path), partition))
                footer = _footer(file)
                stored = footer.schema.to_arrow_schema()
                digest.update(_sample(path, footer.serialized_size) + repr(partition).encode())
                if not footer.num_rows:  # Writers often give an empty file no types at all.
                    continue
                leaves = [leaf for leaf in _leaves(stored) if columns is None or leaf.column in columns]
                if len(self.files) - measured_at >= len(found) / _MEASURED_FILES:
                    text_bytes, measured_at = _text_bytes_per_row(file, leaves), len(self.files)
            added = [(name, value.type) for name, value in partition.items() if name not in stored.names]
            schemas[path] = pa.schema([*stored, *added])
            self._add_groups(file, leaves, text_bytes, len(added))
        if not schemas and not allow_empty:
            first = found[0].path
            which = f"{first} has" if len(found) == 1 else f"All {len(found):,} files, from {first} on, have"
            raise InputError(f"{which} no rows. Check what wrote the data.")
        self.schema = common_schema(schemas, columns, optional)
        self.bytes = sum(group.bytes for group in self.groups)
        self.fingerprint = digest.hexdigest()

    def _add_groups(self, file: File, leaves: Sequence["_Leaf"], text_per_row: float, added_columns: int) -> None:
        footer = _footer(file)
        for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
            if rows := group.num_rows:
                text = max(sum(leaf.decoded_bytes(group) for leaf in leaves if leaf.is_text), rows * text_per_row)
                rest = sum(leaf.decoded_bytes(group) for leaf in leaves if not leaf.is_text)
                size = int(text + rest) + 8 * rows * (1 + added_columns)
                self.groups.append(Group(file, number, self.rows, rows, size))
                self.rows += rows

    def stream(self, group: Group, rows: int) -> Iterator[pa.Table]:
        """A group in parts of `rows` rows, but for the last. It is never held whole."""
        with self._opened(group.file) as (reader, names):
            held = pa.Table.from_batches([], self.schema)
            for batch in reader.iter_batches(rows, [group.number], names, use_threads=False):
                part = self._conformed(pa.Table.from_batches([batch]), group.file)
                held = pa.concat_tables([held, part]) if len(held) else part
                if len(held) >= rows:
                    yield held.slice(0, rows)
                    held = held.slice(rows)
            if len(held):
                yield held

    def tables(self, groups: Sequence[Group] | None = None, most_bytes: int = 2**25) -> Iterator[pa.Table]:
        """The rows of some groups, by default all, in parts of about `most_bytes` or less."""
        for group in groups or self.groups:
            yield from self.stream(group, max(1, min(group.rows, most_bytes * group.rows // group.bytes)))

    def statistics(self, group: Group, names: Container[str]) -> dict[str, Any]:
        """The footer's statistics of those of these columns that are not nested and have any."""
        footer = _footer(group.file)
        chunks = map(footer.row_group(group.number).column, range(footer.num_columns))
        chosen = (chunk for chunk in chunks if chunk.path_in_schema in names)
        return {chunk.path_in_schema: chunk.statistics for chunk in chosen if chunk.statistics}

    @contextmanager
    def _opened(self, file: File) -> Iterator[tuple[pq.ParquetFile, list[str]]]:
        with _naming(file.path):
            if _stamp(file.path) != file.stamp:
                raise InputError(f"{file.path} has changed since it was opened. Start again once it is complete.")
            options = {"pre_buffer": False, "buffer_size": _BUFFER_BYTES, "page_checksum_verification": True}
            with pq.ParquetFile(file.path, metadata=_footer(file), **options) as reader:
                stored = set(reader.schema_arrow.names)
                yield reader, [name for name in self.schema.names if name in stored]

    def _conformed(self, table: pa.Table, file: File) -> pa.Table:
        if table.schema == self.schema:
            return table
        columns, stored = [], set(table.schema.names)
        for field in self.schema:
            if field.name in stored:
                column = table[field.name]
            else:
                column = pa.repeat(file.partition.get(field.name, pa.scalar(None, field.type)), len(table))
            try:
                columns.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                raise InputError(
                    f"Column {field.name!r} of {file.path} does not fit the {field.type} that the other files call "
                    f"for: {error}. Rewrite the files with one type."
                ) from None
        return pa.Table.from_arrays(columns, schema=self.schema)


def is_parquet(path: Path) -> bool:
    """Tells Parquet by its ending, or by its first bytes if it has none, as Hive's files, or a compression's."""
    if not _VAGUE_ENDING.fullmatch(path.suffix.lower()):
        return path.suffix.lower() in _ENDINGS
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def column_names(place: PathLike) -> set[str]:
    """Lists the columns that any of the files has, whether or not their types agree."""
    found, names = find_files([place], is_parquet, "Parquet files"), set()
    for (path, _), partition in zip(found, partition_values(found), strict=True):
        with _naming(path):
            names |= {*pq.read_schema(path).names, *partition}
    return names


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {path}: {os.strerror(error.errno)}.") from None
        reason = str(error).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        raise InputError(f"{path} is cut short, damaged or not Parquet ({reason}). Replace or remove it.") from None


def _stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=32)
def _footer(file: File) -> pq.FileMetaData:
    return pq.read_metadata(file.path)


def _sample(path: Path, footer_bytes: int) -> bytes:
    """The first and last rows and the footer, which has the size and the range of every column of every group."""
    with path.open("rb") as file:
        start = file.read(_SAMPLED_BYTES)
        file.seek(max(0, path.stat().st_size - footer_bytes - _SAMPLED_BYTES))
        return start + file.read()


class _Leaf(NamedTuple):
    """Parquet stores each innermost field of a column as a column of its own."""

    number: int
    column: str
    kind: pa.DataType
    nested: bool

    @property
    def is_text(self) -> bool:
        return plain_type(self.kind) in (pa.large_string(), pa.large_binary())

    def decoded_bytes(self, group: pq.RowGroupMetaData) -> int:
        values: int = group.column(self.number).num_values if self.nested else group.num_rows
        offsets: int = 8 * group.num_rows * self.nested
        if self.is_text:
            return offsets + 8 * values + int(group.column(self.number).total_uncompressed_size)
        return offsets + values * (1 if types.is_null(self.kind) else max(1, int(self.kind.bit_width) // 8))


def _text_bytes_per_row(file: File, leaves: Sequence[_Leaf]) -> float:
    """Measures text on the first rows. Repeated text is stored once, so the footer's size can be far too small."""
    footer = _footer(file)
    first = next(group for group in map(footer.row_group, range(footer.num_row_groups)) if group.num_rows)
    text = [leaf for leaf in leaves if leaf.is_text]
    if not any(first.column(leaf.number).has_dictionary_page for leaf in text):
        return 0
    stored = sum(leaf.decoded_bytes(first) for leaf in text)
    rows = max(1, min(_MEASURED_ROWS, _BUFFER_BYTES * first.num_rows // stored))
    with pq.ParquetFile(file.path, metadata=footer, pre_buffer=False, buffer_size=_BUFFER_BYTES) as reader:
        batch = next(reader.iter_batches(rows, columns=list({leaf.column for leaf in text}), use_threads=False))
    plain = (column.dictionary_decode() if types.is_dictionary(column.type) else column for column in batch.columns)
    return float(sum(column.nbytes for column in plain) / len(batch))


def _leaves(schema: pa.Schema) -> list[_Leaf]:
    def innermost(kind: pa.DataType) -> list[pa.DataType]:
        kind = getattr(kind, "storage_type", kind)
        inner = [leaf for number in range(kind.num_fields) for leaf in innermost(kind.field(number).type)]
        return inner or [kind.value_type if types.is_dictionary(kind) else kind]

    found = [(field, leaf) for field in schema for leaf in innermost(field.type)]
    return [_Leaf(number, field.name, leaf, leaf != field.type) for number, (field, leaf) in enumerate(found)]
