"""A table of clicks to Parquet that a model can read, with its ids numbered and its splits made."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

from rampup.loader.parquet.schemas import partition_texts
from rampup.readers.cache import cache_entry, content_digest
from rampup.readers.clicks.columns import ClickColumns, ClickOptions, choose_layout, columns_of, known_names, names_of
from rampup.readers.entries import Entry, other_files, passed_over
from rampup.readers.options import TableOptions
from rampup.readers.splits import SPLITS, files_by_split, to_hold_out, too_few_rows
from rampup.readers.tables.files import find_entries
from rampup.readers.tables.raw import Column, Head, Raw
from rampup.readers.tables.sql import CELLS_AT_ONCE, Database, copy_to, database, from_file
from rampup.readers.tables.table import REVISION, read_table

_DATED = re.compile(r"day[_=]\d+.*|(?<!\d)(19|20)\d\d([-_/.]|/month=)?[01]?\d(?!\d{3}).*")  # from a path's date on
_IDS = "unnest(ids) AS id, generate_subscripts(ids, 1) - 1 AS category"


@dataclass(frozen=True)
class Clicks:
    """Its Parquet has `label`, `number_N` on a log scale, and `id_N`."""

    path: Path

    @property
    def layout(self) -> ClickColumns:
        return ClickColumns.read(self.path / "_clicks.json")

    @property
    def ids(self) -> Path:
        return self.path / "_ids.parquet"


def prepare_clicks(path: Path, options: ClickOptions) -> Clicks:
    entries = find_entries([path])
    splits = files_by_split(entries, lambda entry: entry.inner_path)
    to_hold_out(splits, path)
    remarks = passed_over(other_files([path], (entry.found.path for entry in entries)))
    split_of = {entry: split for split in SPLITS for entry in splits.get(split, ())}

    def make(folder: Path) -> None:
        with database(folder.parent) as db:
            raw, layout = _read(db, split_of, options, folder.parent)
            layout = _split(raw, split_of, layout, path).model_copy(update={"remarks": remarks})
            _number_ids(db, options, Clicks(folder))
            _write_splits(db, layout, Clicks(folder), path)

    key = REVISION, _content(entries), [split_of[entry] for entry in entries], remarks, options
    return Clicks(cache_entry("clicks", key, make))


def encode_clicks(path: Path, known: Clicks, options: TableOptions) -> Path:
    """New rows, in their order and with or without labels, by the ids of earlier ones. Every row is kept."""
    entries, layout = find_entries([path]), known.layout
    options = options.model_copy(update={"skip_bad_rows": False})

    def make(folder: Path) -> None:
        with database(folder.parent) as db:
            named = partial(known_names, wanted=[*layout.continuous, *layout.categorical])
            read_table(db, entries, options, named, partial(columns_of, layout=layout, labelled=False), folder.parent)
            rows = "FROM clean WHERE fault IS DISTINCT FROM 'repeated header'"
            db.execute(f"CREATE VIEW placed AS SELECT *, 'new' AS split {rows}")
            _write(db, layout, known, "new", folder)

    return cache_entry("clicks", (REVISION, _content(entries), known.path.name), make) / "new.parquet"


def _content(entries: Sequence[Entry]) -> list[object]:
    return [(content_digest(each.found.path), each.inner_path, partition_texts(each.found)) for each in entries]


def _read(db: Database, split_of: dict[Entry, str], options: ClickOptions, work: Path) -> tuple[Raw, ClickColumns]:
    """The first training file decides the layout."""
    layouts: list[ClickColumns] = []
    unlabelled = []

    def choose(head: Head) -> dict[str, Column]:
        if not layouts:
            layouts.append(choose_layout(head, options))
        if split_of[head.entry] == "test" and layouts[0].label.casefold() not in map(str.casefold, names_of(head)):
            unlabelled.append(head.entry.name)
            return {}
        return columns_of(head, layouts[0], labelled=True)

    named = partial(known_names, wanted=[options.label_column, options.continuous, options.categorical])
    raw = read_table(db, list(split_of), options, named, choose, work)
    return raw, layouts[0].model_copy(update={"unlabelled": unlabelled, "dropped": dict(+raw.dropped)})


def _split(raw: Raw, split_of: dict[Entry, str], layout: ClickColumns, where: Path) -> ClickColumns:
    """Makes the view `placed`, with each row's split. A split that is not given takes a tenth of the training rows."""
    given = [split_of[file.head.entry] for file in raw.files]
    lacking = to_hold_out(set(given), where)
    order, held_out = _order_in_time(raw, layout)
    place = f"row_number() OVER (ORDER BY {order or 'number'}) - 1"
    training = f"clean WHERE fault ISNULL AND {given}[file + 1] = 'train'"
    rows = f"SELECT number, {place} AS n, count(*) OVER () AS total FROM {training}"
    latest = f"{len(lacking)} - (total - 1 - n) // greatest(1, total // 10)"  # The last tenths count up from 1.
    spread = "(n + n // 7) % 10"  # The sevenths keep it out of step with a pattern in the rows.
    tenth = latest if order else spread
    held = f"SELECT number, {tenth} AS tenth FROM ({rows}) WHERE tenth BETWEEN 1 AND {len(lacking)}"
    raw.db.execute(f"CREATE TABLE held AS {held} ORDER BY number")
    split = f"coalesce(({lacking}::VARCHAR[])[tenth], {given}[file + 1])"
    raw.db.execute(
        f"CREATE VIEW placed AS SELECT *, {split} AS split FROM clean LEFT JOIN held USING (number) WHERE fault ISNULL"
    )
    return layout.model_copy(update={"held_out": held_out if lacking else ""})


def _order_in_time(raw: Raw, layout: ClickColumns) -> tuple[str, str]:
    """Gives SQL that sorts the rows by time, if anything tells it, and words for what is then held out."""
    dated = [_DATED.search(file.head.entry.inner_path) for file in raw.files]
    days = [tuple(map(int, re.findall(r"\d+", day[0]))) for day in dated if day]
    ranks = {day: rank for rank, day in enumerate(sorted(days))}
    by_file = f"{[ranks[day] for day in days]}[file + 1], " if len(days) == len(dated) and len(ranks) > 1 else ""
    if layout.time:
        return f"time, {by_file}number", f"the latest by {', '.join(layout.time)}"
    if (raw.options.time_column or "").lower() != "none":
        if by_file:
            return f"{by_file}number", "the latest by the files' days"
        if layout.is_criteo:  # Its rows are in order of time.
            return "number", "the last"
    return "", "spread evenly"


def _number_ids(db: Database, options: ClickOptions, out: Clicks) -> None:
    cells = f"SELECT {_IDS} FROM placed WHERE split = 'train'"
    ids = f"SELECT category::INT AS category, coalesce(id, '') AS id FROM ({cells})"
    rank = "row_number() OVER (PARTITION BY category ORDER BY count(*) DESC, id)::INT AS number"
    common = f"HAVING count(*) >= {options.min_count} QUALIFY number <= {options.max_ids}"
    copy_to(db, f"SELECT category, id, {rank} FROM ({ids}) GROUP BY category, id {common} ORDER BY 1, 3", out.ids)


def _write_splits(db: Database, layout: ClickColumns, out: Clicks, where: Path) -> None:
    found = dict(db.sql("SELECT split, count(*) FROM placed GROUP BY 1").fetchall())
    if not {"train", "valid"} <= found.keys():
        raise too_few_rows({"train": 0, "valid": 0} | found, where)
    rows = {split: _write(db, layout, out, split, out.path) for split in SPLITS if split in found}
    sizes = dict(db.sql(f"SELECT category, count(*) FROM {from_file('read_parquet', out.ids)} GROUP BY 1").fetchall())
    counts = {"sizes": [1 + sizes.get(n, 0) for n in range(len(layout.categorical))], "rows": rows}
    layout.model_copy(update=counts).write(out.path / "_clicks.json")


def _write(db: Database, layout: ClickColumns, known: Clicks, split: str, folder: Path) -> int:
    """Looks the ids up for a block of rows at a time, which bounds the memory at any width."""
    width = len(layout.categorical)
    db.execute(f"CREATE OR REPLACE TABLE part AS FROM placed WHERE split = '{split}' ORDER BY number")
    db.execute(f"CREATE OR REPLACE TABLE numbered (numbered INT[{width}])")
    ((count,),) = db.sql("SELECT count(*) FROM part").fetchall()
    step = CELLS_AT_ONCE // width
    for start in range(0, count, step):
        cells = f"SELECT rowid - {start} AS n, {_IDS} FROM part WHERE rowid BETWEEN {start} AND {start + step - 1}"
        same = "ours.category = theirs.category AND coalesce(ours.id, '') = theirs.id"
        ids = from_file("read_parquet", known.ids)
        found = db.sql(
            f"SELECT n, ours.category, number FROM ({cells}) AS ours JOIN {ids} AS theirs ON {same}"
        ).fetchnumpy()
        numbers = np.zeros((min(step, count - start), width), np.int32)
        numbers[found["n"], found["category"]] = found["number"]
        db.register("block", pa.table({"numbered": pa.FixedSizeListArray.from_arrays(numbers.ravel(), width)}))
        db.execute("INSERT INTO numbered FROM block")
    scaled = "list_transform(numbers, lambda x: coalesce(sign(x) * ln(1 + abs(nullif(x, 'NaN'))), 0)::FLOAT) AS scaled"
    rows = f"SELECT *, {scaled if layout.continuous else 'NULL'} FROM part POSITIONAL JOIN numbered"
    chosen = [] if split == "new" else ["label"]
    chosen += [f"scaled[{n + 1}] AS number_{n}" for n in range(len(layout.continuous))]
    chosen += [f"numbered[{n + 1}] AS id_{n}" for n in range(width)]
    return copy_to(db, f"SELECT {', '.join(chosen)} FROM ({rows})", folder / f"{split}.parquet", len(chosen))
