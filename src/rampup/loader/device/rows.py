"""A feed's arrays kept on a device, where its shares are gathered and transformed, many at a time."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset

from rampup.loader.batch import Batch, Share, TupleBatch, as_tensor, map_batch, map_leaves, to_batch
from rampup.loader.device.order import DeviceCipher, sent
from rampup.loader.device.randomness import DeviceRandom
from rampup.loader.feed import Feed, Transform
from rampup.loader.order import Cipher, Span
from rampup.loader.parquet.source import Parquet
from rampup.loader.randomness import key
from rampup.loader.sources import Arrays, Items, Range

# Given a device, it gives the transform for tensors on that.
DeviceTransform = Callable[[torch.device], Transform]

# All are guesses.
_MEMORY_SHARE = 0.25  # of what is free. The step needs the rest.
_BLOCK_ROWS, _BLOCK_BYTES = 2**20, 2**26  # that are made at once, so that a small batch costs no kernel
_MOST_SPANS = 256
_COMPARED_ROWS = 4096


def can_be_on_device(feed: Feed, device_transform: DeviceTransform | None) -> bool:
    """Whether its rows are dense numbers, and no code that needs the host touches them."""
    if feed.collate or feed.trim or feed.layout or (feed.transform and not device_transform):
        return False
    if isinstance(feed.source, Range):
        return feed.transform is not None
    first = _columns(feed, np.arange(1))
    return first is not None and all(isinstance(each, Tensor) for each in _values(first))


def fits(feed: Feed, device: torch.device) -> bool:
    return (
        device.type != "cuda"
        or len(feed.source) * _row_bytes(feed) <= _MEMORY_SHARE * torch.cuda.mem_get_info(device)[0]
    )


class _Pick(NamedTuple):
    batch: int | None
    length: int
    real: int
    rows: Any = None  # on the host, if it has them


class DeviceRows:
    def __init__(self, feed: Feed, device_transform: DeviceTransform | None, device: torch.device) -> None:
        self._device = device
        self._transform = device_transform(device) if feed.transform and device_transform else None
        self._columns = None  # A range has none.
        if not isinstance(feed.source, Range):
            self._columns = map_leaves(lambda column: column.to(device), _columns(feed, np.arange(len(feed.source))))
        self._block_rows = min(_BLOCK_ROWS, _BLOCK_BYTES // max(1, _row_bytes(feed)))

    def shares(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        """Yields what `feed.shares` would, as batches on the device. In training their `rows` may be there too."""
        for epoch, same_epoch in groupby(spans, key=lambda span: span.epoch):
            is_enciphered = feed.is_enciphered and feed.training
            cipher = DeviceCipher(Cipher(feed.drawn, feed.seed, epoch), self._device) if is_enciphered else None
            for block in self._blocks(same_epoch, feed.world.size):
                places, picks = _enciphered(feed, block, cipher) if cipher else self._from_the_host(feed, block)
                yield from self._made(feed, epoch, places, picks)

    def difference_from_the_host(self, feed: Feed) -> str | None:
        """Compares shares from the start of one epoch and from the end of the next."""
        count = min(len(feed), _COMPARED_ROWS, max(1, self._block_rows // 8))
        spans = [Span(0, 0, count), Span(1, len(feed) - count, len(feed), len(feed) - count)]
        for here, there in zip(self.shares(feed, spans), feed.shares(spans), strict=True):
            found, wanted = _leaves(here.data), _leaves(to_batch(there, as_tensor))
            if here.real != there.real or len(found) != len(wanted) or not all(map(_is_same, found, wanted)):
                return "its batches differ from the host's"
        return None

    def _blocks(self, spans: Iterator[Span], ranks: int) -> Iterator[list[Span]]:
        """They start small, since a short run or a timing needs only a few."""
        block, rows, least_spans = [], 0, 1
        for span in spans:
            block.append(span)
            rows += (span.stop - span.start) // ranks
            if rows >= self._block_rows or len(block) >= least_spans:
                yield block
                block, rows, least_spans = [], 0, min(2 * least_spans, _MOST_SPANS)
        if block:
            yield block

    def _from_the_host(self, feed: Feed, spans: list[Span]) -> tuple[Tensor, list[_Pick]]:
        picks = list(feed.picks(spans))
        places = sent(np.concatenate([pick.places for pick in picks]), self._device)
        return places, [
            _Pick(pick.batch, len(pick.places), pick.real, pick.places % len(feed.source)) for pick in picks
        ]

    def _made(self, feed: Feed, epoch: int, places: Any, picks: list[_Pick]) -> Iterator[Share]:
        rows, draws_key = places % len(feed.source) if feed.sampler else places, key(feed.seed, epoch, "transform")
        if self._columns is not None:
            block = map_leaves(lambda column: column.index_select(0, rows), self._columns)
        else:  # As on the host, a range's rows are made for several batches in one call.
            assert self._transform is not None
            block = self._transform(feed.source.take(rows), DeviceRandom(places, draws_key), feed.training)
        everyone, stop = torch.ones_like(rows, dtype=torch.bool), 0
        for pick in picks:
            part = slice(stop, stop := stop + pick.length)
            data = _cut(block, part)
            if self._transform and self._columns is not None:
                data = self._transform(data, DeviceRandom(places[part], draws_key, pick.batch), feed.training)
            if isinstance(data, dict) or type(data) in (tuple, list):
                data = Batch(data) if isinstance(data, dict) else TupleBatch(data)
                data.index, data.mask = rows[part], everyone[part] if pick.real else ~everyone[part]
            yield Share(data, rows[part] if pick.rows is None else pick.rows, pick.real)


def _enciphered(feed: Feed, spans: list[Span], cipher: DeviceCipher) -> tuple[Tensor, list[_Pick]]:
    """An empty share gets its batch's first row as filler, as on the host."""
    shares, picks = [], []
    for span in spans:
        share = span.share(feed.world)
        real = share.stop - share.start
        shares.append(share if real else Span(span.epoch, span.start, span.start + 1))
        picks.append(_Pick(span.batch, max(1, real), real))
    return cipher.rows(shares), picks


def _columns(feed: Feed, rows: Any) -> Any:
    """These rows of a source that stores arrays: a dict of columns, or for a `TensorDataset` a list."""
    source = feed.source
    if isinstance(source, Arrays | Parquet):
        return {name: as_tensor(column) for name, column in source.take(rows).items()}
    dataset: Any = source.dataset if isinstance(source, Items) else None
    while type(dataset) is Subset:
        rows = np.asarray(dataset.indices)[rows]
        dataset = dataset.dataset
    return [tensor[torch.from_numpy(rows)] for tensor in dataset.tensors] if type(dataset) is TensorDataset else None


def _values(columns: Any) -> Iterable[Any]:
    return columns.values() if isinstance(columns, Mapping) else columns


def _row_bytes(feed: Feed) -> int:
    return sum(each.nbytes for each in _values(_columns(feed, np.arange(1)) or ()))


def _cut(block: Any, part: slice) -> Any:
    return (
        {name: each[part] for name, each in block.items()}
        if isinstance(block, Mapping)
        else [each[part] for each in block]
    )


def _leaves(batch: Any) -> list[Any]:
    leaves: list[Any] = []
    nesting = repr(map_batch(leaves.append, batch))
    return [nesting, *leaves]


def _is_same(found: Any, wanted: Any) -> bool:
    """Floats may differ by the rounding of functions such as the logarithm."""
    if not isinstance(found, Tensor) or not isinstance(wanted, Tensor):
        return bool(np.array_equal(found, wanted))
    if (found.shape, found.dtype) != (wanted.shape, wanted.dtype):
        return False
    if wanted.is_floating_point():
        return torch.allclose(found.cpu(), wanted.cpu(), rtol=1e-4, atol=1e-5, equal_nan=True)
    return torch.equal(found.cpu(), wanted.cpu())
