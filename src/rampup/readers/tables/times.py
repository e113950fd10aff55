"""SQL that reads times, whether they are dates or numbers."""

import re
from datetime import date

import duckdb

from rampup.errors import InputError
from rampup.readers.tables.raw import Raw
from rampup.readers.tables.sql import Database, literal

_GROUPED = r"'[1-9]\d{0,2}([,. ]\d{3}){2,}'"
_NUMBER = f"""CASE WHEN contains(cell, 'E+') THEN NULL  -- A spreadsheet has rounded it.
    ELSE coalesce(TRY_CAST(cell AS DOUBLE), TRY_CAST(replace(cell, ',', '.') AS DOUBLE),
        CASE WHEN regexp_full_match(cell, {_GROUPED}) THEN regexp_replace(cell, '[,. ]', '', 'g')::DOUBLE END) END"""
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_YEARS_1_TO_9999 = "BETWEEN -62135596800e6 AND 253402300799.9999e6"
_YEARS_1990_TO_2100 = "BETWEEN 631152000e6 AND 4102444800e6"
_ORDERS = {
    "day-first": ("%d/%m/%y", "%d/%m/%Y"),
    "month-first": ("%m/%d/%y", "%m/%d/%Y"),
    "year-first": ("%y/%m/%d",),
}
_EXCEL_1970 = 25_569
_COMPACT_DATES = {"%Y%m%d": 1, "%Y%m%d%H": 100, "%Y%m%d%H%M": 10**4, "%Y%m%d%H%M%S": 10**6}

_CLOCKS = (" %H:%M", " %H:%M:%S", "", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S.%f", ", %H:%M", ", %H:%M:%S")
_WORDED = ("%Y-%m-%d", "%Y.%m.%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_OTHERS = ("%a %b %d %H:%M:%S %Y", "%d/%b/%Y:%H:%M:%S", "%a, %d %b %Y %H:%M:%S")
_PLAIN_ISO = r"'^\d{4}[-/]\d\d?[-/]\d\d?([ T][\d:.]+( ?Z| UTC|\+00(:00)?)?)?$'"
_DAY_AND_MONTH = r"'^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d?)\b'"

# The time, its zone, and a year that follows the zone
_ZONED = r"'(?i)^(.*?\d:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[AP]M)?) ?((?:UTC|GMT)?[+-][\d:]+|[a-z][\w/+-]*)?( \d{4})?$'"
# An abbreviation means one offset in any season. Those with several common meanings, such as CST and IST, are left out.
_OFFSETS = {
    "-10": "HST",
    "-09": "AKST",
    "-08": "PST AKDT",
    "-07": "MST PDT",
    "-06": "MDT",
    "-05": "EST CDT",
    "-04": "EDT",
    "-03": "ADT ART BRT",
    "+00": "Z UT UTC GMT WET",
    "+01": "CET MEZ WAT WEST",
    "+02": "CEST MESZ EET SAST CAT",
    "+03": "EEST MSK EAT",
    "+05": "PKT",
    "+07": "ICT WIB",
    "+08": "HKT SGT AWST",
    "+09": "JST KST",
    "+09:30": "ACST",
    "+10": "AEST",
    "+10:30": "ACDT",
    "+11": "AEDT",
    "+12": "NZST",
    "+13": "NZDT",
}


def time_reading(raw: Raw, role: str) -> str:
    """From a `cell` to a timestamp in UTC, or to NULL."""
    time_format = raw.options.time_format
    if time_format in _MICROSECONDS:
        return _since_1970(f"{_NUMBER} * {_MICROSECONDS[time_format]}")
    if time_format == "excel":
        return _since_1970(f"round(({_NUMBER} - {_EXCEL_1970}) * 864e5) * 1e3")
    local = f"regexp_replace(cell, {_ZONED}, '\\1\\3')"
    if time_format and time_format not in _ORDERS:
        if "%Z" in time_format:  # DuckDB would take BST for Bangladesh's, and move CET to summer time.
            return _in_utc(raw, role, _by_pattern(raw.db, re.sub(" ?%Z", "", time_format), local))
        return _by_pattern(raw.db, time_format, "cell")
    slashed = f"regexp_replace({local}, {_DAY_AND_MONTH}, '\\1/\\2/\\3')"
    day_and_month = _with_clocks(*_ORDERS[time_format or _order(raw, role)])
    written = f"""CASE
        WHEN regexp_matches(cell, {_DAY_AND_MONTH}) THEN try_strptime({slashed}, {day_and_month})
        WHEN regexp_matches({local}, {_PLAIN_ISO}) THEN TRY_CAST({local} AS TIMESTAMP)
        WHEN regexp_matches(cell, '\\d{{4}}|^\\d\\d?[- ]\\w{{3}}[- ]\\d\\d')
            THEN try_strptime({local}, {[*_with_clocks(*_WORDED), *_OTHERS]}) END"""
    return f"""CASE
        WHEN regexp_matches(cell, {_PLAIN_ISO}) THEN TRY_CAST(cell AS TIMESTAMP)
        WHEN {_NUMBER} IS NOT NULL THEN {_numbers(raw, role)}
        ELSE {_in_utc(raw, role, written)} END"""


def _in_utc(raw: Raw, role: str, local_time: str) -> str:
    offsets = {name: offset for offset, names in _OFFSETS.items() for name in names.split()} | {"": "+00"}
    offsets |= dict(re.findall(r"(\w+)=([^,]+)", raw.options.time_zones or ""))
    zone = f"regexp_extract(cell, {_ZONED}, 2)"
    is_unknown = f"regexp_full_match({zone}, '[A-Za-z]+') AND upper({zone}) NOT IN {tuple(offsets)}"
    raw.refuse_first(
        role,
        f"CASE WHEN contains(cell, ':') AND NOT regexp_matches(cell, {_PLAIN_ISO}) THEN {is_unknown} END",
        "has a zone with several meanings, or none. Give its offset, as in --set time_zones=CST=-06:00,IST=+05:30.",
    )
    two_digits = rf"regexp_replace(regexp_replace({zone}, '^(UTC|GMT)', ''), '^([+-])(\d(:|$))', '\1' || '0\2')"
    named = f"CASE WHEN contains({zone}, '/') THEN ' ' || {zone} ELSE {two_digits} END"
    return f"TRY((({local_time})::VARCHAR || coalesce(MAP {offsets}[upper({zone})], {named}))::TIMESTAMPTZ::TIMESTAMP)"


def _since_1970(microseconds: str) -> str:
    return f"CASE WHEN {microseconds} {_YEARS_1_TO_9999} THEN make_timestamp(TRY_CAST({microseconds} AS BIGINT)) END"


def _numbers(raw: Raw, role: str) -> str:
    """A time from 1990 to 2100 shows its unit by its size. Any other has the unit of most. 0 and -1 tell nothing."""
    usual = "CASE WHEN abs(n) < 1e11 THEN 1e6 WHEN abs(n) < 1e14 THEN 1e3 WHEN abs(n) < 1e17 THEN 1 ELSE 1e-3 END"
    numbers = f"(SELECT {_NUMBER} AS n FROM {raw.cells(role)}) WHERE isfinite(n) AND n NOT IN (0, -1)"
    compact = (
        f"WHEN n // {scale} BETWEEN 19000101 AND 21000101 THEN '{pattern}'" for pattern, scale in _COMPACT_DATES.items()
    )
    groups = f"SELECT {usual} AS unit, CASE {' '.join(compact)} END AS pattern, min(n), max(n) FROM {numbers}"
    found = raw.db.sql(f"{groups} GROUP BY 1, 2 ORDER BY count(*) DESC, 3").fetchall() or [(1e6, None, 0, 0)]
    (commonest, pattern, _, _), *others = found
    if pattern:
        digits = f"TRY_CAST({_NUMBER} AS BIGINT)::VARCHAR"  # All must be there, or 2024021 would pass for a date.
        is_whole = f"len({digits}) = {len(str(20240131 * _COMPACT_DATES[pattern]))}"
        return f"CASE WHEN {is_whole} THEN try_strptime({digits}, '{pattern}') END"
    least, most = min(each[2] for each in found), max(each[3] for each in found)
    if least > 20_000 and most < 80_000:
        question = "could be a spreadsheet's days or seconds. Choose with --set time_format=excel or time_format=s."
        raw.refuse_first(role, f"{_NUMBER} > 0", question)
    own = " ".join(f"WHEN {_NUMBER} * {unit} {_YEARS_1990_TO_2100} THEN {unit}" for unit, *_ in others)
    unit = f"CASE {own} ELSE {commonest} END" if own else commonest
    return _since_1970(f"{_NUMBER} * {unit}")


def _order(raw: Raw, role: str) -> str:
    """A day past the 12th, in any file, settles which comes first."""
    a, b, c = (f"TRY_CAST(regexp_extract(cell, {_DAY_AND_MONTH}, {group}) AS INT)" for group in (1, 2, 3))
    is_dated = f"regexp_matches(cell, {_DAY_AND_MONTH})"
    ((day_first, month_first, all_short),) = raw.db.sql(
        f"""
        SELECT min(cell) FILTER (a > 12 AND b <= 12), min(cell) FILTER (b > 12 AND a <= 12),
               bool_and(c BETWEEN 1 AND 31 AND b <= 12 AND a <= {date.today().year % 100} AND NOT dotted)
        FROM (SELECT cell, {a} AS a, {b} AS b, {c} AS c, regexp_matches(cell, '^\\d+\\.') AS dotted
              FROM {raw.cells(role)} WHERE {is_dated})
        """
    ).fetchall()
    choose = "--set time_format=day-first or time_format=month-first"
    if all_short:
        raw.refuse_first(role, is_dated, f"may have its year first or last. Choose with {choose}, or year-first.")
    if day_first and month_first:
        problem = f"has its month first, and {day_first!r} its day. Fix the rows, or choose with {choose}."
        raw.refuse_first(role, f"cell = {literal(month_first)}", problem)
    if all_short is not None and not (day_first or month_first):
        raw.refuse_first(
            role, f"{a} != {b}", f"may have its day or its month first. No row tells. Choose with {choose}."
        )
    return "month-first" if month_first else "day-first"


def _with_clocks(*dates: str) -> list[str]:
    return [date + clock for clock in _CLOCKS for date in dates]


def _by_pattern(db: Database, pattern: str, text: str) -> str:
    try:
        if "%" in pattern:
            db.sql(f"SELECT try_strptime('', {literal(pattern)})::TIMESTAMP").fetchall()
            return f"try_strptime({text}, {literal(pattern)})::TIMESTAMP"
    except (duckdb.InvalidInputException, duckdb.ParserException):
        pass
    raise InputError(
        f"time_format={pattern!r} is not known. Choose from {', '.join([*_MICROSECONDS, 'excel', *_ORDERS])}, or give "
        "a pattern such as '%d.%m.%Y %H:%M'."
    )
