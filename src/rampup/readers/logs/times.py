"""SQL that reads a log's times, whether they are dates or numbers."""

from datetime import date

import duckdb

from rampup.errors import InputError
from rampup.readers.logs.sql import Database, literal

_NUMBER = "CASE WHEN NOT contains(time, 'E+') THEN TRY_CAST(replace(time, ',', '.') AS DOUBLE) END"
_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1, "ns": 1e-3}
_ORDERS = {
    "day-first": ("%d/%m/%y", "%d/%m/%Y"),
    "month-first": ("%m/%d/%y", "%m/%d/%Y"),
    "year-first": ("%y/%m/%d",),
}
_EXCEL_1970 = 25_569
_COMPACT_DATES = {"%Y%m%d": 1, "%Y%m%d%H%M": 10**4, "%Y%m%d%H%M%S": 10**6}

_CLOCKS = (" %H:%M", " %H:%M:%S", "", " %I:%M %p", " %I:%M:%S %p", " %H:%M:%S.%f", ", %H:%M", ", %H:%M:%S")
_WORDED = ("%Y-%m-%d", "%Y.%m.%d", "%d-%b-%y", "%d-%b-%Y", "%d %b %y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y")
_OTHERS = ("%Y-%m-%d %H:%M:%S %z", "%a %b %d %H:%M:%S %z %Y", "%d/%b/%Y:%H:%M:%S %z")
_PLAIN_ISO = r"'^\d{4}[-/]\d\d?[-/]\d\d?([ T][\d:.]+( ?Z| UTC|\+00(:00)?)?)?$'"
_DAY_AND_MONTH = r"'^(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d?)\b'"


def time_expression(db: Database, time_format: str | None) -> str:
    """From the text in `raw.time` to a timestamp in UTC, or NULL."""
    if time_format in _MICROSECONDS:
        return _since_1970(f"{_NUMBER} * {_MICROSECONDS[time_format]}")
    if time_format == "excel":
        return _since_1970(f"round(({_NUMBER} - {_EXCEL_1970}) * 864e5) * 1e3")
    if time_format and time_format not in _ORDERS:
        return _by_pattern(db, time_format)
    text = f"""CASE
        WHEN regexp_matches(time, {_PLAIN_ISO}) THEN TRY_CAST(time AS TIMESTAMP)
        WHEN regexp_matches(time, {_DAY_AND_MONTH}) THEN {_day_and_month(time_format or _order(db))}
        WHEN regexp_matches(time, '\\d{{4}}|^\\d\\d?[- ]\\w{{3}}[- ]\\d\\d') THEN coalesce(
            CASE WHEN regexp_matches(time, '^\\d{{4}}-') THEN TRY(time::TIMESTAMPTZ::TIMESTAMP) END,
            try_strptime(time, {_with_clocks(*_WORDED)}),
            try_strptime(time, {list(_OTHERS)})::TIMESTAMP) END"""
    return f"CASE WHEN {_NUMBER} IS NOT NULL THEN {_numbers(db)} ELSE {text} END"


def _since_1970(microseconds: str) -> str:
    in_range = f"{microseconds} BETWEEN -6e16 AND 2e17"  # the years that Python can hold
    return f"CASE WHEN {in_range} THEN make_timestamp(TRY_CAST({microseconds} AS BIGINT)) END"


def _numbers(db: Database) -> str:
    """Any time since 1973 has its own range in each unit. 0 and -1 often stand for no time, and tell nothing."""
    ((least, most),) = db.sql(
        f"SELECT min(n), max(n) FROM (SELECT {_NUMBER} AS n FROM raw) WHERE isfinite(n) AND n NOT IN (0, -1)"
    ).fetchall()
    for pattern, scale in _COMPACT_DATES.items() if least else ():
        if 1900_01_01 * scale <= least and most < 2100_01_01 * scale:
            return f"try_strptime(TRY_CAST({_NUMBER} AS BIGINT)::VARCHAR, '{pattern}')"
    if least and least > 20_000 and most < 80_000:
        raise InputError(
            f"The times run from {least:g} to {most:g}, which could be a spreadsheet's days or seconds. Choose with "
            "--set time_format=excel or time_format=s."
        )
    size = f"abs({_NUMBER})"
    unit = f"CASE WHEN {size} < 1e11 THEN 1e6 WHEN {size} < 1e14 THEN 1e3 WHEN {size} < 1e17 THEN 1 ELSE 1e-3 END"
    return _since_1970(f"{_NUMBER} * {unit}")


def _order(db: Database) -> str:
    """A day past the 12th, in any file, settles which comes first."""
    ((day_first, month_first, either, short, all_short),) = db.sql(
        f"""
        SELECT min(time) FILTER (a > 12 AND b <= 12), min(time) FILTER (b > 12 AND a <= 12), min(time) FILTER (a != b),
               min(time), bool_and(c BETWEEN 1 AND 31 AND b <= 12 AND a <= {date.today().year % 100} AND NOT dotted)
        FROM (SELECT time, TRY_CAST(p.a AS INT) AS a, TRY_CAST(p.b AS INT) AS b, TRY_CAST(p.c AS INT) AS c,
                     regexp_matches(time, '^\\d+\\.') AS dotted
              FROM (SELECT time, regexp_extract(time, {_DAY_AND_MONTH}, ['a', 'b', 'c']) AS p
                    FROM raw WHERE regexp_matches(time, {_DAY_AND_MONTH})))
        """
    ).fetchall()
    if all_short:
        raise InputError(
            f"In the time {short!r}, which number is the year? No row tells. Choose with --set time_format=day-first, "
            "month-first or year-first."
        )
    choose = "--set time_format=day-first or time_format=month-first"
    if day_first and month_first:
        raise InputError(
            f"The time {day_first!r} has its day first and {month_first!r} its month. Fix the rows, or "
            f"choose with {choose}."
        )
    if either and not (day_first or month_first):
        raise InputError(f"In the time {either!r}, is the day or the month first? No row tells. Choose with {choose}.")
    return "month-first" if month_first else "day-first"


def _day_and_month(order: str) -> str:
    slashed = f"regexp_replace(time, {_DAY_AND_MONTH}, '\\1/\\2/\\3')"
    return f"try_strptime({slashed}, {_with_clocks(*_ORDERS[order])})"


def _with_clocks(*dates: str) -> list[str]:
    return [date + clock for clock in _CLOCKS for date in dates]


def _by_pattern(db: Database, pattern: str) -> str:
    try:
        if "%" in pattern:
            db.execute(f"SELECT try_strptime('', {literal(pattern)})::TIMESTAMP")
            return f"try_strptime(time, {literal(pattern)})::TIMESTAMP"
    except (duckdb.InvalidInputException, duckdb.ParserException):
        pass
    raise InputError(
        f"time_format={pattern!r} is not known. Choose from {', '.join([*_MICROSECONDS, 'excel', *_ORDERS])}, or give "
        "a pattern such as '%d.%m.%Y %H:%M'."
    )
