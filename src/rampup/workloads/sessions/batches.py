"""From rows of Parquet to what the model reads and is asked. All of it is worked out on the host."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.loader.ragged import Ragged
from rampup.loader.randomness import RowRandom
from rampup.readers.sessions.history import UNKNOWN, Counts, History


@dataclass(frozen=True)
class Batches:
    """The transform of one stage."""

    history: History
    stage: int
    mask_share: float | None  # None for causal training
    negatives: int | None  # None for the full softmax

    @cached_property
    def counts(self) -> Counts:
        return self.history.counts(self.stage)

    def __call__(self, rows: dict[str, Any], rng: RowRandom, training: bool) -> dict[str, Any]:
        """In evaluation each session is asked for its last item. One of under two clicks is asked nothing."""
        history, columns = self.history, self.history.columns
        offsets, values = columns.clicks({name: rows[name] for name in columns.names}, history.max_length)
        items, *categories = (each.encode(values[name], self.stage) for name, each in history.vocabularies.items())
        lengths = np.diff(offsets)
        row = np.arange(len(lengths)).repeat(lengths)
        position = np.arange(len(row)) - offsets[row]
        is_last = (position == lengths[row] - 1) & (position > 0)

        if self.mask_share is None:  # Each click is asked for the next, so the last is no input.
            wanted = position > 0 if training else is_last
            read, hidden = position < lengths[row] - 1, np.zeros(len(row), np.bool_)
        else:
            wanted = hidden = self._hidden(rng, lengths, row, position) if training else is_last
            read = lengths[row] > 1
        targets = np.flatnonzero(wanted & (items != UNKNOWN) if training else wanted)
        filled = np.arange(position[read].max(initial=0) + 1) < np.bincount(row[read], minlength=len(lengths))[:, None]
        numbers = [history.standardised(name, values[name][read], self.stage) for name in columns.continuous]
        batch = {
            "items": items[read],
            "categories": [ids[read] for ids in categories],
            "numbers": np.column_stack(numbers) if numbers else None,
            "hidden": hidden[read],
            "filled": filled,
            "places": np.flatnonzero(filled),
            "asked": (read.cumsum() - 1)[targets - (self.mask_share is None)],
            "targets": items[targets],
            "target_rows": row[targets],
            "seen": (seen := _seen(np.where(hidden, UNKNOWN, items), position, targets)),
            "known": history.items.sizes[self.stage],
        }
        if "session" in rows:  # for `predict`, which leaves out even the items that are too far back to be read
            everything = rows[columns.items]
            had = Ragged(history.items.encode(everything.values, self.stage), everything.offsets)
            return batch | {"session": rows["session"], "had": had}
        if not training:
            return batch | {"previous": items[targets - 1]}
        return batch | (self._sampled(rng, seen) if self.negatives else {})

    def _hidden(self, rng: RowRandom, lengths: NDArray[Any], row: NDArray[Any], position: NDArray[Any]) -> Any:
        """Clicks at random. Where that hides none or all of a session, just its last is hidden, as in evaluation."""
        hidden = (rng.random((len(lengths), self.history.max_length)) < (self.mask_share or 0))[row, position]
        counts = np.bincount(row[hidden], minlength=len(lengths))
        only_last = (counts == 0) | (counts == lengths)
        return np.where(only_last[row], position == lengths[row] - 1, hidden) & (lengths[row] > 1)

    @cached_property
    def _chances(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of each item to be drawn as a negative, and their running sum."""
        weights = self.history.items.clicks[self.stage] ** 0.5
        return weights / weights.sum(), weights.cumsum() / weights.sum()

    def _sampled(self, rng: RowRandom, seen: dict[str, Any]) -> dict[str, Any]:
        """One set of negatives for the whole step, with the log of how many items each stands for."""
        chances, running = self._chances
        drawn = running.searchsorted(np.sort(rng.shared.random(self.negatives))).clip(max=len(running) - 1)
        negatives, times = np.unique(drawn, return_counts=True)
        places = negatives.searchsorted(seen["item"]).clip(max=len(negatives) - 1)
        among = negatives[places] == seen["item"]
        return {
            "negatives": negatives,
            "log_weights": np.log(times / (len(drawn) * chances[negatives])).astype(np.float32),
            "seen_negatives": (seen["question"][among], places[among]),
        }


def _seen(items: NDArray[Any], position: NDArray[Any], targets: NDArray[Any]) -> dict[str, Any]:
    """For each target, the different items before it in its session, and the clicks since the latest of each."""
    question, age = np.nonzero(np.arange(position.max(initial=0)) < position[targets, None])
    item = items[targets[question] - 1 - age]
    _, latest = np.unique(question << 32 | item + 1, return_index=True)
    latest = latest[item[latest] != UNKNOWN]
    return {"question": question[latest], "age": age[latest], "item": item[latest]}
