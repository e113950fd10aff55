"""A click log to sessions, one folder for each day."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from rampup.disk import expanded
from rampup.durations import parse_duration
from rampup.errors import InputError
from rampup.loader.paths import PathLike
from rampup.readers.cache import cache_entry, content_digest
from rampup.readers.logs.prepared import Manifest, Prepared
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import USUAL_FEATURES, LogOptions
from rampup.readers.sessions.days import ITEMS, write_day
from rampup.readers.sessions.schema import write_schema
from rampup.readers.tables.sql import Database, copy_to, database, from_file
from rampup.runs.files import Stored

MANIFEST = "_sessions.json"

_REVISION = 2  # Raise it when the same log would be cut differently, so that the cache is not used.
_USUAL_GAP = "30m"


class SessionOptions(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    session_gap: str | None = None
    min_length: Annotated[int, Field(ge=2)] = 2
    max_length: Annotated[int, Field(ge=2)] = 20
    keep_repeats: bool = False


class Sessions(Stored):
    """The manifest of a folder of days."""

    log: Manifest
    cut_by: str
    keep_repeats: bool
    sessions: int
    clicks: int
    days: int
    filtered: dict[str, int]  # clicks, by reason


def prepare_sessions(places: Sequence[PathLike], reading: LogOptions, options: SessionOptions) -> Path:
    """The log may be raw or prepared. Of a raw one, the usual side features are kept unless others are named."""
    if options.min_length > options.max_length:
        raise InputError(f"min_length={options.min_length} is over max_length={options.max_length}. Change one.")
    if options.session_gap and not options.session_gap.strip()[-1:].isalpha():
        raise InputError(f"session_gap={options.session_gap} has no unit. Write it like 90s, 30m or 2h.")
    gap = options.session_gap and parse_duration(options.session_gap, "session_gap")
    if not Prepared(expanded(places[0])).manifest.is_file():
        reading = reading.model_copy(update={kind: getattr(reading, kind) or "auto" for kind in USUAL_FEATURES})
    log = prepare(places, reading, spare="session" if gap else "user")
    manifest = Manifest.read(log.manifest)
    if "time" not in manifest.columns or not log.interactions.exists():
        lacking = "is shuffled, which loses the order of clicks" if "time" in manifest.columns else "has no times"
        raise InputError(f"{places[0]} {lacking}, so it cannot be cut into days. Give the raw log, with a time_column.")
    content = [content_digest(path) for path in sorted(log.path.glob("[!.]*.*")) if path.is_file()]

    def make(folder: Path) -> None:
        with database(folder.parent) as db:
            _build(db, log, manifest, options, float(gap or 0), folder)

    return cache_entry("sessions", (_REVISION, content, options), make)


def _build(db: Database, log: Prepared, manifest: Manifest, options: SessionOptions, gap: float, out: Path) -> None:
    cut_by = _mark_clicks(db, log, manifest, options, gap)
    filtered = dict(
        db.sql("SELECT fault, count(*) FROM clicks WHERE fault NOTNULL GROUP BY 1 ORDER BY 2 DESC").fetchall()
    )
    if sum(filtered.values()) == manifest.rows:
        raise InputError(f"Cut by {cut_by}, no session has {options.min_length} different items in a row. Check that.")
    chosen, largest, continuous = {ITEMS: "item + 1"}, {ITEMS: manifest.items}, []
    copy_to(
        db, f"SELECT item + 1 AS item, id FROM {from_file('read_parquet', log.id_map('item'))}", out / "_items.parquet"
    )
    joins = ""
    for role in manifest.features:
        kind, _, name = role.partition("_")
        column = f"{name}-list" if f"{name}-list" not in chosen else f"{role}-list"
        if kind == "continuous":
            chosen[column] = f"coalesce(\"{role}\", 'NaN')"
            continuous.append(column)
            continue
        values = f'(SELECT DISTINCT "{role}" AS id FROM clicks)'
        db.execute(
            f'CREATE TABLE "{role}s" AS SELECT (row_number() OVER (ORDER BY id))::INT AS number, id FROM {values}'
        )
        chosen[column], largest[column] = f'"{role}s".number', copy_to(db, f'FROM "{role}s"', out / f"_{role}.parquet")
        joins += f' JOIN "{role}s" ON "{role}s".id IS NOT DISTINCT FROM "{role}"'
    columns = ", ".join(f'{expression} AS "{name}"' for name, expression in chosen.items())
    db.execute(
        f"CREATE TABLE kept AS SELECT day, visit, time, n, {columns} FROM clicks{joins} WHERE fault ISNULL ORDER BY day"
    )
    days = db.sql("SELECT day, count(DISTINCT visit), count(*) FROM kept GROUP BY day ORDER BY day").fetchall()
    for day, _, _ in days:
        found = db.execute("FROM kept WHERE day = ? ORDER BY visit, time, n", [day]).fetchnumpy()
        write_day(out / day.isoformat(), np.asarray(found["visit"]), {name: np.asarray(found[name]) for name in chosen})
    write_schema(out, largest, continuous, range(options.min_length, options.max_length + 1))
    if not gap and manifest.sessions:
        shutil.copyfile(log.id_map("session"), out / "_sessions.parquet")
    _, sessions, clicks = zip(*days, strict=True)
    about = Sessions(
        log=manifest,
        cut_by=cut_by,
        keep_repeats=options.keep_repeats,
        sessions=sum(sessions),
        clicks=sum(clicks),
        days=len(days),
        filtered=filtered,
    )
    about.write(out / MANIFEST)


def _mark_clicks(db: Database, log: Prepared, manifest: Manifest, options: SessionOptions, gap: float) -> str:
    """Makes the table `clicks`, with each one's session (`visit`), day, and reason to be left out. Returns the rule.

    A session belongs to the day of its last click, so no day holds a click from a later one.
    """
    rows = (
        f"SELECT *, file_row_number AS n FROM {from_file('read_parquet', log.interactions, 'file_row_number = true')}"
    )
    if manifest.sessions and not gap:
        cut_by, rows = manifest.columns["session"], f"SELECT *, session::BIGINT AS visit FROM ({rows})"
    else:
        who, gap = "user" if manifest.users else "session", gap or parse_duration(_USUAL_GAP, "")
        cut_by = f"{manifest.columns[who]} and gaps over {options.session_gap or _USUAL_GAP}"
        ones = f'(PARTITION BY "{who}" ORDER BY time, n)'
        rows = f"SELECT *, coalesce(epoch(time - lag(time) OVER {ones}) > {gap}, true) AS starts FROM ({rows})"
        rows = f'SELECT *, ("{who}"::BIGINT << 32) + (sum(starts::INT) OVER {ones})::BIGINT AS visit FROM ({rows})'
    repeated = (
        "false"
        if options.keep_repeats
        else "coalesce(item = lag(item) OVER (PARTITION BY visit ORDER BY time, n), false)"
    )
    features = "".join(f', "{role}"' for role in manifest.features)
    db.execute(f"CREATE TABLE marked AS SELECT visit, time, n, item, {repeated} AS repeated{features} FROM ({rows})")
    db.execute(
        f"""
        CREATE TABLE clicks AS
        SELECT *, CASE WHEN repeated THEN 'repeat of the click before'
                       WHEN length < {options.min_length} THEN 'in a session of under {options.min_length} items'
                       WHEN from_end > {options.max_length} THEN 'before the last {options.max_length} of its session'
                  END AS fault
        FROM (SELECT *, sum((NOT repeated)::INT) OVER (PARTITION BY visit ORDER BY time DESC, n DESC) AS from_end
              FROM marked)
        JOIN (SELECT visit, max(time)::DATE AS day, count(*) FILTER (NOT repeated) AS length FROM marked GROUP BY 1)
        USING (visit);
        DROP TABLE marked
        """
    )
    return cut_by
