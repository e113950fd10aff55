"""Users and items under the ids that they have in the user's own files."""

import re
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.readers.logs.dialect import records
from rampup.readers.logs.entries import Entry
from rampup.readers.logs.roles import LogOptions, names_user

Texts = NDArray[np.object_]

UNKNOWN = -1


def read_ids(id_map: Path) -> Texts:
    """By their numbers. A map that numbers from 1 has None in place 0."""
    table = pa.concat_tables(ParquetFiles([id_map]).tables())
    numbers = table.column(0).to_numpy()
    ids = np.full(numbers.max() + 1, None, object)
    ids[numbers] = table["id"].to_numpy()
    return ids


def numbers_of(wanted: Texts, ids: Texts) -> NDArray[np.int64]:
    numbers = {each: number for number, each in enumerate(ids)}
    return np.array([numbers.get(each, UNKNOWN) for each in wanted], np.int64)


def read_users(path: Path, options: LogOptions) -> Texts:
    """From a list with one id on each line, or from the user column of a table."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give one that lists users.")
    if is_parquet(path):
        names = ParquetFiles([path]).schema.names
        column = [names[_user_column(path, names, options) or 0]]
        users = [each for table in ParquetFiles([path], column).tables() for each in table.column(0).to_pylist()]
    else:
        with Entry.of(path).text() as text:
            lines = text.readlines()
        first = next((line for line in lines if line.strip()), "")
        rows = [fields for _, fields in records(lines, max("\t;|,", key=first.count), options.quote)]
        place = _user_column(path, rows[0], options) if rows else None
        users = [fields[place or 0] if len(fields) > (place or 0) else "" for fields in rows[place is not None :]]
    if not users:
        raise InputError(f"{path} lists no users. Check what wrote it.")
    return np.array([re.sub(r"^(-?\d+)[.,]0+$", r"\1", str(each).strip()) for each in users], object)


def _user_column(path: Path, names: list[str], options: LogOptions) -> int | None:
    """None for a single column that has no such name."""
    places = [place for place, name in enumerate(names) if names_user(name, options)]
    if len(places) != 1 and len(names) > 1:
        raise InputError(f"{path}: which column holds the users? Head it `user`, or list just the ids, one on a line.")
    return places[0] if places else None
