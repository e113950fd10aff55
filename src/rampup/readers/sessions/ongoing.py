"""Sessions whose next click is to be predicted, in the numbering of the days that a model was trained on."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from rampup.errors import InputError
from rampup.loader.arrow import from_arrow
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.loader.ragged import Ragged
from rampup.readers.logs.ids import numbers_of, read_ids
from rampup.readers.logs.prepared import Manifest
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import LogOptions
from rampup.readers.sessions.columns import SessionColumns
from rampup.readers.sessions.cutting import MANIFEST, Sessions
from rampup.readers.tables.files import find_entries

_NO_LIMIT = 2**31
_NEW = 2**31 - 1  # an id that training has not seen. 0 would be padding.


def ongoing_sessions(
    places: Sequence[Path], days: Path, columns: SessionColumns, reading: LogOptions, own: bool
) -> dict[str, Any]:
    """From files like those of the days, or from a raw log. They are the days' `own`, or new.

    Each session gets a copy of its last click at its end, to stand for the one that is asked for.
    """
    tables = [each.found.path for each in find_entries(places) if not each.member and is_parquet(each.found.path)]
    if tables and columns.items in (files := ParquetFiles(tables)).schema.names:
        table = pa.concat_tables(files.tables())
        if lacking := [name for name in columns.names if name not in table.schema.names]:
            raise InputError(f"{places[0]} has no column {lacking[0]!r}, which the model was trained with. Add it.")
        offsets, values = columns.clicks(from_arrow(table.select(columns.names), {}), _NO_LIMIT)
        ids = table["session_id"].to_numpy() if "session_id" in table.schema.names else np.arange(len(table))
        if own and (days / "_sessions.parquet").exists():
            ids = read_ids(days / "_sessions.parquet")[ids]
    elif (days / MANIFEST).exists():
        ids, offsets, values = _from_log(places, days, columns, reading)
    else:
        raise InputError(f"{places[0]} must be Parquet with the lists {', '.join(columns.names)}, as the days are.")
    ends = offsets[1:][filled := np.diff(offsets) > 0]
    longer = offsets + np.append(0, filled.cumsum())
    lists = {name: Ragged(np.insert(each, ends, each[ends - 1]), longer) for name, each in values.items()}
    return {**lists, "session": ids}


def _from_log(places: Sequence[Path], days: Path, columns: SessionColumns, reading: LogOptions) -> tuple[Any, Any, Any]:
    """One row for each session, or if the log has none for each user, in the order of their first clicks."""
    about = Sessions.read(days / MANIFEST)
    named = {
        kind: ",".join(raw for role, raw in about.log.columns.items() if role.startswith(kind)) or None
        for kind in ("categorical", "continuous")
    }
    log = prepare(places, reading.model_copy(update=named), spare="user")
    manifest = Manifest.read(log.manifest)
    who, when = "session" if manifest.sessions else "user", "time" if "time" in manifest.columns else "position"
    table = pa.concat_tables(ParquetFiles([log.path]).tables())
    distinct, first, groups = np.unique(table[who].to_numpy(), return_index=True, return_inverse=True)
    rows = first.argsort().argsort()[groups]
    order, items = np.lexsort((table[when].to_numpy(), rows)), table["item"].to_numpy()
    if not about.keep_repeats:
        order = order[(np.diff(rows[order], prepend=-1) != 0) | (np.diff(items[order], prepend=-1) != 0)]
    found = {columns.items: numbers_of(read_ids(log.id_map("item")), read_ids(days / "_items.parquet"))[items]}
    for role in manifest.features:
        for name in {f"{role}-list", f"{role.partition('_')[2]}-list"} & {*columns.names}:
            given, numbered = table[role].to_numpy(), name not in columns.continuous
            found[name] = numbers_of(given, read_ids(days / f"_{role}.parquet")) if numbered else given
    values = {
        name: each[order] if name in columns.continuous else np.where(each > 0, each, _NEW)[order]
        for name, each in found.items()
    }
    return read_ids(log.id_map(who))[distinct[first.argsort()]], np.append(0, np.bincount(rows[order]).cumsum()), values
