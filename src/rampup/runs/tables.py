"""Rows written as Parquet, JSON Lines or CSV, a part at a time."""

import base64
import csv
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.runs.files import replacing

ENDINGS = (".parquet", ".jsonl", ".csv")

_GROUP_BYTES = 2**26


def write_table(path: Path, batches: Iterable[Mapping[str, NDArray[Any]]]) -> list[str]:
    """In the form that the path's ending names. Returns the columns' names."""
    try:
        tables: Iterator[pa.Table] = (
            pa.table({name: _array(column) for name, column in batch.items()}) for batch in batches
        )
        tables = _grouped(tables) if path.suffix == ".parquet" else tables
        first = next(tables)
        with replacing(path) as partial:
            write = {".parquet": _parquet, ".jsonl": _json_lines, ".csv": _csv}[path.suffix]
            write(partial, first.schema, chain([first], tables))
    except pa.ArrowException as error:
        raise InputError(f"The predictions do not make a table: {error}. Keep each column to one type.") from None
    return list(first.schema.names)


def files_beside(table: Path) -> Path:
    """The folder for those predictions that are files."""
    return table.with_name(f"{table.stem}-files")


def inert(cell: object) -> object:
    """A spreadsheet would run such text as a formula."""
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[-=+@]|[\t\r]", cell) else cell


def _array(column: NDArray[Any]) -> pa.Array:
    if column.ndim == 1:
        return pa.array(column.tolist() if column.dtype == object else column)
    values = _array(column.reshape(len(column) * column.shape[1], *column.shape[2:]))
    return pa.ListArray.from_arrays([row * column.shape[1] for row in range(len(column) + 1)], values)


def _grouped(tables: Iterable[pa.Table]) -> Iterator[pa.Table]:
    """A small batch may have only empty lists, whose type the others then give."""
    held, size = [], 0
    for table in tables:
        held.append(table)
        if (size := size + table.nbytes + 2**12) > _GROUP_BYTES:
            yield pa.concat_tables(held, promote_options="permissive")
            held, size = [], 0
    if held:
        yield pa.concat_tables(held, promote_options="permissive")


def _parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with pq.ParquetWriter(path, schema) as writer:
        for table in tables:
            writer.write_table(table.cast(schema))


def _json_lines(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("w", encoding="utf-8") as file:
        file.writelines(f"{_json(row)}\n" for row in _rows(tables))


def _csv(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        (writer := csv.writer(file)).writerow(map(inert, schema.names))
        for row in _rows(tables):
            writer.writerow(_json(cell) if isinstance(cell, list | dict) else inert(cell) for cell in row.values())


def _rows(tables: Iterable[pa.Table]) -> Iterator[dict[str, Any]]:
    return (_plain(row) for table in tables for row in table.to_pylist())


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(each) for name, each in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
