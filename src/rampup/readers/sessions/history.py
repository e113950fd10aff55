"""What is known of the items and side features at each stage, from the training files up to it and from no others."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from rampup.errors import InputError
from rampup.readers.sessions.columns import Clicks, SessionColumns
from rampup.readers.sessions.protocols import Stage

UNKNOWN = -1

Numbers = NDArray[np.int64]


class Vocabulary:
    """Numbers ids in the order in which they become known, so that those known at any stage are the first so many."""

    def __init__(self, min_count: int) -> None:
        self._min_count = min_count
        self._ids, self._counts, self._numbers = np.zeros((3, 0), np.int64)  # sorted by id
        self.sizes: list[int] = []  # by stage
        self.clicks: list[Numbers] = []  # by stage, of each known id until then

    def count(self, ids: NDArray[Any]) -> None:
        distinct, counts = np.unique(ids.astype(np.int64), return_counts=True)
        new = np.setdiff1d(distinct, self._ids, assume_unique=True)
        places = self._ids.searchsorted(new)
        self._ids, self._counts = np.insert(self._ids, places, new), np.insert(self._counts, places, 0)
        self._numbers = np.insert(self._numbers, places, UNKNOWN)
        self._counts[self._ids.searchsorted(distinct)] += counts

    def end_stage(self) -> None:
        new, before = (self._numbers == UNKNOWN) & (self._counts >= self._min_count), max(self.sizes, default=0)
        self._numbers[new] = before + np.arange(new.sum())
        self.sizes.append(before + int(new.sum()))
        self.clicks.append(self._counts[self._places_by_number()])

    def _places_by_number(self) -> Numbers:
        known = np.flatnonzero(self._numbers != UNKNOWN)
        return known[self._numbers[known].argsort()]

    def decode(self, stage: int) -> Numbers:
        """The ids that are known at a stage, by their numbers."""
        ids: Numbers = self._ids[self._places_by_number()][: self.sizes[stage]]
        return ids

    def encode(self, ids: NDArray[Any], stage: int) -> Numbers:
        ids, (low, high) = ids.astype(np.int64), self._ids[[0, -1]].tolist()
        # Ids without gaps need no search, which in a large vocabulary is mostly cache misses.
        places = (ids - low if high - low + 1 == len(self._ids) else self._ids.searchsorted(ids)).clip(
            0, len(self._ids) - 1
        )
        numbers = self._numbers[places]
        return np.where((self._ids[places] == ids) & (numbers < self.sizes[stage]), numbers, UNKNOWN)


@dataclass(frozen=True)
class Counts:
    """Of the items that are known at one stage."""

    clicks: Numbers
    transitions: csr_array  # from a row's item to a column's

    @cached_property
    def popularity_ranks(self) -> Numbers:
        """From 1. A tie counts against the item."""
        return len(self.clicks) - np.sort(self.clicks).searchsorted(self.clicks)

    def markov_ranks(self, previous: Numbers, targets: Numbers) -> Numbers:
        """By how often an item followed the previous one, and then by popularity."""
        followers = self.transitions[previous.clip(min=0)].tocoo()
        row, item, times = (each[previous[followers.row] != UNKNOWN] for each in (*followers.coords, followers.data))
        own_times = np.bincount(row, times * (item == targets[row]), minlength=len(targets))
        as_popular = self.clicks[item] >= self.clicks[targets[row]]
        before = (times > own_times[row]) | ((times == own_times[row]) & as_popular)
        # A target that never followed comes after all that did, and after the others that are as popular.
        counted = np.bincount(row[np.where(own_times[row], before, ~as_popular)], minlength=len(targets))
        return np.where(own_times, 0, self.popularity_ranks[targets]) + counted


class History:
    def __init__(self, stages: Sequence[Stage], columns: SessionColumns, max_length: int, min_count: int) -> None:
        self.columns, self.max_length, self._stages = columns, max_length, stages
        self.items = Vocabulary(min_count)
        self.vocabularies = {columns.items: self.items} | {name: Vocabulary(1) for name in columns.categorical}
        moments = {name: np.zeros(3) for name in columns.continuous}
        self._scales: list[dict[str, tuple[float, float]]] = []
        for number in range(len(stages)):
            for clicks in self._read(number):
                for name, vocabulary in self.vocabularies.items():
                    vocabulary.count(clicks.columns[name])
                for name in moments:
                    values = _squashed(clicks.columns[name])
                    moments[name] += [np.sum(values[np.isfinite(values)] ** power) for power in range(3)]
            for vocabulary in self.vocabularies.values():
                vocabulary.end_stage()
            self._scales.append({name: _mean_and_spread(*each) for name, each in moments.items()})
        if not self.items.sizes[0]:
            raise InputError(f"At first no item has {min_count} clicks to train on. Lower min_count.")
        self._counted_stages, self._transitions = 0, self._no_transitions()

    def standardised(self, name: str, values: NDArray[Any], stage: int) -> NDArray[np.float32]:
        """On a log scale, by the mean and spread so far. A missing value is the mean."""
        mean, spread = self._scales[stage][name]
        scaled = np.nan_to_num((_squashed(values) - mean) / spread, posinf=0, neginf=0)
        return np.asarray(scaled.clip(-10, 10), np.float32)

    def counts(self, stage: int) -> Counts:
        """Reads the training files again, though each only once if the stages are asked for in order."""
        if stage + 1 < self._counted_stages:
            self._counted_stages, self._transitions = 0, self._no_transitions()
        for clicks in self._read(*range(self._counted_stages, stage + 1), names=[self.columns.items]):
            self._transitions = self._transitions + self._transitions_in(clicks)
        self._counted_stages, known = stage + 1, self.items.sizes[stage]
        return Counts(self.items.clicks[stage], self._transitions[:known, :known])

    def _no_transitions(self) -> csr_array:
        size = self.items.sizes[-1]
        return csr_array((size, size), dtype=np.int32)

    def _transitions_in(self, clicks: Clicks) -> csr_array:
        items, size = self.items.encode(clicks.columns[self.columns.items], -1), self.items.sizes[-1]
        sessions = np.arange(len(clicks.offsets) - 1).repeat(np.diff(clicks.offsets))
        pairs = (sessions[:-1] == sessions[1:]) & (items[:-1] != UNKNOWN) & (items[1:] != UNKNOWN)
        ends = items[:-1][pairs].astype(np.int32), items[1:][pairs].astype(np.int32)
        return csr_array((np.ones(pairs.sum(), np.int32), ends), shape=(size, size))

    def _read(self, *stages: int, names: Sequence[str] = ()) -> Iterator[Clicks]:
        paths: Iterable[Any] = (path for number in stages for path in self._stages[number].train)
        return (clicks for path in paths for clicks in self.columns.read(path, self.max_length, names))


def _squashed(values: NDArray[Any]) -> NDArray[np.float64]:
    squashed: NDArray[np.float64] = np.copysign(np.log1p(np.abs(values, dtype=np.float64)), values)
    return squashed


def _mean_and_spread(count: float, total: float, squares: float) -> tuple[float, float]:
    mean = total / max(1, count)
    variance = squares / max(1, count) - mean**2
    return mean, variance**0.5 if variance > 1e-12 else 1
