"""One Parquet file, decoded into the types that all the files share."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rampup.buckets import Object, ObjectReader
from rampup.errors import InputError
from rampup.loader.parquet.int96 import as_written

_BUFFER_BYTES = 2**16  # For each column that is being read. Larger pages pass it by, which saves a copy.
_REQUEST_BYTES = 2**20  # in its place, where each read is a request


@dataclass(frozen=True, eq=False)
class File:
    path: Path
    stamp: tuple[int, int | str]  # size, and time of change or version, when it was opened
    partition: dict[str, Any]
    source: Object | None = None  # if it lies in a bucket
    footer: bytes = b""  # likewise, to save a request each time


def stamp(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns


@lru_cache(maxsize=32)
def footer_of(file: File) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(file.footer) if file.source else file.path)


@contextmanager
def naming(path: Path) -> Iterator[None]:
    """Turns Arrow's and the system's errors into ones that name the file."""
    try:
        yield
    except MemoryError:
        raise
    except (OSError, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(f"Cannot read {path}: {os.strerror(error.errno)}.") from None
        reason = str(error).strip().splitlines()[0].partition(". ")[0].rstrip(".")
        raise InputError(f"{path} is cut short, damaged or not Parquet ({reason}). Replace or remove it.") from None


class Decoder:
    """An open file. Opening takes time for each of its columns, so one decoder serves all the bands of a group."""

    def __init__(self, file: File, fetched: dict[int, bytes] | None = None) -> None:
        self._file, self._fetched = file, fetched
        with naming(file.path):
            if not file.source and stamp(file.path) != file.stamp:
                raise InputError(f"{file.path} has changed since it was opened. Start again once it is complete.")
            self._reader = self._open(int96_unit="us")
            self._stored = set(self._reader.schema_arrow.names)

    def parts(self, group: int, rows: int, schema: pa.Schema) -> Iterator[pa.Table]:
        """A row group's columns of `schema`, in parts of `rows` rows but for the last."""
        held = pa.Table.from_batches([], schema)
        for stored in self.as_stored(group, rows, [name for name in schema.names if name in self._stored]):
            part = self._conformed(stored, schema)
            held = pa.concat_tables([held, part]) if len(held) else part
            if len(held) >= rows:
                yield held.slice(0, rows)
                held = held.slice(rows)
        if len(held):
            yield held

    def as_stored(self, group: int, rows: int, names: Sequence[str]) -> Iterator[pa.Table]:
        """Parts of up to `rows` rows, in the file's own types."""
        with naming(self._file.path):
            times = [name for name in names if name in self.int96_columns]
            in_nanos = self._nano_reader.iter_batches(rows, [group], times, use_threads=False) if times else iter(())
            for batch in self._reader.iter_batches(rows, [group], names, use_threads=False):
                table = pa.Table.from_batches([batch])
                nanos: Any = next(in_nanos, None)
                for name in times:
                    exact = as_written(batch[name], nanos[name])
                    if exact is None:
                        raise self._misfit(name, "it has both far dates and nanoseconds, which no 64-bit time holds")
                    table = table.set_column(table.schema.get_field_index(name), name, exact)
                yield table

    @cached_property
    def int96_columns(self) -> set[str]:
        """Those whose type follows the unit in which INT96 is read."""
        footer = footer_of(self._file)
        if all(column.physical_type != "INT96" for column in footer.schema):
            return set()
        both = zip(self._reader.schema_arrow, self._nano_reader.schema_arrow, strict=True)
        return {micros.name for micros, nanos in both if micros.type != nanos.type}

    @cached_property
    def _nano_reader(self) -> pq.ParquetFile:
        return self._open(int96_unit="ns")

    def _open(self, int96_unit: str) -> pq.ParquetFile:
        source = self._file.source
        return pq.ParquetFile(
            ObjectReader(source, self._fetched) if source else self._file.path,
            metadata=footer_of(self._file),
            pre_buffer=False,
            buffer_size=_REQUEST_BYTES if source and not self._fetched else _BUFFER_BYTES,
            page_checksum_verification=True,
            coerce_int96_timestamp_unit=int96_unit,
        )

    def _conformed(self, table: pa.Table, schema: pa.Schema) -> pa.Table:
        if table.schema == schema:
            return table
        columns = []
        for field in schema:
            if field.name in self._stored:
                column = table[field.name]
            else:
                column = pa.repeat(self._file.partition.get(field.name, pa.scalar(None, field.type)), len(table))
            try:
                columns.append(column if column.type == field.type else column.cast(field.type))
            except pa.ArrowException as error:
                problem = f"it does not fit the {field.type} that the rest of the data calls for ({error})"
                raise self._misfit(field.name, problem) from None
        return pa.Table.from_arrays(columns, schema=schema)

    def _misfit(self, name: str, problem: str) -> InputError:
        return InputError(
            f"Column {name!r} of {self._file.path} cannot be read as it was written: {problem}. Rewrite the files with "
            "one type that holds it, or leave it out with columns=."
        )
