"""SQL that reads numbers as people write them: `1,299.99`, `1.299,99 €`, `1 299` or `($5)`."""

from typing import NamedTuple

from rampup.readers.tables.raw import Raw
from rampup.readers.tables.sql import literal

_SPACE = r" \x{a0}\x{202f}"
_GROUP = rf"[,'\x{{2019}}{_SPACE}]"  # Indian numbers have groups of two, before the last.
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_WITH_POINT = rf"(\d*|[1-9]\d{{0,2}}({_GROUP}\d{{2,3}})*{_GROUP}\d{{3}})(\.\d*)?{_EXPONENT}"
_CURRENCY = r"[A-Z]{0,2}\p{Sc}|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN|BRL|RUB|kr\.?|zł|Kč"
_SIGNS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹", "BRL": "R$", "PLN": "zł"}
_BESIDE = rf"[{_SPACE}]*(?:{_CURRENCY})?[{_SPACE}]*"
_MINUS = r"\-\x{2212}"
_WRITTEN = rf"^[+({_MINUS}]?{_BESIDE}[{_MINUS}]?([\d.,](?:(?:[\d.]|{_GROUP})*\d)?{_EXPONENT}){_BESIDE}[-)]?$"
_MISSING = ("nan", "na", "n/a", "#n/a", "null", "none", "-", "?", "\\n")

MACROS = rf"""
    CREATE MACRO figures(x) AS regexp_extract(x, {literal(_WRITTEN)}, 1);
    CREATE MACRO sign_or_code(x) AS regexp_extract(x, {literal(_CURRENCY)});
    CREATE MACRO currency(x) AS coalesce(MAP {_SIGNS}[sign_or_code(x)], sign_or_code(x));
    CREATE MACRO with_point(x) AS CASE WHEN regexp_full_match(x, {literal(_WITH_POINT)})
        THEN TRY_CAST(regexp_replace(x, {literal(_GROUP)}, '', 'g') AS DOUBLE) END;
    CREATE MACRO with_comma(x) AS with_point(translate(x, ',.', '.,'));
"""


def number_reading(raw: Raw, role: str, words_are_missing: bool) -> str:
    """From a `cell` to its number, to NaN if it says that there is none, or else to NULL."""
    parts = range(1, len(raw.files[0].columns[role].places) + 1)
    with_commas = _decimal_commas(raw, role)
    has_comma = f"{[part in with_commas for part in parts]}[part]" if with_commas else "false"
    missing = r"NOT regexp_matches(cell, '^[^#]*\pN')" if words_are_missing else f"lower(cell) IN {_MISSING}"
    point, comma = "with_point(figures(cell))", "with_comma(figures(cell))"
    sign = rf"CASE WHEN regexp_matches(cell, '^\D*[({_MINUS}]|-$') THEN -1 ELSE 1 END"
    return f"""CASE
        WHEN NOT {has_comma} AND isfinite(TRY_CAST(cell AS FLOAT)) THEN TRY_CAST(cell AS DOUBLE)
        WHEN {missing} THEN 'NaN'::DOUBLE
        WHEN NOT isfinite(TRY_CAST(cell AS FLOAT)) OR abs(TRY_CAST(cell AS DOUBLE)) > 1e38 THEN NULL
        WHEN {has_comma} THEN {sign} * coalesce({comma}, {point})
        ELSE {sign} * coalesce({point}, {comma}) END"""


class _Marks(NamedTuple):
    """What the distinct values of a column show."""

    points: int  # that can only have a decimal point
    commas: int  # that can only have a decimal comma
    unclear: int  # that can have either, such as 1,299
    are_dollars: bool  # or of another currency that is written with a point, and have commas


def _decimal_commas(raw: Raw, role: str) -> set[int]:
    """Finds the parts in which `1,299` is under 2 and `1.299` over 1,000. Only a column's other values can tell."""
    cells, has_semicolons = raw.cells(role), any(file.separator == ";" for file in raw.files)
    expects_commas = has_semicolons or raw.options.decimal == "comma"
    odd = "true" if expects_commas else "TRY_CAST(cell AS DOUBLE) IS NULL"
    doubtful = rf"SELECT part FROM {cells} WHERE {odd} AND regexp_matches(cell, '\d\D|\D\d')"
    if not raw.db.sql(f"{doubtful} LIMIT 1").fetchall():
        return set()
    found = set()
    for part, currencies, *marks in raw.db.sql(
        f"""
        SELECT part, list(DISTINCT currency ORDER BY currency) FILTER (currency != '' AND is_number),
               count(*) FILTER (comma ISNULL AND point NOTNULL), count(*) FILTER (point ISNULL AND comma NOTNULL),
               count(*) FILTER (point != comma), bool_or(regexp_matches(cell, '^[-(]?(US)?[$£¥₹].*,'))
        FROM (SELECT *, with_point(figures(cell)) AS point, with_comma(figures(cell)) AS comma,
                     currency(cell) AS currency, figures(cell) != '' AS is_number
              FROM (SELECT DISTINCT part, cell FROM {cells} WHERE part IN ({doubtful})))
        GROUP BY part ORDER BY part
        """
    ).fetchall():
        if len(currencies or ()) > 1:
            problem = f"is in another currency than the values in {currencies[0]}. Convert them to one."
            raw.refuse_first(role, f"part = {part} AND currency(cell) = {literal(currencies[1])}", problem)
        mark = _shown_mark(_Marks(*marks), has_semicolons) or raw.options.decimal
        if not mark:
            is_unclear = f"part = {part} AND with_point(figures(cell)) != with_comma(figures(cell))"
            question = "may have a decimal mark or a thousands mark. Choose with --set decimal=point or decimal=comma."
            raw.refuse_first(role, is_unclear, question)
        if mark == "comma":
            found.add(part)
    return found


def _shown_mark(marks: _Marks, has_semicolons: bool) -> str | None:
    """One odd cell with a comma does not decide, unless the file's semicolons suggest the same."""
    if not marks.unclear or (not marks.commas and (marks.points or marks.are_dollars)):
        return "point"
    if marks.commas and not marks.points and (has_semicolons or marks.commas >= marks.unclear):
        return "comma"
    return None
