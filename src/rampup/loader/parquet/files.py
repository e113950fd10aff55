"""Many Parquet files as one list of row groups."""

import hashlib
import re
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import types

from rampup.buckets import Address, in_parallel
from rampup.errors import InputError
from rampup.loader.arrow import plain_type
from rampup.loader.parquet.decoding import Decoder, File, footer_of, naming, stamp
from rampup.loader.parquet.fetching import Chunks, ReadAhead, read_ends
from rampup.loader.parquet.schemas import common_schema, innermost, partition_types, partition_values
from rampup.loader.paths import Found, PathLike, find_in_place

MAX_COLUMNS = 10_000  # Five times the widest tables that users bring.

_MAGIC = b"PAR1"
_ENDINGS = (".parquet", ".parq", ".pq", ".pqt")
_VAGUE_ENDING = re.compile(r"|\.(snappy|gzip|gz|zstd|zst|brotli|lz4|\d+)")
_MEASURED_FILES, _MEASURED_ROWS, _MEASURED_BYTES = 32, 256, 2**20  # at most, for the size of text. All are guesses.
_SAMPLED_BYTES = 2**16  # at each end of a file, for the fingerprint
_INT96_ROWS = 4096  # Times are in nanoseconds if one of a file's first so many needs it, and else in microseconds.
_BAND_COLUMNS = 16  # Each column that is being decoded holds up to 3 MB of pages.
_BAND_BYTES = 2**21  # So little at a time stays in the cache until it is stored.


class Group(NamedTuple):
    file: File
    number: int  # within the file
    first: int  # the number of its first row among all files' rows
    rows: int
    bytes: int  # of the chosen columns once decoded, estimated
    chunks: Chunks | None = None  # if it lies in a bucket


class ParquetFiles:
    """Lists the files' row groups. It reads every footer, so a file that is cut short or does not fit shows at once."""

    def __init__(
        self,
        places: Sequence[PathLike],
        columns: Sequence[str] | None = None,
        optional: Sequence[str] = (),
        allow_empty: bool = False,
        ahead_bytes: int = 2**28,
    ) -> None:
        found = find_in_place(places, is_parquet, "Parquet files")
        self.files: list[File] = []
        self.groups: list[Group] = []
        self.rows = 0
        self.read_ahead = ReadAhead(ahead_bytes)
        schemas: dict[pa.Schema, Path] = {}
        digest = hashlib.blake2b(digest_size=8)
        text_bytes, measured_at = 0.0, -len(found)
        chosen, key_types = None if columns is None else set(columns), partition_types(found)
        for file, sample in _opened(found):
            path, partition = file.path, file.partition
            with naming(path):
                self.files.append(file)
                footer = footer_of(file)
                if footer.num_columns > MAX_COLUMNS:
                    raise InputError(
                        f"{path} has {footer.num_columns:,} columns, and the limit is {MAX_COLUMNS:,}. Store columns "
                        "of one kind together, as one column of lists."
                    )
                digest.update(sample + repr(partition).encode())
                if not footer.num_rows:  # Writers often give an empty file no types at all.
                    continue
                stored = _stored_schema(file, chosen)
                leaves = [leaf for leaf in _leaves(stored) if chosen is None or leaf.column in chosen]
                if len(self.files) - measured_at >= len(found) / _MEASURED_FILES:
                    text_bytes, measured_at = _text_bytes_per_row(file, leaves), len(self.files)
            added = [(name, key_types[name]) for name in partition if name not in stored.names]
            schemas.setdefault(pa.schema([*stored, *added]), path)
            self._add_groups(file, leaves, text_bytes, len(added))
        if not schemas and not allow_empty:
            first = found[0].path
            which = f"{first} has" if len(found) == 1 else f"All {len(found):,} files, from {first} on, have"
            raise InputError(f"{which} no rows. Check what wrote the data.")
        self.schema = common_schema(schemas, columns, optional)
        fields = list(self.schema)
        self.bands = [
            pa.schema(fields[start : start + _BAND_COLUMNS]) for start in range(0, len(fields), _BAND_COLUMNS)
        ]
        self.bytes = sum(group.bytes for group in self.groups)
        self.fingerprint = digest.hexdigest()
        self.has_objects = any(file.source for file in self.files)

    def _add_groups(self, file: File, leaves: Sequence["_Leaf"], text_per_row: float, added_columns: int) -> None:
        footer = footer_of(file)
        for number, group in enumerate(map(footer.row_group, range(footer.num_row_groups))):
            if rows := group.num_rows:
                text = max(sum(leaf.decoded_bytes(group) for leaf in leaves if leaf.is_text), rows * text_per_row)
                rest = sum(leaf.decoded_bytes(group) for leaf in leaves if not leaf.is_text)
                size = int(text + rest) + 8 * rows * (1 + added_columns)
                chunks = Chunks.of(file.source, group, (leaf.number for leaf in leaves)) if file.source else None
                self.groups.append(Group(file, number, self.rows, rows, size, chunks))
                self.rows += rows

    def tables(self, groups: Sequence[Group] | None = None, most_bytes: int = 2**25) -> Iterator[pa.Table]:
        """The rows of some groups, by default all, in parts of about `most_bytes` or less."""
        self.expect(groups or self.groups)
        for group in groups or self.groups:
            rows = max(1, min(group.rows, most_bytes * group.rows // group.bytes))
            yield from self._decoder(group).parts(group.number, rows, self.schema)

    def by_band(self, group: Group, multiple: int = 1) -> Iterator[Iterator[pa.Table]]:
        """For each of `bands` in turn, its parts of a group. They have a `multiple` of rows, but for the last.

        With a few columns at a time, neither the memory nor the number of parts grows with the width of the table.
        """
        fitting = min(group.rows, len(self.bands) * _BAND_BYTES * group.rows // group.bytes)
        decoder, rows = self._decoder(group), max(1, fitting // multiple) * multiple
        return (decoder.parts(group.number, rows, band) for band in self.bands)

    def band_tables(self) -> Iterator[pa.Table]:
        """The parts of every band of every group."""
        self.expect(self.groups)
        return (table for group in self.groups for parts in self.by_band(group) for table in parts)

    def expect(self, groups: Iterable[Group]) -> None:
        """Has those that lie in a bucket fetched, in this order, while others are decoded."""
        self.read_ahead.expect([group.chunks for group in groups if group.chunks])

    def _decoder(self, group: Group) -> Decoder:
        return Decoder(group.file, self.read_ahead.take(group.chunks) if group.chunks else None)

    def statistics(self, group: Group, names: Container[str]) -> dict[str, Any]:
        """The footer's statistics of those of these columns that are not nested and have any."""
        footer = footer_of(group.file)
        chunks = map(footer.row_group(group.number).column, range(footer.num_columns))
        chosen = (chunk for chunk in chunks if chunk.path_in_schema in names)
        return {chunk.path_in_schema: chunk.statistics for chunk in chosen if chunk.statistics}


def is_parquet(path: Path) -> bool:
    """Tells Parquet by its ending, or by its first bytes if it has none, as Hive's files, or a compression's."""
    if not _VAGUE_ENDING.fullmatch(path.suffix.lower()):
        return path.suffix.lower() in _ENDINGS
    with path.open("rb") as file:
        return file.read(len(_MAGIC)) == _MAGIC


def column_names(place: PathLike) -> set[str]:
    """Lists the columns that any of the files has, whether or not their types agree."""
    found, names = find_in_place([place], is_parquet, "Parquet files"), set()
    for file, _ in _opened(found):
        with naming(file.path):
            names |= {*footer_of(file).schema.to_arrow_schema().names, *file.partition}
    return names


def _opened(found: Sequence[Found]) -> Iterator[tuple[File, bytes]]:
    """Gives each file with a sample: its first and last rows, and its footer, which has every column's range."""
    addresses = [path for path, _ in found if isinstance(path, Address)]
    fetched = in_parallel(partial(read_ends, sampled=_SAMPLED_BYTES), addresses)
    for (path, _), partition in zip(found, partition_values(found), strict=True):
        with naming(path):
            if isinstance(path, Address):
                source, head, tail, footer = next(fetched)
                file = File(path, (source.size, source.version), partition, source, footer)
                sample = head + tail[-footer_of(file).serialized_size - _SAMPLED_BYTES :]
            else:
                file = File(path, stamp(path), partition)
                sample = _sample(path, footer_of(file).serialized_size)
        yield file, sample


def _first_group(file: File) -> int:
    footer = footer_of(file)
    return next(number for number in range(footer.num_row_groups) if footer.row_group(number).num_rows)


def _stored_schema(file: File, chosen: Container[str] | None) -> pa.Schema:
    """A file's own types. INT96 has no unit, so its first rows choose one."""
    schema = footer_of(file).schema
    if all(column.physical_type != "INT96" for column in schema):
        return schema.to_arrow_schema()
    decoder = Decoder(file)
    times = [name for name in decoder.int96_columns if chosen is None or name in chosen]
    first_rows = next(decoder.as_stored(_first_group(file), _INT96_ROWS, times))
    fields = {field.name: field for field in first_rows.schema}
    return pa.schema(fields.get(field.name, field) for field in schema.to_arrow_schema())


def _sample(path: Path, footer_bytes: int) -> bytes:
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
    first = footer_of(file).row_group(_first_group(file))
    text = [leaf for leaf in leaves if leaf.is_text]
    if not any(first.column(leaf.number).has_dictionary_page for leaf in text):
        return 0
    stored = sum(leaf.decoded_bytes(first) for leaf in text)
    rows = max(1, min(_MEASURED_ROWS, _MEASURED_BYTES * first.num_rows // stored))
    decoder, size = Decoder(file), 0
    for name in {leaf.column for leaf in text}:
        table = next(decoder.as_stored(_first_group(file), rows, [name]))
        for column in table.to_batches()[0].columns:
            size += (column.dictionary_decode() if types.is_dictionary(column.type) else column).nbytes
    return size / len(table)


def _leaves(schema: pa.Schema) -> list[_Leaf]:
    found = [(field, leaf) for field in schema for leaf in innermost(field.type)]
    return [_Leaf(number, field.name, leaf, leaf != field.type) for number, (field, leaf) in enumerate(found)]
