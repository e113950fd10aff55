"""The order in which Lightning gets the rows of a loader with a generator of its own."""

import copy
from collections.abc import Iterator
from itertools import islice
from typing import Any

from torch.utils.data import RandomSampler

from rampup.loader.data_loaders import batch_size_of


class _NeverExhausted(RandomSampler):
    def __iter__(self) -> Iterator[int]:
        return islice(super().__iter__(), len(self))


def in_lightnings_order(loader: Any) -> Any:
    """A `RandomSampler` draws once more at its end. Lightning stops before that, unless the last batch is short."""
    sampler = loader.sampler
    if type(sampler) is not RandomSampler or sampler.generator is None or loader.num_workers:
        return loader
    if len(sampler) % batch_size_of(loader) and not loader.drop_last:
        return loader
    loader = copy.copy(loader)
    vars(loader)["sampler"] = _NeverExhausted(sampler.data_source, sampler.replacement, len(sampler), sampler.generator)
    return loader
