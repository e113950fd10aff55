"""Rows of numbers and categories with a click label, as Criteo's are, to Parquet that a model can read."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import duckdb
import pyarrow as pa
from pydantic import BaseModel

from rampup.digests import digest
from rampup.errors import InputError, unknown
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.readers.cache import cached, content_digest, making_folder
from rampup.readers.logs.dialect import records
from rampup.readers.logs.entries import Entry, find_entries
from rampup.readers.logs.sql import Database, copy_to, database, file_literal, literal, may_mark_thousands
from rampup.readers.splits import SPLITS, by_split, to_hold_out, too_few_rows
from rampup.runs.files import Stored

_REVISION = 2  # Raise it when the same files would be read differently, so that the cache is not used.
_HEAD_LINES = 50
_VIEW = "CREATE OR REPLACE VIEW file AS SELECT *, row_number() OVER () AS place, {} AS has_decimal_commas FROM {}"
_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_LABELS = "labels?|click(ed)?|is_?click(ed)?|target|y"


class ClickOptions(BaseModel):
    label_column: str | None
    continuous: str | None
    categorical: str | None
    min_count: int
    max_ids: int


class ClickColumns(Stored):
    label: str
    continuous: list[str]
    categorical: list[str]
    sizes: list[int] = []  # of each category's table, whose row 0 stands for all rare and new ids
    rows: dict[str, int] = {}  # by split
    unlabelled: list[str] = []  # test files that cannot be scored, such as Kaggle's
    encoding: str = (
        "A number x becomes sign(x) ln(1 + |x|), and a missing one 0. An id becomes its number in ids.parquet, where "
        "categories count from 0, and any other id 0."
    )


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
    entries = _entries(path)
    splits = by_split(entries, lambda entry: entry.inner_path) if len(entries) > 1 else {"train": entries}
    to_hold_out(splits, path)
    places = {id(entry): place for place, entry in enumerate(entries)}
    folder = _cache_folder(entries, options, [[places[id(each)] for each in splits.get(split, ())] for split in SPLITS])
    with making_folder(folder) as partial:
        if partial:
            with database(partial.parent) as db:
                first = splits["train"][0]
                layout = _choose_columns(first, _open(db, first, partial.parent, options.label_column), options)
                if "test" in splits and layout.label not in _open(db, splits["test"][0], partial.parent, layout.label):
                    layout = layout.model_copy(update={"unlabelled": [entry.name for entry in splits.pop("test")]})
                _stage(db, splits, layout, partial.parent, labelled=True)
                _build(db, list(splits), layout, options, Clicks(partial), path)
    return Clicks(folder)


def encode_clicks(path: Path, known: Clicks) -> Path:
    """New rows, in their order and with or without labels, by the ids of earlier ones."""
    entries = _entries(path)
    with making_folder(folder := _cache_folder(entries, known.path.name)) as partial:
        if partial:
            with database(partial.parent) as db:
                _stage(db, {"new": entries}, known.layout, partial.parent, labelled=False)
                _write(db, known, len(known.layout.categorical), "new", partial)
    return folder / "new.parquet"


def _entries(path: Path) -> list[Entry]:
    """The files of Criteo's terabyte have no ending."""
    days = [file for file in path.glob("day_*") if re.fullmatch(r"day_\d+(\.gz)?", file.name) and file.is_file()]
    return find_entries(sorted(days) or [path])


def _cache_folder(entries: Sequence[Entry], *more: object) -> Path:
    content = [(content_digest(entry.found.path), entry.name, entry.member) for entry in entries]
    return cached("clicks", digest((_REVISION, content, more), 24))


def _open(db: Database, entry: Entry, work: Path, label: str | None) -> dict[str, pa.DataType | None]:
    """Makes the view `file`, whose columns are named by their places. Returns their own names, with any types."""
    if not entry.member and is_parquet(entry.found.path):
        schema = ParquetFiles([entry.found.path]).schema
        own = f"read_parquet({file_literal(entry.found.path)}, hive_partitioning = false)"
        db.execute(_VIEW.format(False, f"{own} AS t({', '.join(f'c{n}' for n in range(len(schema)))})"))
        return dict(zip(schema.names, schema.types, strict=True))
    with entry.text() as text, (plain := work / "plain.csv").open("w", encoding="utf-8") as copy:
        head = list(islice(text, _HEAD_LINES))
        filled = [sum(map(bool, re.split("[\t,;|]", line.strip()))) for line in head]  # A title has few cells.
        skipped = next((n for n, count in enumerate(filled) if count > max(1, max(filled) / 3)), 0)
        first = "".join(head[skipped : skipped + 1])
        copy.write("\n" * skipped + "".join(head[skipped:]))
        shutil.copyfileobj(text, copy)
    separator = max("\t;|,", key=first.count)
    fields = [field.strip() for _, fields in records([first], separator, None) for field in fields]
    known = "|".join([_LABELS, "[IC]1", *([re.escape(label)] if label else ())])
    has_header = any(re.fullmatch(known, each, re.IGNORECASE) for each in fields) or (
        len(fields) not in (39, 40) and all(re.match(r"\D", each) for each in filter(None, fields))
    )
    if not fields or (not has_header and len(fields) not in (39, 40)):
        raise InputError(f"{entry} has {len(fields)} column(s) and no header. Criteo's have 40. Add a header.")
    names = fields if has_header else _CRITEO[-len(fields) :]
    columns = ", ".join(f"c{n}: 'VARCHAR'" for n in range(len(names)))
    how = f"delim = {literal(separator)}, quote = '\"', escape = '\"', skip = {skipped + has_header}, header = false"
    own = f"read_csv({file_literal(plain)}, {how}, auto_detect = false, columns = {{{columns}}})"
    db.execute(_VIEW.format(separator == ";", own))
    if len(set(names)) < len(names):
        raise InputError(f"{entry} has two columns of one name. Rename one.")
    return dict.fromkeys(names)


def _choose_columns(entry: Entry, types: dict[str, pa.DataType | None], options: ClickOptions) -> ClickColumns:
    """By the options; or else by Criteo's names; or else, in Parquet, floats are continuous and the rest categories."""
    labels = [name for name in types if re.fullmatch(_LABELS, name, re.IGNORECASE)]
    if not options.label_column and len(labels) != 1:
        raise InputError(f"{entry}: which column is the label? Say it with --set label_column=NAME, if it has one.")
    label = options.label_column or labels[0]
    label = next((name for name in types if name.casefold() == label.casefold()), label)
    others = [name for name in types if name not in (label, "")]  # pandas leaves its index unnamed.
    given = [options.continuous, options.categorical]
    if any(given):
        chosen = [[name.strip() for name in (text or "").split(",") if name.strip()] for text in given]
    elif all(re.fullmatch(r"[IC]\d+", name, re.IGNORECASE) for name in others):
        chosen = [[name for name in others if name[0].upper() == letter] for letter in "IC"]
    else:
        floats = [name for name in others if (kind := types[name]) and pa.types.is_floating(kind)]
        chosen = [floats, [name for name in others if name not in floats and types[name]]]
    if label.casefold() in (name.casefold() for names in chosen for name in names):
        raise InputError(f"{label} is the label, so as an input it would give the answer away. Leave it out.")
    if not chosen[1]:
        raise InputError(
            f"{entry}: which columns are categories? Say --set categorical=A,B and --set continuous=C,D, from: "
            f"{', '.join(others)}."
        )
    return ClickColumns(label=label, continuous=chosen[0], categorical=chosen[1])


def _stage(db: Database, splits: dict[str, list[Entry]], layout: ClickColumns, work: Path, labelled: bool) -> None:
    """Makes the table `raw`, in the order of the files."""
    numbers = [*[layout.label] * labelled, *layout.continuous]
    targets = [*["label"] * labelled, *(f"number_{n}" for n in range(len(layout.continuous)))]
    ids = [f"id_{n} VARCHAR" for n in range(len(layout.categorical))]
    db.execute(f"CREATE TABLE raw (split VARCHAR, {', '.join([*(f'{name} FLOAT' for name in targets), *ids])})")
    for split, entries in splits.items():
        for entry in entries:
            names = _open(db, entry, work, layout.label if labelled else layout.categorical[0])
            places = {name.casefold(): f"trim(c{n}::VARCHAR)" for n, name in enumerate(names)}
            for name in (*numbers, *layout.categorical):
                if name.casefold() not in places:
                    raise InputError(f"{entry}: {unknown('column', name, places)}")
            texts = [places[name.casefold()] for name in numbers]
            values = [_label(texts[0], layout.label)] if labelled else []
            values += map(_number, texts[labelled:], layout.continuous)
            values += [
                rf"regexp_replace(coalesce({places[name.casefold()]}, ''), '^(-?\d+)\.0+$', '\1')"
                for name in layout.categorical
            ]
            blank = " AND ".join(f"coalesce({text}, '') = ''" for text in places.values())
            kept = f"NOT ({blank})" if labelled else "true"  # Every row gets a prediction.
            try:
                db.execute(f"INSERT INTO raw SELECT {literal(split)}, {', '.join(values)} FROM file WHERE {kept}")
            except (duckdb.InvalidInputException, duckdb.ConversionException) as error:
                lines = str(error).partition("Error: ")[2].splitlines()
                problem = " ".join([lines[0], *(line for line in lines if line.startswith("Expected Number"))])
                raise InputError(f"{entry}: {problem}. Correct that row.") from None


def _label(text: str, name: str) -> str:
    value = f"coalesce(TRY_CAST(replace({text}, ',', '.') AS FLOAT), TRY_CAST({text} AS BOOLEAN)::FLOAT)"
    return f"CASE WHEN {value} IN (0, 1) THEN {value} ELSE {_refusal(text, name, 'is neither 0 nor 1')} END"


def _number(text: str, name: str) -> str:
    value = f"TRY_CAST(replace({text}, ',', '.') AS DOUBLE)"
    missing = f"lower(coalesce({text}, '')) IN ('', 'nan', 'na', 'n/a', 'null')"
    scaled, refusal = f"sign({value}) * ln(1 + abs({value}))", _refusal(text, name, "is not a number")
    unclear = f"NOT has_decimal_commas AND {may_mark_thousands(text)}"
    question = _refusal(text, name, "has a comma that may be a thousands separator")
    cases = f"WHEN {missing} THEN 0 WHEN {unclear} THEN {question} WHEN isfinite({value}) THEN {scaled}"
    return f"CASE {cases} ELSE {refusal} END"


def _refusal(text: str, name: str, problem: str) -> str:
    rest = literal(f"' in {name} {problem}")
    return f"error(concat('row ', place, ': ''', left({text}, 80), {rest}))"


def _build(
    db: Database, given: list[str], layout: ClickColumns, options: ClickOptions, out: Clicks, where: Path
) -> None:
    lacking = to_hold_out(given, where)
    for number, split in enumerate(lacking):  # A tenth each, spread evenly and by no simple pattern.
        db.execute(
            f"UPDATE raw SET split = ? WHERE split = 'train' AND (rowid + rowid // 7) % 10 = {number + 1}", [split]
        )
    counted = (
        f"(SELECT {n} AS category, id_{n} AS id, row_number() OVER (ORDER BY count(*) DESC, id_{n})::INT AS number "
        f"FROM raw WHERE split = 'train' GROUP BY id_{n} HAVING count(*) >= {options.min_count} "
        f"QUALIFY number <= {options.max_ids})"
        for n in range(len(layout.categorical))
    )
    db.execute("CREATE TABLE ids (category INT, id VARCHAR, number INT)")
    for query in counted:
        db.execute(f"INSERT INTO ids {query}")
    copy_to(db, "FROM ids", out.ids)
    sizes = dict(db.sql("SELECT category, count(*) FROM ids GROUP BY 1").fetchall())
    count = len(layout.categorical)
    rows = {split: _write(db, out, count, split, out.path) for split in SPLITS if split in (*given, *lacking)}
    if not all(rows.values()):
        raise too_few_rows(rows, where)
    found = {"sizes": [1 + sizes.get(n, 0) for n in range(count)], "rows": rows}
    layout.model_copy(update=found).write(out.path / "_clicks.json")


def _write(db: Database, known: Clicks, count: int, split: str, folder: Path) -> int:
    """One join at a time, so that memory holds one table of ids and not all."""
    db.execute(
        f"CREATE OR REPLACE TABLE part AS SELECT rowid AS n, * EXCLUDE split FROM raw WHERE split = {literal(split)}"
    )
    for n in range(count):
        ids = f"(SELECT id, number FROM read_parquet({file_literal(known.ids)}) WHERE category = {n})"
        numbered = f"SELECT coalesce(number, 0) AS id_{n} FROM part LEFT JOIN {ids} ON id = id_{n} ORDER BY n"
        db.execute(f"CREATE OR REPLACE TABLE numbered_{n} AS {numbered}")
    joins = "".join(f" POSITIONAL JOIN numbered_{n}" for n in range(count))
    rest = "(SELECT COLUMNS('^(label|number_.*|n)$') FROM part)"
    return copy_to(db, f"SELECT * EXCLUDE n FROM {rest}{joins}", folder / f"{split}.parquet")
