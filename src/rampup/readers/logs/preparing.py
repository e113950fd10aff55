"""A raw log to prepared Parquet with id maps, once for each content."""

from collections.abc import Sequence
from pathlib import Path

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.schemas import partition_texts
from rampup.loader.paths import PathLike
from rampup.readers.cache import cache_entry, content_digest
from rampup.readers.entries import Entry, other_files, passed_over
from rampup.readers.logs import paper_split
from rampup.readers.logs.prepared import Manifest, Prepared
from rampup.readers.logs.roles import IDS, LogOptions, is_feature, is_yoochoose, log_columns, roles_named
from rampup.readers.tables.files import find_entries, require_one_split
from rampup.readers.tables.raw import Column, Head, Raw
from rampup.readers.tables.sql import Database, copy_to, database
from rampup.readers.tables.table import REVISION, read_table


def prepare(places: Sequence[PathLike], options: LogOptions, spare: str | None = None) -> Prepared:
    """Data that is prepared already is returned as it is.

    Of a log with both users and sessions, the `spare` role is left out, so that no row is dropped for lack of it.
    """
    if len(places) == 1 and (given := Prepared(expanded(places[0]).absolute())).manifest.is_file():
        if changed := options.model_dump(exclude_defaults=True):
            raise InputError(f"{places[0]} is prepared already, so {next(iter(changed))} does not apply. Leave it out.")
        return given
    entries = find_entries(places)
    if not options.pool_splits:
        require_one_split(entries, places)
    test = paper_split.test_entry(entries[0]) if len(entries) == 1 else None
    read = [*entries, test] if test else entries
    digests = {path: content_digest(path) for path in {entry.found.path for entry in read}}
    content = [
        (digests[each.found.path], each.member, is_yoochoose(each), partition_texts(each.found)) for each in read
    ]
    remarks = passed_over(other_files(places, digests))

    def make(folder: Path) -> None:
        with database(folder.parent) as db:
            _write(_read(db, entries, options, spare, folder.parent), test, remarks, Prepared(folder))

    return Prepared(
        cache_entry("prepared", (REVISION, content, remarks, spare, options.model_dump(exclude_defaults=True)), make)
    )


def _read(db: Database, entries: list[Entry], options: LogOptions, spare: str | None, work: Path) -> Raw:
    heads: list[tuple[Entry, set[str]]] = []  # each file, with its roles

    def choose(head: Head) -> dict[str, Column]:
        columns = log_columns(head, options)
        if {"user", "session"} <= columns.keys():
            columns.pop(spare or "", None)
        heads.append((head.entry, set(columns)))
        first, first_roles = heads[0]
        if role := min(first_roles ^ set(columns), default=None):
            having, lacking = (first, head.entry) if role in first_roles else (head.entry, first)
            option = role.partition("_")[0] if is_feature(role) else f"{role}_column"
            raise InputError(
                f"{having} has a {role} column and {lacking} has none. Give only files of one log, or "
                f"--set {option}=none."
            )
        return columns

    return read_table(db, entries, options, lambda names: roles_named(names, options), choose, work)


def _write(raw: Raw, test: Entry | None, remarks: list[str], prepared: Prepared) -> None:
    db, first = raw.db, raw.files[0]
    ids = [role for role in first.columns if role in IDS]
    numbers = [role for role, column in first.columns.items() if column.kind == "number or word"]
    time = "time" if "time" in first.columns else "NULL"
    counted = "".join(f', count(*) FILTER (isnan("{role}"))' for role in numbers)
    summary = f"SELECT count(*), min({time}), max({time}){counted} FROM clean WHERE fault IS NULL"
    ((rows, first_time, last_time, *words),) = db.sql(summary).fetchall()
    if not rows:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in raw.dropped.items())
        raise InputError(f"{first.head.entry} has no usable rows ({reasons or 'none at all'}). Check the columns.")

    if test:
        db.register("given", paper_split.read_candidates(test))
    counts = {f"{role}s": _map_ids(db, role, prepared, test is not None and role != "session") for role in ids}
    joins = " ".join(f'JOIN {role}s ON {role}s.id = given."{role}"' for role in ids)
    values = {role: f'{role}s."{role}"' for role in ids} | {
        role: f"nullif(\"{role}\", 'NaN')::FLOAT" for role in numbers
    }
    chosen = [f'{values.get(role, role)} AS "{role}"' for role in first.columns]
    chosen += [] if "time" in first.columns else ["given.number AS position"]
    kept = f"FROM clean AS given {joins} WHERE fault IS NULL ORDER BY given.number"
    copy_to(db, f"SELECT {', '.join(chosen)} {kept}", prepared.interactions)
    if test:
        listed = 'any_value(users."user") AS "user", list(items.item ORDER BY place) AS candidates'
        copy_to(db, f"SELECT {listed} FROM given {joins} GROUP BY line ORDER BY line", prepared.given_test)

    Manifest(
        columns={role: first.name_of(role) for role in first.columns},
        files=len(raw.files),
        rows=rows,
        first_time=first_time,
        last_time=last_time,
        dropped=dict((+raw.dropped).most_common()),
        not_numbers={first.name_of(role): count for role, count in zip(numbers, words, strict=True) if count},
        remarks=remarks,
        **counts,
    ).write(prepared.manifest)


def _map_ids(db: Database, role: str, prepared: Prepared, with_given: bool) -> int:
    """Numbers the ids from 0: whole numbers by value, and then all others as text."""
    also = f'UNION SELECT "{role}" FROM given' if with_given else ""
    db.execute(
        f"""
        CREATE TABLE {role}s AS
        SELECT (row_number() OVER (ORDER BY TRY_CAST(id AS BIGINT) NULLS LAST, id) - 1)::INTEGER AS "{role}", id
        FROM (SELECT DISTINCT "{role}" AS id FROM clean WHERE fault IS NULL {also})
        """
    )
    return copy_to(db, f"FROM {role}s ORDER BY 1", prepared.id_map(role))
