"""A PyTorch `DataLoader`, taken apart into what rampup reads by itself."""

import sys
from typing import Any, NamedTuple

from rampup.errors import InputError
from rampup.loader.randomness import lent_generators


class Loading(NamedTuple):
    """How a split's rows are to be read."""

    rows: Any  # a source
    collate: Any = None
    shuffle: bool = True
    sampler: Any = None  # that draws each epoch's rows, in place of one shuffle
    drop_last: bool = False


def is_data_loader(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.DataLoader)


def is_iterable(source: Any) -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and isinstance(source, data.IterableDataset)


def batch_size_of(loader: Any) -> int:
    if loader.batch_size is None:
        raise InputError(
            "The DataLoader has a batch_sampler or batch_size=None, so its batches could be neither resized nor shared "
            "between devices. Give it batch_size= and perhaps sampler=. For rows of similar lengths, the recipe has "
            "group_by_length."
        )
    return int(loader.batch_size)


def loading_of(source: Any, training: bool) -> Loading:
    if not is_data_loader(source):
        return Loading(source)
    from torch.utils import data

    dataset, sampler = source.dataset, source.sampler
    collate = None if source.collate_fn is data.default_collate else source.collate_fn
    if is_iterable(dataset):
        return Loading(dataset, collate, shuffle=False, drop_last=source.drop_last and training)
    if isinstance(sampler, data.DistributedSampler):  # rampup shares the rows out, and repeats none.
        sampler = (data.RandomSampler if sampler.shuffle else data.SequentialSampler)(dataset)
    if not training:
        return Loading(_evaluated_rows(source, sampler), collate)
    if type(sampler) is data.SequentialSampler and len(sampler) == len(dataset):
        return Loading(dataset, collate, shuffle=False, drop_last=source.drop_last)
    is_one_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement and len(sampler) == len(dataset)
    own_order = None if is_one_shuffle and sampler.generator is None else sampler
    return Loading(dataset, collate, sampler=own_order, drop_last=source.drop_last)


def _evaluated_rows(loader: Any, sampler: Any) -> Any:
    """Draws them once, so that every evaluation and every seed is scored on the same."""
    from torch.utils import data

    with lent_generators() as seed:
        seed(0)
        rows = list(map(int, sampler))
    if loader.drop_last:
        rows = rows[: len(rows) - len(rows) % batch_size_of(loader)]
    rows.sort()
    return loader.dataset if rows == list(range(len(loader.dataset))) else data.Subset(loader.dataset, rows)
