"""Finding and writing `<day>/{train,valid,test}.parquet`."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.paths import is_hidden
from rampup.loader.randomness import hashes, key

SPLITS = ("train", "valid", "test")
ITEMS = "item_id-list"

_GROUP_ROWS = 8192


@dataclass(frozen=True)
class Day:
    name: str
    number: int  # The next day's is one higher.
    files: Mapping[str, Path]  # by split, those that exist


def holds_days(folder: Path) -> bool:
    return any(next(folder.glob(f"*/{split}.parquet"), None) for split in SPLITS) if folder.is_dir() else False


def find_days(folder: Path) -> list[Day]:
    """In order of time. A folder is named by a number, such as 178 or 0001, or by a date."""
    days = []
    for path in folder.iterdir():
        if path.is_dir() and not is_hidden(path.name):
            files = {split: file for split in SPLITS if (file := path / f"{split}.parquet").exists()}
            if (number := _number(path.name.rpartition("=")[2])) is not None:
                if not files and (other := next(path.glob("[!._]*"), None)):
                    raise InputError(f"{path} has {other.name}, but no train, valid or test.parquet. Rename it.")
                days.append(Day(path.name, number, files))
            elif files:
                raise InputError(f"{path} is not named after a day. Name it by a number or as in 2024-01-31.")
    days.sort(key=lambda day: day.number)
    for before, after in pairwise(days):
        if before.number == after.number:
            raise InputError(f"In {folder}, {before.name} and {after.name} are the same day. Keep one.")
    return days


def _number(name: str) -> int | None:
    try:
        return date.fromisoformat(name).toordinal()
    except ValueError:
        return int(name) if re.fullmatch(r"[0-9]+", name) else None


def write_day(folder: Path, sessions: NDArray[Any], columns: Mapping[str, NDArray[Any]]) -> None:
    """From one entry for each click, sorted by session. A hash of the session sends a tenth to each held-out file."""
    offsets = np.flatnonzero(np.diff(sessions, prepend=-1, append=-1)).astype(np.int32)
    lists = {name: pa.ListArray.from_arrays(offsets, values) for name, values in columns.items()}
    table = pa.table({"session_id": sessions[offsets[:-1]], **lists})
    lots = hashes(sessions[offsets[:-1]], key("split")) % 10
    folder.mkdir()
    for split, chosen in zip(SPLITS, (lots < 8, lots == 8, lots == 9), strict=True):
        pq.write_table(table.filter(chosen), folder / f"{split}.parquet", row_group_size=_GROUP_ROWS)
