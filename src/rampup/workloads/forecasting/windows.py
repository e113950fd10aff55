"""From series to windows: a stretch of history, and the horizon that follows it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.randomness import RowRandom, hashes, key
from rampup.readers.series.reading import Series, SeriesTable
from rampup.readers.splits import SPLITS, to_hold_out
from rampup.workloads.catalogue import Batch
from rampup.workloads.forecasting.model import Variable, Variables

_HELD_SHARE = 10  # One part in so many of the time is held out for a split that is not given.
_MOST_SCORED = 50_000  # windows of a split, as in the paper
_DAY = 86_400e6  # microseconds
_CALENDAR = {"day": _DAY, "week": 7 * _DAY, "year": 365.2425 * _DAY}
ROLES = ("static", "known", "observed")


def splits_of(table: SeriesTable, horizon: int, where: object) -> list[NDArray[np.int64]]:
    """Gives, for each series, the place in `SPLITS` of each observed time. The latest training times are held out.

    Where times are given, all series are cut at the same one, so that no series shows another's future.
    """
    names = list(SPLITS)
    splits = [table.file_splits[each.files[: each.observed]] for each in table.series]
    lacking = to_hold_out({names[number] for number in table.file_splits}, where)
    for each, own in zip(table.series, splits, strict=True):
        if (np.diff(own) < 0).any():
            file = table.file_names[each.files[np.argmax(np.diff(own) < 0)]]
            raise InputError(f"{file} is held out, but the series {each.name} trains on later times. Split it by time.")
    trained = [each.times[: len(own)][own == 0] for each, own in zip(table.series, splits, strict=True)]
    everyones = np.unique(np.concatenate(trained))
    for own, times in zip(splits, trained, strict=True):
        axis = everyones if table.layout.time else times
        held = horizon * max(1, len(axis) // _HELD_SHARE // horizon)
        from_the_end = len(axis) - 1 - np.searchsorted(axis, times)
        own[: len(times)] = np.maximum(0, len(lacking) - from_the_end // held)
    return splits


@dataclass(frozen=True)
class Encoding:
    """What training has shown of the variables. Category 0 stands for all that it has not seen."""

    variables: Variables
    names: dict[str, list[str]]  # of the variables, by role
    categories: dict[str, list[str]]  # by variable
    scales: dict[str, float]  # by series

    @classmethod
    def of(cls, table: SeriesTable, splits: Sequence[NDArray[np.int64]]) -> "Encoding":
        trained = [each[: int((own == 0).sum())] for each, own in zip(table.series, splits, strict=True)]
        trained = [each for each in trained if len(each.times)]
        columns = [_columns(table, each) for each in trained]
        variables: dict[str, list[Variable]] = {role: [] for role in ROLES}
        categories = {}
        for role in ROLES:
            for name in columns[0][role]:
                values = np.concatenate([each[role][name] for each in columns])
                if values.dtype == object:
                    categories[name] = sorted(set(values))
                    variables[role].append(Variable(categories=1 + len(categories[name])))
                else:
                    variables[role].append(Variable(0, float(values.mean()), float(values.std()) or 1))
        variables["observed"][0] = Variable()  # The model scales the target by its series.
        targets: dict[str, list[NDArray[Any]]] = {}
        for each in trained:
            targets.setdefault(each.name, []).append(each.target)
        scales = {name: _spread(np.concatenate(parts)) for name, parts in targets.items()}
        return cls(Variables(**variables), {role: list(columns[0][role]) for role in ROLES}, categories, scales)

    def arrays(self, table: SeriesTable, series: Series) -> dict[str, NDArray[np.float32]]:
        """Gives times x variables for each role. The static ones have only one time."""
        columns = _columns(table, series)
        return {
            role: np.column_stack([self._numbers(name, values) for name, values in columns[role].items()]).astype(
                np.float32
            )
            for role in ROLES
        }

    def _numbers(self, name: str, values: NDArray[Any]) -> NDArray[Any]:
        if name not in self.categories:
            return values
        known = np.array(self.categories[name], object)
        places = np.searchsorted(known, values).clip(max=len(known) - 1)
        return np.where(known[places] == values, places + 1, 0)


def _spread(values: NDArray[Any]) -> float:
    return float(values.std()) or abs(float(values.mean())) or 1


def _columns(table: SeriesTable, series: Series) -> dict[str, dict[str, NDArray[Any]]]:
    """Besides the table's own, each series has its name, and the place of each time in the day, week and year."""
    columns: dict[str, dict[str, NDArray[Any]]] = {
        "static": {"(series)": np.array([series.name], object)},
        "known": {},
        "observed": {"(target)": series.target},
    }
    if table.step.unit:
        for name, period in _CALENDAR.items():
            if period > table.step.size * (1 if table.step.unit == "us" else 28 * _DAY):
                angles = series.times.astype(np.int64) / period * 2 * np.pi
                columns["known"] |= {f"({name}, sine)": np.sin(angles), f"({name}, cosine)": np.cos(angles)}
    for covariate, values in zip(table.layout.covariates, series.covariates, strict=True):
        if covariate.role == "static" and (values[: series.observed] != values[0]).any():
            file = table.file_names[series.files[0]]
            raise InputError(
                f"{file}: {covariate.name} changes within {series.name}, so it is not static. Call it observed."
            )
        columns[covariate.role][covariate.name] = values[:1] if covariate.role == "static" else values
    places = (
        ["(place in the window)"]
        if table.step.unit
        else ["(season, sine)", "(season, cosine)", "(place in the window)"]
    )
    columns["known"] |= dict.fromkeys(places, np.zeros(len(series.times)))  # Each window fills them in.
    return columns


class Windows:
    """Cuts them from all series, which lie end to end. A row's number says where its horizon begins."""

    def __init__(self, table: SeriesTable, encoding: Encoding, history: int, horizon: int, season: int) -> None:
        self._history, self._horizon, self.series = history, horizon, table.series
        steps = np.arange(-history, horizon)
        angles = 2 * np.pi * steps / season
        in_season = [] if table.step.unit else [np.sin(angles), np.cos(angles)]  # in place of a calendar
        self._places = np.column_stack([*in_season, steps / horizon])
        arrays = [encoding.arrays(table, each) for each in table.series]
        self._values = {role: np.concatenate([each[role] for each in arrays]) for role in ROLES}
        self.offsets = np.cumsum([0, *(len(each.times) for each in table.series)])
        self._trained_scales = np.array([encoding.scales.get(each.name, np.nan) for each in table.series], np.float32)
        self.starts = np.zeros(0, np.int64)

    def add(self, starts: NDArray[np.int64]) -> range:
        """Gives the numbers of these new rows."""
        self.starts = np.append(self.starts, starts)
        return range(len(self.starts) - len(starts), len(self.starts))

    def by_split(self, splits: Sequence[NDArray[np.int64]], most_trained: int) -> dict[str, NDArray[np.int64]]:
        """Training takes every start. Horizons that are scored follow each other, and may look back on any split."""
        found = {}
        for number, split in enumerate(SPLITS):
            parts = []
            for offset, own in zip(self.offsets, splits, strict=False):
                first, stop = np.searchsorted(own, [number, number + 1])
                stride = self._horizon if number else 1
                parts.append(offset + np.arange(max(first, self._history), stop - self._horizon + 1, stride))
            starts = np.concatenate(parts)
            drawn = hashes(starts, key("windows")).argsort()[: _MOST_SCORED if number else most_trained]
            found[split] = np.sort(starts[drawn])
        return found

    def __call__(self, rows: Any, rng: RowRandom, training: bool) -> Batch:
        return dict(rows) if isinstance(rows, Mapping) else self.at(self.starts[rows])

    def at(self, starts: NDArray[np.int64]) -> Batch:
        times = starts[:, None] + np.arange(-self._history, self._horizon)
        series = np.searchsorted(self.offsets, starts, side="right") - 1
        known, observed = self._values["known"][times], self._values["observed"][times[:, : self._history]]
        known[..., -self._places.shape[1] :] = self._places
        scale = self._trained_scales[series]
        for row in np.flatnonzero(np.isnan(scale)):  # A new series has only its history to go by.
            scale[row] = _spread(observed[row, :, 0])
        batch = {"static": self._values["static"][series], "known": known, "observed": observed, "scale": scale}
        return batch | {"future": self._values["observed"][times[:, self._history :], 0], "start": starts}
