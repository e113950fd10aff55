"""Seeded, synthetic sessions with structure that a sequence model can learn."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.randomness import hashes, key
from rampup.readers.cache import cache_entry
from rampup.readers.sessions.days import ITEMS, write_day
from rampup.readers.sessions.schema import write_schema

MAX_SESSIONS, MAX_ITEMS, MAX_DAYS = 20_000_000, 5_000_000, 9999

_REVISION = 1
_LENGTHS = range(2, 21)
_ITEMS_PER_CATEGORY = 100
_SUCCESSORS = 4


def synthetic_days(sessions: int, items: int, days: int) -> Path:
    """A folder of days in the cache. Sessions have 5.5 clicks on average, as REES46's have.

    A click follows the one before to one of its few successors, or stays in the category of the session's first, or
    strays. So a Markov chain beats popularity, and a model that remembers how the session began beats both.
    """
    if not (2 <= days <= min(sessions, MAX_DAYS) and sessions <= MAX_SESSIONS and 2 <= items <= MAX_ITEMS):
        raise InputError(
            f"A synthetic log needs 2 to {MAX_DAYS:,} days, a session or more for each and at most {MAX_SESSIONS:,}, "
            f"and 2 to {MAX_ITEMS:,} items. Change sessions, items or days."
        )
    categories = -(-items // _ITEMS_PER_CATEGORY)

    def make(folder: Path) -> None:
        for day in range(days):
            numbers = np.arange(day * sessions // days, (day + 1) * sessions // days)
            lengths, clicked = _sessions(len(numbers), items, categories, np.random.default_rng([day, _REVISION]))
            prices = (1 + hashes(clicked, key("price")) % 500).astype(np.float32)
            columns = {ITEMS: clicked + 1, "category-list": clicked % categories + 1, "price-list": prices}
            write_day(folder / f"{day + 1:04}", numbers.repeat(lengths), columns)
        write_schema(folder, {ITEMS: items, "category-list": categories}, ["price-list"], _LENGTHS)

    return cache_entry("sessions", ("synthetic", _REVISION, sessions, items, days), make)


def _sessions(count: int, items: int, categories: int, rng: np.random.Generator) -> tuple[NDArray[Any], NDArray[Any]]:
    """The lengths, and all clicks end to end. Item i is in category i mod `categories`, and low ones are popular."""
    lengths = (_LENGTHS[0] - 1 + rng.geometric(0.22, count)).clip(max=_LENGTHS[-1])
    clicks = [(rng.random(count) ** 3 * items).astype(np.int64)]
    for _ in range(_LENGTHS[-1] - 1):
        last, lot = clicks[-1], rng.random(count)
        successor = hashes(last * _SUCCESSORS + rng.integers(_SUCCESSORS, size=count), key("successor")) % items
        akin = clicks[0] % categories + categories * (rng.random(count) ** 3 * (items // categories)).astype(np.int64)
        stray = (rng.random(count) ** 3 * items).astype(np.int64)
        chosen = np.where(lot < 0.3, successor.astype(np.int64), np.where(lot < 0.85, akin, stray))
        clicks.append(np.where(chosen == last, (chosen + 1) % items, chosen))
    return lengths, np.column_stack(clicks)[np.arange(_LENGTHS[-1]) < lengths[:, None]]
