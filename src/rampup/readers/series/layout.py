"""How a table holds its series: a row for each series and time, a column for each series, or a row for each."""

import re
from collections.abc import Sequence
from itertools import groupby
from typing import Literal, NamedTuple

from pyarrow import types

from rampup.errors import InputError, unknown
from rampup.readers.options import TableOptions
from rampup.readers.tables.loading import place_of
from rampup.readers.tables.raw import Column, Head

_IDS = ("id", "unique_id", "series_id", "series", "item_id")
_TIMES = ("timestamp", "datetime", "date", "time", "ds", "period", "month", "year", "step", "time_idx", "t")
_TARGETS = ("target", "y", "value")
_DATE = re.compile(r"\s*(\d{4}[-/]\d\d?([-/]\d\d?)?|\d\d?[-/.](\d\d?|[A-Za-z]{3})[-/.]\d{2,4})([ T].*)?")
_NUMBER = re.compile(r"\s*[-+$€£]?[\d.,'\s]*\d([eE][-+]?\d+)?\s*|\s*(na|n/a|nan|null|none|-)?\s*", re.IGNORECASE)
_COUNT = re.compile(r"\s*-?\d{1,7}(\.0+)?\s*")  # A longer number is a date or counts seconds.


class SeriesOptions(TableOptions):
    """Several columns are named as in "a,b"."""

    id_column: str | None = None
    target_column: str | None = None
    static: str | None = None
    known: str | None = None
    observed: str | None = None
    gaps: Literal["refuse", "split", "close"] = "refuse"

    def names(self) -> set[str]:
        given = (self.id_column, self.time_column, self.target_column, self.static, self.known, self.observed)
        return {*_IDS, *_TIMES, *_TARGETS, *(name.casefold() for text in given for name in _listed(text))}


class Covariate(NamedTuple):
    name: str
    role: str  # static, known or observed
    is_category: bool


class Layout(NamedTuple):
    id: str | None
    time: tuple[str, ...]  # Without any, the rows or the columns are in order of time.
    is_dated: bool  # Otherwise its times count steps.
    targets: tuple[str, ...]  # Each is a series. If there are none, a row is one.
    covariates: tuple[Covariate, ...]
    unused: tuple[str, ...]
    is_by_file: bool = False  # Each file has series of its own, which are named after it.

    def columns(self, head: Head) -> dict[str, Column]:
        columns = {}
        if self.id:
            columns["id"] = Column("id", _places(head, [self.id]))
        if self.time:
            columns["time"] = Column("time" if self.is_dated else "number", _places(head, self.time))
        others = tuple(place for place, name in enumerate(head.names) if name != self.id)
        columns["targets"] = Column("number", _places(head, self.targets) or others, is_list=True)
        for number, each in enumerate(self.covariates):
            columns[f"covariate {number}"] = Column(
                "category" if each.is_category else "number", _places(head, [each.name])
            )
        return columns


def choose_layout(head: Head, options: SeriesOptions) -> Layout:
    names = head.names
    time = _named(head, options.time_column) if options.time_column != "none" else ()
    time = time or (() if options.time_column else _usual_time(head))
    roles = {role: _named(head, getattr(options, role)) for role in ("static", "known", "observed")}
    covariates = tuple(
        Covariate(name, role, not _is_numeric(head, name)) for role, some in roles.items() for name in some
    )
    free = [name for name in names if name not in (*time, *(each.name for each in covariates)) and name]
    words = [name for name in free if not _is_numeric(head, name)]
    id_column = (
        next(iter(_named(head, options.id_column)), None)
        or _first(free, _IDS)
        or (words[0] if len(words) == 1 and not _is_an_input(head, words[0], time) else None)
    )
    if not id_column and words and not options.target_column:
        raise InputError(
            f"{head.entry} has text in {', '.join(words)}. Say which tells the series apart with --set id_column=NAME."
        )
    numeric = [name for name in free if name not in (id_column, *words) and not name.startswith("Unnamed: 0")]
    targets = _named(head, options.target_column) or tuple(filter(None, [_first(numeric, _TARGETS)]))
    if leaked := set(targets) & {each.name for each in covariates}:
        raise InputError(f"{leaked.pop()} is both the target and an input beside it. Name it once.")
    if id_column and not (time or targets or covariates) and len(numeric) > 2 and _are_distinct(head, id_column):
        return Layout(id_column, (), False, (), (), ())
    if not targets and (not numeric or (id_column and len(numeric) > 1)):
        raise InputError(
            f"{head.entry} has the columns {', '.join(names)}. Say which to forecast with --set target_column=NAME."
        )
    targets = targets or tuple(numeric)
    is_dated = bool(time) and (len(time) > 1 or bool(options.time_format) or not _counts_steps(head, time[0]))
    return Layout(
        id_column,
        time,
        is_dated,
        targets,
        covariates,
        tuple(name for name in free if name not in (id_column, *targets)),
    )


def _listed(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def _named(head: Head, text: str | None) -> tuple[str, ...]:
    return tuple(head.names[place] for place in _places(head, _listed(text)))


def _places(head: Head, names: Sequence[str]) -> tuple[int, ...]:
    places = []
    for name in names:
        if (place := head.names.index(name) if name in head.names else place_of(head.names, [name])) is None:
            raise InputError(f"{head.entry}: {unknown('column', name, head.names)}")
        places.append(place)
    return tuple(places)


def _first(names: Sequence[str], usual: Sequence[str]) -> str | None:
    return None if (place := place_of(names, usual)) is None else names[place]


def _cells(head: Head, name: str) -> list[str]:
    place = head.names.index(name)
    return [row[place] for row in head.rows if place < len(row) and row[place].strip() and row[place] != name]


def _type_of(head: Head, name: str) -> object:
    place = head.names.index(name)
    return head.types[place] if place < len(head.types) else None


def _usual_time(head: Head) -> tuple[str, ...]:
    date, clock = _first(head.names, ["date"]), _first(head.names, ["time"])
    if date and clock:
        return date, clock
    dated = [name for name in head.names if _holds_dates(head, name)]
    return tuple(filter(None, [_first(dated, _TIMES) or next(iter(dated), None) or _first(head.names, _TIMES)]))


def _holds_dates(head: Head, name: str) -> bool:
    if (kind := _type_of(head, name)) and types.is_temporal(kind):
        return True
    return bool(cells := _cells(head, name)) and all(map(_DATE.fullmatch, cells))


def _counts_steps(head: Head, name: str) -> bool:
    return not _holds_dates(head, name) and all(map(_COUNT.fullmatch, _cells(head, name)))


def _is_numeric(head: Head, name: str) -> bool:
    """Most values decide, so that one wrong cell gets an error of its own."""
    if name in head.keys or _holds_dates(head, name):
        return False
    if (kind := _type_of(head, name)) and (types.is_dictionary(kind) or types.is_boolean(kind)):
        return False
    cells = _cells(head, name)
    return 2 * sum(bool(_NUMBER.fullmatch(cell)) for cell in cells) >= len(cells)


def _is_an_input(head: Head, name: str, time: tuple[str, ...]) -> bool:
    """A weekday's values come and go within one run of times, and a series' name does not."""
    times, cells = list(zip(*(_cells(head, each) for each in time), strict=False)), _cells(head, name)
    return bool(times) and len(set(times)) == len(times) and len(list(groupby(cells))) > len(set(cells))


def _are_distinct(head: Head, name: str) -> bool:
    return len(set(cells := _cells(head, name))) == len(cells)
