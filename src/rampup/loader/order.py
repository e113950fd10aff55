"""The order of rows in an epoch: a pure function of (seed, epoch, row count), whatever the batch or world size."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rampup.loader.randomness import hashes, key
from rampup.world import World

BLOCK = 2**16  # Positions are turned into rows this many at a time.
HASH_FACTORS = 0x7FEB352D, 0x846CA68B  # of Chris Wellons's lowbias32
_ROUNDS = 4


class Span(NamedTuple):
    """Positions `start` to `stop` of an epoch: one global batch."""

    epoch: int
    start: int
    stop: int
    batch: int = 0  # where the step's batch starts, of which this may be a part

    def share(self, world: World) -> "Span":
        """This rank's part. Shares differ by one row at most, and the low ranks get the larger ones."""
        each, extra = divmod(self.stop - self.start, world.size)
        start = self.start + world.rank * each + min(world.rank, extra)
        return Span(self.epoch, start, start + each + (world.rank < extra))

    def cut(self, size: int) -> list["Span"]:
        starts = range(self.start, self.stop, size)
        return [Span(self.epoch, start, min(start + size, self.stop), self.batch) for start in starts]


# Gives the rows at a span's positions, from the number of rows and the seed.
Order = Callable[[Span, int, int | None], NDArray[np.int64]]


class Shards(NamedTuple):
    """Fixed contiguous shards, with DALI's boundaries and rotation.

    Shard k of S holds rows `k * N // S` up to `(k + 1) * N // S`. The epoch takes a row from each shard in turn.
    """

    stick: bool

    def rows(self, count: int, world: World, epoch: int) -> range:
        shard = self._shard(world, epoch)
        return range(shard * count // world.size, (shard + 1) * count // world.size)

    def share(self, count: int, world: World, span: Span) -> Span:
        """A rank's part of a global batch, as positions within its shard."""
        shard = self._shard(world, span.epoch)
        # The shards that are a row longer go first, so that the last round has no gaps.
        longer_before = shard * (count % world.size) // world.size
        is_longer = len(self.rows(count, world, span.epoch)) > count // world.size
        turn = longer_before if is_longer else count % world.size + shard - longer_before
        return Span(span.epoch, -((turn - span.start) // world.size), -((turn - span.stop) // world.size))

    def _shard(self, world: World, epoch: int) -> int:
        return world.rank if self.stick else (world.rank + epoch) % world.size


def rows_at(span: Span, count: int, seed: int | None) -> NDArray[np.int64]:
    """The rows at a span's positions, among `count` rows shuffled by `seed`, or in file order if it is None.

    No permutation is stored, so the memory needed does not grow with the data.
    """
    if seed is None or span.start == span.stop:
        return np.arange(span.start, span.stop, dtype=np.int64)
    blocks = range(span.start // BLOCK, (span.stop - 1) // BLOCK + 1)
    parts = [_block(count, seed, span.epoch, n)[max(0, span.start - n * BLOCK) : span.stop - n * BLOCK] for n in blocks]
    return parts[0].copy() if len(parts) == 1 else np.concatenate(parts)


class OwnRows:
    """`rows_at` for one of several ranks, which computes only its own shares.

    Small ones are computed several at a time, on the guess that the next batches are like this one.
    """

    def __init__(self, count: int, seed: int) -> None:
        self._count, self._seed = count, seed
        self._ahead: dict[Span, NDArray[np.int64]] = {}
        self._at_once = 1

    def of(self, span: Span, world: World) -> NDArray[np.int64]:
        share = span.share(world)
        if share not in self._ahead:
            length, stride = share.stop - share.start, span.stop - span.start
            self._at_once = 1 if self._ahead else min(2 * self._at_once, max(1, BLOCK // max(1, length)))
            starts = np.arange(share.start, self._count - length + 1, stride)[: self._at_once]
            rows = Cipher(self._count, self._seed, span.epoch).rows((starts[:, None] + np.arange(length)).ravel())
            spans = (Span(span.epoch, start, start + length) for start in starts.tolist())
            self._ahead = dict(zip(spans, rows.reshape(len(starts), length), strict=True))
        return self._ahead.pop(share)


@lru_cache(maxsize=4)
def _block(count: int, seed: int, epoch: int, block: int) -> NDArray[np.int64]:
    positions = np.arange(block * BLOCK, min((block + 1) * BLOCK, count), dtype=np.int64)
    if count <= BLOCK:
        return np.argsort(hashes(positions, key(seed, epoch, "order")), kind="stable")
    return Cipher(count, seed, epoch).rows(positions)


class Cipher:
    """The order of more than a block of rows: a Feistel network over the (high, low) halves of a position.

    Each half is shifted by a hash of the other, which is reversible.
    """

    def __init__(self, count: int, seed: int, epoch: int) -> None:
        self.count, self.low_bits = count, count.bit_length() // 2
        self.highs = math.ceil(count / (1 << self.low_bits))
        self.round_keys = [key(seed, epoch, "order", number) for number in range(_ROUNDS)]

    def rows(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """The network permutes slightly more than `count` numbers.

        Applying it again to those that land outside ("cycle walking") leaves a permutation of exactly `count`.
        """
        rows = self._enciphered(positions)
        while len(outside := np.flatnonzero(rows >= self.count)):
            rows[outside] = self._enciphered(rows[outside])
        return rows

    def landings(self) -> NDArray[np.int64]:
        """Gives the row at which the walk ends, from each number outside. One that no walk reaches gets any number."""
        rows = np.arange(self.count, self.highs << self.low_bits)
        before = len(rows) + 1
        while 0 < len(outside := np.flatnonzero(rows >= self.count)) < before:
            rows[outside], before = self._enciphered(rows[outside]), len(outside)
        return rows

    def _enciphered(self, numbers: NDArray[np.int64]) -> NDArray[np.int64]:
        low_bits, highs = self.low_bits, self.highs
        high, low = (numbers >> low_bits).astype(np.uint32), (numbers & (1 << low_bits) - 1).astype(np.uint32)
        for round_key in self.round_keys:
            high += (_hash32(low, round_key >> 32) >> highs.bit_length()) * highs >> (32 - highs.bit_length())
            np.minimum(high, high - highs, out=high)  # Modulo `highs`: an unsigned difference below 0 is huge.
            low ^= _hash32(high, round_key & 0xFFFFFFFF) >> (32 - low_bits)
        rows: NDArray[np.int64] = (high.astype(np.int64) << low_bits) | low
        return rows


def _hash32(values: NDArray[np.uint32], key: int) -> NDArray[np.uint32]:
    """A hash whose high bits are well mixed."""
    bits = values ^ np.uint32(key)
    bits *= HASH_FACTORS[0]
    bits ^= bits >> 15
    bits *= HASH_FACTORS[1]
    return bits
