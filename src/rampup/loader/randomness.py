"""Random numbers that are a function of what they are for, and of nothing that came before."""

import hashlib
import math
import random
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from rampup.errors import InputError

Size = int | tuple[int, ...] | None

GOLDEN, MIXERS = 0x9E3779B97F4A7C15, (0xBF58476D1CE4E5B9, 0x94D049BB133111EB)  # SplitMix64's constants


@lru_cache(maxsize=256)
def key(*parts: int | str) -> int:
    """A 64-bit key for `parts`. Unlike `seed + epoch`, it never makes one seed replay another."""
    digest = hashlib.blake2b("/".join(map(str, parts)).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def hashes(numbers: NDArray[np.integer[Any]], key: int) -> NDArray[np.uint64]:
    """Entry n of the SplitMix64 stream that starts at `key`, for each n in `numbers`."""
    bits = numbers.astype(np.uint64)
    bits *= GOLDEN
    bits += key
    bits ^= bits >> 30
    bits *= MIXERS[0]
    bits ^= bits >> 27
    bits *= MIXERS[1]
    bits ^= bits >> 31
    return bits


class RowRandom:
    """The `rng` of a transform. A row's draws are the same in any batch, on any rank and after any resume.

    The methods follow `numpy.random.Generator`, but draw one value per row by default. A `size` starts with the
    number of rows. Floats are float32.
    """

    def __init__(self, rows: NDArray[np.int64], key: int, batch: int | None = None) -> None:
        self._rows, self._key, self._batch = rows, key, batch
        self._draws = self._subsets = 0

    @cached_property
    def shared(self) -> np.random.Generator:
        """For draws that all rows of a step have in common. Every rank and micro-batch of it gets the same ones."""
        if self._batch is None:
            raise InputError("rng.shared needs one batch, and a range's rows are made for several. Pass an array.")
        return np.random.default_rng([self._key, self._batch])

    def __getitem__(self, chosen: Any) -> Self:
        """A new generator for some of the rows, to redraw rejected values without disturbing the other rows."""
        self._subsets += 1
        return type(self)(self._rows[chosen], key(self._key, "subset", self._subsets))

    def integers(
        self, low: Any, high: Any = None, size: Size = None, dtype: DTypeLike = np.int64
    ) -> NDArray[np.integer[Any]]:
        """Whole numbers from `low` up to but not including `high`, or from 0 if only one bound is given."""
        low, high = (0, low) if high is None else (low, high)
        width = np.asarray(high - low, dtype=np.int64)
        if np.count_nonzero(width < 1):
            raise InputError("rng.integers needs low < high.")
        bits = self._bits(size)
        bits %= width.view(np.uint64)
        drawn: NDArray[np.integer[Any]] = (bits.view(np.int64) + low).astype(dtype, copy=False)
        return drawn

    def random(self, size: Size = None) -> NDArray[np.float32]:
        """Uniform in [0, 1)."""
        return (self._bits(size) >> 40).astype(np.float32) * np.float32(2**-24)

    def uniform(self, low: float = 0.0, high: float = 1.0, size: Size = None) -> NDArray[np.float32]:
        return np.float32(low) + np.float32(high - low) * self.random(size)

    def normal(self, loc: float = 0.0, scale: float = 1.0, size: Size = None) -> NDArray[np.float32]:
        radius = np.sqrt(-2 * np.log1p(-self.random(size)))
        drawn: NDArray[np.float32] = np.float32(loc) + np.float32(scale) * radius * np.cos(math.tau * self.random(size))
        return drawn

    def _bits(self, size: Size) -> NDArray[np.uint64]:
        shape, draw_key = self._next_draw(size)
        per_row = math.prod(shape[1:])
        numbers = self._rows if per_row == 1 else self._rows[:, None] * per_row + np.arange(per_row)
        return hashes(numbers, draw_key).reshape(shape)

    def _next_draw(self, size: Size) -> tuple[tuple[int, ...], int]:
        """Gives its shape and its key."""
        count = len(self._rows)
        shape = (count,) if size is None else tuple(np.atleast_1d(size).tolist())
        if shape[:1] != (count,):
            raise InputError(f"rng draws for each row, so size={size} must start with the batch's {count} rows.")
        self._draws += 1
        return shape, key(self._key, self._draws)


@contextmanager
def lent_generators() -> Iterator[Callable[[int], None]]:
    """Lends out the global generators and puts them back as they were, so that dropout does not notice."""
    torch = sys.modules.get("torch")
    saved = random.getstate(), np.random.get_state(), torch and torch.get_rng_state()

    def seed(value: int) -> None:
        random.seed(value)
        np.random.seed(value >> 32)
        if torch:
            torch.default_generator.manual_seed(value)

    try:
        yield seed
    finally:
        random.setstate(saved[0])
        np.random.set_state(saved[1])
        if torch:
            torch.set_rng_state(saved[2])


def generator_positions() -> tuple[object, ...]:
    """A value that changes with every draw from the global generator of Python, NumPy or torch."""
    torch = sys.modules.get("torch")
    _, words, *place = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), place, torch and torch.get_rng_state().numpy().tobytes()
