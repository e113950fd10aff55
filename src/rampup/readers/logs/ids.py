"""Users and items under the ids that they have in the user's own files."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.readers.entries import Entry
from rampup.readers.logs.roles import LogOptions, names_user
from rampup.readers.options import TableOptions
from rampup.readers.tables.raw import Column, Head
from rampup.readers.tables.sql import database
from rampup.readers.tables.table import read_table

Texts = NDArray[np.object_]

UNKNOWN = -1

_WHOLE_LINES = "\x1f"  # a separator that no id holds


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

    def known(names: Sequence[str]) -> int:
        return sum(names_user(name, options) for name in names)

    def choose(head: Head) -> dict[str, Column]:
        places = [place for place, name in enumerate(head.names) if names_user(name, options)]
        if len(places) != 1 and len(head.names) > 1:
            raise InputError(
                f"{path}: which column holds the users? Head it `user`, or list just the ids, one on a line."
            )
        return {"user": Column("id", (*places, 0)[:1])}

    reading = TableOptions(
        encoding=options.encoding, quote=options.quote, separator=_WHOLE_LINES if _is_list(path, options) else None
    )
    with tempfile.TemporaryDirectory(prefix="rampup-") as work, database(Path(work)) as db:
        read_table(db, [Entry.of(path)], reading, known, choose, Path(work))
        kept = "fault IS NULL" if reading.separator else "fault IS DISTINCT FROM 'repeated header'"
        users = db.sql(f"""SELECT coalesce("user", '') FROM clean WHERE {kept} ORDER BY number""").fetchall()
    if not users:
        raise InputError(f"{path} lists no users. Check what wrote it.")
    return np.array([user for (user,) in users], object)


def _is_list(path: Path, options: LogOptions) -> bool:
    """If the first line has one field, the others may hold any character."""
    if is_parquet(path):
        return False
    with Entry.of(path).text(options.encoding) as text:
        first = text.read(2**12).lstrip().partition("\n")[0]
    return not re.search(r'[\t,;|]|^[\[{]\s*("|\{|$)', first)
