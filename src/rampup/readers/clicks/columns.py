"""Which columns of a table of clicks are the label, the numbers, the categories and the time."""

import re
from collections.abc import Sequence

from pyarrow import types

from rampup.errors import InputError, unknown
from rampup.readers.logs.roles import given_places, usual_places
from rampup.readers.options import TableOptions
from rampup.readers.tables.raw import Column, Head
from rampup.runs.files import Stored

_CRITEO = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
_CRITEO_INPUT = re.compile(r"[IC]\d+", re.IGNORECASE)
_LABEL = re.compile("labels?|click(ed)?|is_?click(ed)?|target|y", re.IGNORECASE)
_TIME_WORDS = {"time", "timestamp", "date", "datetime", "hour", "day", "epoch", "created", "at", "dt", "ds", "ts"}
_DATE = re.compile(r"(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{4}|\d\d?/\d\d?/\d\d)([ T].*)?")
# Since 1970, or as in 20240131 and Avazu's 14102100. An hour of the day or a duration is neither.
_TIME_NUMBER = re.compile(r"1\d{9}(\d{3})*(\.\d+)?|(19|20)?\d\d(0[1-9]|1[0-2])[0-3]\d(\d\d){0,3}")


class ClickOptions(TableOptions):
    label_column: str | None = None
    continuous: str | None = None
    categorical: str | None = None
    min_count: int
    max_ids: int


class ClickColumns(Stored):
    label: str
    continuous: list[str]
    categorical: list[str]
    time: list[str] = []  # the column, or those that make it up
    sizes: list[int] = []  # of each category's table, whose row 0 stands for all rare and new ids
    rows: dict[str, int] = {}  # by split
    unlabelled: list[str] = []  # test files that cannot be scored, such as Kaggle's
    held_out: str = ""  # how, if some split was not given
    dropped: dict[str, int] = {}  # rows, by reason
    remarks: list[str] = []  # on files that were not read
    encoding: str = (
        "A number x becomes sign(x) ln(1 + |x|), and a missing one 0. An id becomes its number in ids.parquet, where "
        "categories count from 0, and any other id 0."
    )

    @property
    def is_criteo(self) -> bool:
        return [name.upper() for name in (*self.continuous, *self.categorical)] == _CRITEO[1:]


def known_names(names: Sequence[str], wanted: Sequence[str | None]) -> int:
    """Counts the names of a label or of Criteo's inputs, and the `wanted` ones, which may be lists as in "a,b"."""
    given = {name.casefold() for text in wanted for name in _listed(text)}
    plain = [name.strip().casefold() for name in names]
    return sum(name in ("i1", "c1") or name in given or bool(_LABEL.fullmatch(name)) for name in plain)


def names_of(head: Head) -> list[str]:
    stored = len(head.names) - len(head.keys)
    if head.has_header:
        return head.names
    if stored not in (39, 40):
        raise InputError(f"{head.entry} has {stored} column(s) and no header. Criteo's have 40. Add a header.")
    return [*_CRITEO[-stored:], *head.keys]


def choose_layout(head: Head, options: ClickOptions) -> ClickColumns:
    """By the options; or else by Criteo's names; or else, in Parquet, floats are continuous and the rest categories."""
    names = names_of(head)
    label, time = _label(head, names, options), _time(head, names, options)
    others = [name for name in names if name not in (label, *time, *head.keys, "")]  # pandas' index has no name.
    continuous, categorical = _listed(options.continuous), _listed(options.categorical)
    if not (continuous or categorical):
        continuous, categorical = _usual_inputs(head, others)
    if label.casefold() in (name.casefold() for name in (*continuous, *categorical)):
        raise InputError(f"{label} is the label, so as an input it would give the answer away. Leave it out.")
    if not categorical:
        raise InputError(
            f"{head.entry}: which columns are categories? Say --set categorical=A,B and --set continuous=C,D, from: "
            f"{', '.join(others)}."
        )
    return ClickColumns(label=label, continuous=continuous, categorical=categorical, time=time)


def columns_of(head: Head, layout: ClickColumns, labelled: bool) -> dict[str, Column]:
    """Finds the layout's columns in a file by their names. Rows that are not `labelled` need no time either."""
    places: dict[str, list[int]] = {}
    for place, name in enumerate(names_of(head)):
        places.setdefault(name.casefold(), []).append(place)

    def place_of(name: str) -> int:
        if name.casefold() not in places:
            raise InputError(f"{head.entry}: {unknown('column', name, places)}")
        if len(places[name.casefold()]) > 1:
            raise InputError(f"{head.entry} has two columns named {name!r}. Rename one.")
        return places[name.casefold()][0]

    columns = {
        "label": Column("label", (place_of(layout.label),) if labelled else ()),
        "time": Column("time", tuple(map(place_of, layout.time if labelled else ()))),
        "numbers": Column("number", tuple(map(place_of, layout.continuous)), is_list=True),
        "ids": Column("category", tuple(map(place_of, layout.categorical)), is_list=True),
    }
    return {role: column for role, column in columns.items() if column.places}


def _label(head: Head, names: list[str], options: ClickOptions) -> str:
    if given := options.label_column:
        return next((name for name in names if name.casefold() == given.casefold()), given)
    labels = list(filter(_LABEL.fullmatch, names))
    if len(labels) != 1:
        raise InputError(
            f"{head.entry}: which column is the label? Say it with --set label_column=NAME, if it has one."
        )
    return labels[0]


def _time(head: Head, names: list[str], options: ClickOptions) -> list[str]:
    """Takes a column for the time if its name and its values both say so, and asks if only one of them does."""
    given, where = options.time_column, str(head.entry)
    if given and given.lower() == "none":
        return []
    if places := given_places("time", given, names, where) if given else usual_places("time", names, {}, where):
        return [names[place] for place in places]
    sure, possible = [], []
    for place, name in enumerate(names):
        values = [row[place].strip() for row in head.rows if place < len(row) and row[place].strip()]
        is_named = not _TIME_WORDS.isdisjoint(map(str.lower, re.findall("[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)))
        is_typed = place < len(head.types) and (
            types.is_timestamp(head.types[place]) or types.is_date(head.types[place])
        )
        is_dated = is_typed or _all_match(_DATE, values)
        if is_named and (is_dated or _all_match(_TIME_NUMBER, values)):
            sure.append(name)
        elif is_dated or (name.lower() == "day" and values and values[0].isdecimal()):
            possible.append(name)
    if len(sure) > 1 or (possible and not sure):
        raise InputError(
            f"{head.entry}: is the time of a row in {' or '.join(map(repr, sure or possible))}? The latest rows are "
            "held out. Choose with --set time_column=NAME, or time_column=none."
        )
    return sure


def _all_match(pattern: re.Pattern[str], values: list[str]) -> bool:
    return bool(values) and all(map(pattern.fullmatch, values))


def _usual_inputs(head: Head, names: list[str]) -> tuple[list[str], list[str]]:
    if all(map(_CRITEO_INPUT.fullmatch, names)):
        return [name for name in names if name[0] in "Ii"], [name for name in names if name[0] in "Cc"]
    if not head.types:
        return [], []
    kinds = dict(zip(head.names, head.types, strict=False))
    is_number = {name: types.is_floating(kinds[name]) or types.is_decimal(kinds[name]) for name in names}
    return [name for name in names if is_number[name]], [name for name in names if not is_number[name]]


def _listed(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]
