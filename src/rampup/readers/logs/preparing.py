"""A raw log to prepared Parquet with id maps, once for each content."""

from collections import Counter
from collections.abc import Iterable, Sequence

from rampup.digests import digest
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.schemas import partition_values
from rampup.loader.paths import PathLike
from rampup.readers.cache import cached, content_digest, making_folder
from rampup.readers.logs import paper_split
from rampup.readers.logs.entries import Entry, find_entries
from rampup.readers.logs.prepared import Manifest, Prepared
from rampup.readers.logs.roles import IDS, LogOptions
from rampup.readers.logs.sql import Database, copy_to, database, literal, may_mark_thousands
from rampup.readers.logs.staging import SKIP_THEM, Staged, stage
from rampup.readers.logs.times import time_expression

_REVISION = 2  # Raise it when the same files would be read differently, so that the cache is not used.

_BAD_VALUES = {
    "unreadable time": ("time", "is not a time. If it is one, give its form with --set time_format=PATTERN"),
    **{f"rounded {role}": (role, "is an id that a spreadsheet has rounded. Export ids as text") for role in IDS},
}


def prepare(places: Sequence[PathLike], options: LogOptions, spare: str | None = None) -> Prepared:
    """Data that is prepared already is returned as it is.

    Of a log with both users and sessions, the `spare` role is left out, so that no row is dropped for lack of it.
    """
    if len(places) == 1 and (given := Prepared(expanded(places[0]).absolute())).manifest.is_file():
        if changed := options.model_dump(exclude_defaults=True):
            raise InputError(f"{places[0]} is prepared already, so {next(iter(changed))} does not apply. Leave it out.")
        return given
    entries = find_entries(places)
    test = paper_split.test_entry(entries[0]) if len(entries) == 1 else None
    digests = {path: content_digest(path) for path in {entry.found.path for entry in [*entries, test] if entry}}
    content = [
        (digests[entry.found.path], entry.member, entry.is_yoochoose, partition)
        for entry, partition in zip(entries, partition_values([entry.found for entry in entries]), strict=True)
    ]
    content += [(digests[test.found.path], None, False, {})] if test else []
    key = digest((_REVISION, content, spare, options.model_dump(exclude_defaults=True)), 24)
    folder = cached("prepared", key)
    with making_folder(folder) as partial:
        if partial:
            with database(partial.parent) as db:
                _build(db, entries, test, options, spare, Prepared(partial))
    return Prepared(folder)


def _build(
    db: Database, entries: list[Entry], test: Entry | None, options: LogOptions, spare: str | None, prepared: Prepared
) -> None:
    files = stage(db, entries, options, prepared.path.parent)
    if not files:
        raise InputError(f"{entries[0]} is empty{' like the other files' * (len(entries) > 1)}. Check the export.")
    for file in files if {"user", "session"} <= files[0].roles.keys() else ():
        file.roles = {role: places for role, places in file.roles.items() if role != spare}
    roles = list(files[0].roles)
    _clean(db, files, options)
    dropped = sum((file.dropped for file in files), _count_faults(db, files, options))
    numbers = _numbers(roles)
    counted = "".join(f', count(*) FILTER ("bad_{role}")' for role in numbers)
    ((rows, first_time, last_time, *unreadable),) = db.sql(
        f"SELECT count(*), min(time), max(time){counted} FROM clean WHERE fault IS NULL"
    ).fetchall()
    if not rows:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in dropped.items())
        raise InputError(f"{entries[0]} has no usable rows{f' ({reasons})' if reasons else ''}. Check the columns.")

    if test:
        db.register("given", paper_split.read_candidates(test))
    ids = [role for role in roles if role in IDS]
    counts = {f"{role}s": _map_ids(db, role, prepared, test is not None and role != "session") for role in ids}
    joins = " ".join(f'JOIN {role}s ON {role}s.id = given."{role}"' for role in ids)
    chosen = [f'{role}s."{role}"' if role in IDS else role for role in roles]
    chosen += [] if "time" in roles else ["given.number AS position"]
    kept = f"FROM clean AS given {joins} WHERE fault IS NULL ORDER BY given.number"
    copy_to(db, f"SELECT {', '.join(chosen)} {kept}", prepared.interactions)
    if test:
        listed = 'any_value(users."user") AS "user", list(items.item ORDER BY place) AS candidates'
        copy_to(db, f"SELECT {listed} FROM given {joins} GROUP BY line ORDER BY line", prepared.given_test)

    columns = {role: ", ".join(files[0].names[place] for place in places) for role, places in files[0].roles.items()}
    Manifest(
        columns=columns,
        files=len(files),
        rows=rows,
        first_time=first_time,
        last_time=last_time,
        dropped=dict(dropped.most_common()),
        not_numbers={columns[role]: count for role, count in zip(numbers, unreadable, strict=True) if count},
        **counts,
    ).write(prepared.manifest)


def _numbers(roles: Iterable[str]) -> list[str]:
    return [role for role in roles if role.startswith(("rating", "continuous"))]


def _clean(db: Database, files: list[Staged], options: LogOptions) -> None:
    """Makes the table `clean`, with typed values and the reason, if any, to drop each row."""
    roles = files[0].roles
    ids = [role for role in roles if role in IDS]
    required = [*ids, "time"] if "time" in roles else ids
    headers = {role: ", ".join({literal(file.names[file.roles[role][0]]) for file in files}) for role in ids}
    faults = {
        "blank": " AND ".join(f'raw."{role}" IS NULL' for role in roles),
        "repeated header": " AND ".join(f'raw."{role}" IN ({headers[role]})' for role in ids),
        **{f"no {role}": f'raw."{role}" IS NULL' for role in required},
        **{f"rounded {role}": f"regexp_full_match(raw.\"{role}\", '\\d([.,]\\d+)?E\\+\\d+')" for role in ids},
        "unreadable time": "raw.time IS NOT NULL AND moment IS NULL",
    }
    # 17850.0 is 17850 after a trip through floats, but 007 is not 7, and 1,000 may not be 1.
    whole = r"'^(-?\d+)[.,](00?|0{4,})$|^(-?(\d{4,}|0))[.,]000$', '\1\3'"
    texts = ", ".join(f'regexp_replace("{role}", {whole}) AS "{role}"' for role in ids)
    others = "".join(f'"{role}", ' for role in roles if role.startswith("categorical"))
    for role in _numbers(roles):
        value = f"TRY_CAST(replace(raw.\"{role}\", ',', '.') AS FLOAT)"
        if role != "rating" and _commas_may_mark_thousands(db, role):
            value = f'TRY_CAST(raw."{role}" AS FLOAT)'
        others += f'{value} AS "{role}", raw."{role}" NOTNULL AND {value} ISNULL AS "bad_{role}", '
    moment = time_expression(db, options.time_format) if "time" in roles else "NULL::TIMESTAMP"
    db.execute(
        f"""
        CREATE TABLE clean AS
        SELECT number, {texts}, moment AS time, {others}
               CASE {" ".join(f"WHEN {test} THEN '{reason}'" for reason, test in faults.items())} END AS fault
        FROM (SELECT *, rowid AS number, {moment} AS moment FROM raw) AS raw
        """
    )


def _commas_may_mark_thousands(db: Database, role: str) -> bool:
    """Whether every value with a comma is like 1,299. Such values then count as not being numbers."""
    text = f'"{role}"'
    unlike = f"contains({text}, ',') AND NOT {may_mark_thousands(text)}"
    return not db.sql(f"FROM raw WHERE {unlike} LIMIT 1").fetchall()


def _count_faults(db: Database, files: list[Staged], options: LogOptions) -> Counter[str]:
    """A missing value drops its row. A wrong one is an error, unless bad rows are to be skipped."""
    faults = db.sql(
        "SELECT fault, count(*), min(number) FROM clean WHERE fault NOTNULL GROUP BY 1 ORDER BY 3"
    ).fetchall()
    for reason, count, number in faults:
        if reason in _BAD_VALUES and not options.skip_bad_rows:
            role, problem = _BAD_VALUES[reason]
            ((text,),) = db.execute(f'SELECT "{role}" FROM raw WHERE rowid = ?', [number]).fetchall()
            file = next(file for file in files if number in file.rows)
            more = f" {count - 1:,} more rows are like it." if count > 1 else ""
            where = file.locate(number - file.rows.start, role, text)
            raise InputError(f"{file.entry}, {where}: {text[:80]!r} {problem}.{more} {SKIP_THEM}")
    return Counter({reason: count for reason, count, _ in faults})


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
