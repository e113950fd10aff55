"""From what `--data` names to days that have been read through once and found sound."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles
from rampup.readers.logs.roles import USUAL_FEATURES, LogOptions
from rampup.readers.sessions.columns import SessionColumns, choose_columns
from rampup.readers.sessions.cutting import MANIFEST, SessionOptions, Sessions, prepare_sessions
from rampup.readers.sessions.days import SPLITS, Day, find_days, holds_days
from rampup.readers.sessions.protocols import with_sessions
from rampup.readers.sessions.schema import find_schema, read_schema
from rampup.readers.tables.raw import dropped_text

_FILES = [f"{split}.parquet" for split in SPLITS]
_APPLY_TO_DAYS = {"item_column", "max_length", *USUAL_FEATURES}


@dataclass(frozen=True)
class Opened:
    folder: Path
    days: list[Day]  # those that have sessions
    sessions: dict[Path, int]  # of two clicks or more, by file
    columns: SessionColumns
    remarks: str  # on how it was read


def open_days(path: Path, reading: LogOptions, cutting: SessionOptions, schema: str | None) -> Opened:
    """Opens folders of days and counts their sessions. A log is cut into such folders first."""
    if holds_days(path):
        given = reading.model_dump(exclude_defaults=True) | cutting.model_dump(exclude_defaults=True)
        if idle := sorted(given.keys() - _APPLY_TO_DAYS):
            raise InputError(f"The data is in sessions already, so {idle[0]} does not apply. Leave it out.")
    elif any((path / name).exists() for name in _FILES) or (path.name in _FILES and holds_days(path.parent.parent)):
        raise InputError(f"{path} is of one day. Give the folder that holds all the days.")
    else:
        path, reading = prepare_sessions([path], reading, cutting), LogOptions()
    days = find_days(path)
    files = [file for day in days for file in day.files.values()]
    opened = (ParquetFiles([file], allow_empty=True) for file in files)
    first = next((each for each in opened if each.rows), None)
    if first is None:
        raise InputError(f"Every day in {path} is empty. Check what wrote the data.")
    schema_file = find_schema(path) if schema is None else expanded(schema)
    features = read_schema(schema_file) if schema_file and schema != "none" else []
    columns = choose_columns(first.schema, features, reading, str(first.files[0].path))
    sessions = {file: _count_sessions(file, columns, cutting.max_length) for file in files}
    used = with_sessions(days, sessions)
    short = sum(ParquetFiles([file], allow_empty=True).rows - count for file, count in sessions.items())
    remarks = _remarks(path, columns, days, used) + dropped_text(
        {"of under two clicks": short} if short else {}, "session"
    )
    return Opened(path, used, sessions, columns, "; ".join(remarks))


def _count_sessions(file: Path, columns: SessionColumns, max_length: int) -> int:
    return sum(int((np.diff(clicks.offsets) > 1).sum()) for clicks in columns.read(file, max_length))


def _remarks(path: Path, columns: SessionColumns, days: list[Day], used: list[Day]) -> list[str]:
    remarks = [f"items in {columns.items}"]
    if (path / MANIFEST).exists():
        log = (about := Sessions.read(path / MANIFEST)).log
        remarks = [f"item = {log.columns['item']}, time = {log.columns['time']}, sessions by {about.cut_by}"]
        remarks += [*log.losses, *dropped_text(about.filtered, "click")]
    names = {"side features": columns.names[1:], "unused": columns.unused}
    remarks += [f"{what}: {', '.join(each)}" for what, each in names.items() if each]
    counts = {"empty": len(days) - len(used), "missing": days[-1].number - days[0].number + 1 - len(days)}
    return remarks + [f"{count:,} {what} day(s)" for what, count in counts.items() if count]
