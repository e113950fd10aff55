"""Which user has seen which item, in memory that grows with the pairs and not with users x items."""

from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from rampup.loader.randomness import RowRandom

Ids = NDArray[np.integer[Any]]


class Pairs:
    """A set of (user, item) pairs that can draw a user's unseen items evenly, with no rejection.

    A user with n unseen items draws a number below n. Some of those numbers are seen items, and exactly as many unseen
    items lie at n or above, so each such number stands for one of them.
    """

    def __init__(self, users: Ids, items: Ids, item_count: int) -> None:
        self._item_count = item_count
        keys = np.sort(users.astype(np.int64) * item_count + items)
        keys = keys[np.diff(keys, prepend=-1) > 0]
        users, self._items = (part.astype(np.int32) for part in np.divmod(keys, item_count))
        counts = np.bincount(users)
        self._starts, self._unseen = np.append(0, counts.cumsum()), item_count - counts

        # Line up each user's numbers from n to the last item, one for each pair, and strike out those that are seen.
        ends = self._starts[1:][users]
        high = self._items >= self._unseen[users]
        free = np.ones(len(keys), dtype=np.bool_)
        free[ends[high] - (item_count - self._items[high])] = False
        substitutes = item_count - (ends[free] - np.flatnonzero(free))
        self._substitutes = _Table(keys[~high], substitutes, item_count)

    def items_of(self, user: int) -> Ids:
        return self._items[self._starts[user] : self._starts[user + 1]]

    def draw_absent(self, users: Ids, rng: RowRandom) -> Ids:
        """For each user, one item that is not paired with that user."""
        items = rng.integers(self._unseen.take(users))
        places, substitutes = self._substitutes.look_up(np.multiply(users, self._item_count, dtype=np.int64) + items)
        items[places] = substitutes
        return items

    def as_arrays(self) -> tuple[Ids, NDArray[np.int64]]:
        """Each user's number of unseen items; and each seen pair that can be drawn, then the bits of its substitute."""
        return self._unseen, self._substitutes.entries()


class _Table:
    """A hash table from whole numbers to whole numbers below `limit`, for many look-ups at once.

    A slot holds one key and its value. Keys that share a slot lie side by side in an overflow array instead, and their
    slot holds -2 less their place in it.
    """

    def __init__(self, keys: NDArray[np.int64], values: Ids, limit: int) -> None:
        self._value_bits, self._slot_bits = limit.bit_length(), (len(keys) * 3 // 2 + 1).bit_length()
        self._slots = np.full(2**self._slot_bits, -1)
        slots, entries = self._slot(keys), keys << self._value_bits | values
        self._slots[slots] = entries
        self._slots[slots[self._slots[slots] != entries]] = -2
        crowded = np.flatnonzero(self._slots[slots] == -2)
        crowded = crowded[slots[crowded].argsort()]
        shared, starts, sizes = np.unique(slots[crowded], return_index=True, return_counts=True)
        self._slots[shared] = -2 - starts
        longest = sizes.max(initial=1)
        self._runs = sliding_window_view(np.append(entries[crowded], np.full(longest, -1)), longest)

    def entries(self) -> NDArray[np.int64]:
        """Each key, followed by the bits of its value."""
        everything = np.concatenate([self._slots, self._runs[:, 0]])
        entries: NDArray[np.int64] = everything[everything >= 0]
        return entries

    def look_up(self, keys: NDArray[np.int64]) -> tuple[Ids, Ids]:
        """Which of `keys` are in the table, by their places, and their values."""
        entries = self._slots.take(self._slot(keys))
        shared = (entries < -1).nonzero()[0]
        runs = self._runs[-2 - entries[shared]]
        which, where = (runs >> self._value_bits == keys[shared, None]).nonzero()
        entries[shared[which]] = runs[which, where]
        places = (entries >> self._value_bits == keys).nonzero()[0]
        return places, entries[places] & (2**self._value_bits - 1)

    def _slot(self, keys: NDArray[np.int64]) -> NDArray[np.int64]:
        return (keys.view(np.uint64) * 0x9E3779B97F4A7C15 >> 64 - self._slot_bits).view(np.int64)
