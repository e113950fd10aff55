"""The order that a user's sampler gives, as a function of the seed and the epoch, and so alike on every rank."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.order import Span
from rampup.loader.randomness import key, lent_generators


class SampledOrder:
    """Gives *draws*. A row's first draw in an epoch is its number, and each later one is `rows` higher.

    So a row that is drawn twice is augmented in two ways.

    Args:
        rows: Of the dataset.
        loaders_generator: From which each pass over the user's `DataLoader` takes a seed for its workers.
    """

    def __init__(self, sampler: Any, rows: int, loaders_generator: Any = None) -> None:
        if not hasattr(sampler, "__len__") or not len(sampler):
            raise InputError(f"The sampler {type(sampler).__name__} must say how many rows it draws. Give it __len__.")
        self.sampler, self._rows = sampler, rows
        self._generator: Any = getattr(sampler, "generator", None)
        self._is_shared = self._generator is not None and self._generator is loaders_generator
        self._latest: dict[tuple[int, int], NDArray[np.int64]] = {}  # by seed and epoch
        self._generator_states: dict[tuple[int, int], Any] = {}  # at the start of an epoch

    def __len__(self) -> int:
        return len(self.sampler)

    def rows_at(self, span: Span, count: int, seed: int | None) -> NDArray[np.int64]:
        wanted = seed or 0, span.epoch
        if wanted not in self._latest:
            self._latest = {wanted: self._as_draws(self._sampled(*wanted))}
        return self._latest[wanted][span.start : span.stop].copy()

    def require_repeatable(self) -> None:
        if not np.array_equal(self._sampled(0, 0), self._sampled(0, 0)):
            raise InputError(
                f"The sampler {type(self.sampler).__name__} draws other rows each time, so ranks and resumes would "
                "disagree. Have it use the global generator of Python, NumPy or torch, or set_epoch."
            )

    def _sampled(self, seed: int, epoch: int) -> NDArray[np.int64]:
        """A torch generator of the sampler's own goes on from epoch to epoch. At seed 0 it is the script's."""
        if hasattr(self._generator, "get_state"):
            import torch

            first = self._generator if seed == 0 else torch.Generator().manual_seed(key(seed, "sampler") >> 32)
            self._generator_states.setdefault((seed, 0), first.get_state())
            known = max(each for its_seed, each in self._generator_states if its_seed == seed and each <= epoch)
            for number in range(known, epoch + 1):
                self.sampler.generator = generator = torch.Generator().set_state(self._generator_states[seed, number])
                if self._is_shared:
                    torch.empty((), dtype=torch.int64).random_(generator=generator)
                rows = self._one_pass(seed, number)
                self._generator_states[seed, number + 1] = generator.get_state()
            self.sampler.generator = self._generator
            return rows
        return self._one_pass(seed, epoch)

    def _one_pass(self, seed: int, epoch: int) -> NDArray[np.int64]:
        with lent_generators() as set_seed:
            set_seed(key(seed, epoch, "sampler"))
            if hasattr(self.sampler, "set_epoch"):
                self.sampler.set_epoch(epoch)
            rows = np.fromiter(self.sampler, np.int64)
        name = type(self.sampler).__name__
        if len(rows) != len(self):
            raise InputError(f"The sampler {name} drew {len(rows):,} rows, and its __len__ is {len(self):,}. Mend one.")
        if rows.min() < 0 or rows.max() >= self._rows:
            raise InputError(f"The sampler {name} drew a row outside the dataset's {self._rows:,}. Check its indices.")
        return rows

    def _as_draws(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        order = np.argsort(rows, kind="stable")
        repeats = np.empty_like(rows)
        repeats[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
        return rows + self._rows * repeats
