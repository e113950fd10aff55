"""From the global batches that all ranks agree on to this rank's share of each."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import chain, groupby, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.batch import Share
from rampup.loader.iterables import Stream
from rampup.loader.lanes import Layout
from rampup.loader.lengths import LengthGroups
from rampup.loader.order import BLOCK, Order, OwnRows, Shards, Span, rows_at
from rampup.loader.parquet.advice import layout_warnings
from rampup.loader.parquet.source import Parquet
from rampup.loader.parquet.streaming import LaneReader
from rampup.loader.prefetch import prefetched, read_in_workers
from rampup.loader.randomness import RowRandom, generator_positions, hashes, key, lent_generators
from rampup.loader.resident import ResidentRows
from rampup.loader.sampling import SampledOrder
from rampup.loader.sources import Items, Range, Source
from rampup.world import World

Collate = Callable[[list[Any]], Any]
Transform = Callable[[Any, RowRandom, bool], Any]
Item = TypeVar("Item")

# Small batches are made or read several at a time.
_MADE_ROWS = 4096
_READ_ROWS, _READ_BYTES = 16_384, 2**22


class _RandomReader(NamedTuple):
    """One epoch of a source from which any row can be taken. A row's place is its number."""

    source: Source
    rows: range
    seed: int | None
    order: Order
    own_rows: OwnRows | None  # which gives the same for a rank's share, with less work

    def places(self, span: Span, world: World) -> NDArray[np.int64]:
        if self.own_rows and world.size > 1:
            return self.own_rows.of(span, world)
        places = self.order(span.share(world), len(self.rows), self.seed)
        return places + self.rows.start if self.rows.start else places

    def read(self, places: NDArray[np.int64]) -> tuple[Any, NDArray[np.int64]]:
        return self.source.take(places), places


class Pick(NamedTuple):
    """Which rows make a share."""

    epoch: int
    batch: int | None  # as in `Span`, or None for the rows of several
    places: NDArray[np.int64]
    real: int


@dataclass
class _Observed:
    """What a transform's first call showed. It is never called just to find out."""

    draws_globally: bool | None = None


@dataclass(frozen=True)
class Feed:
    """Reads shares. It holds no position, so any spans can be read at any time."""

    source: Source
    world: World
    seed: int
    shuffle: bool
    collate: Collate | None = None
    transform: Transform | None = None
    training: bool = True
    workers: int = 0
    pad_to: int = 1  # A shorter share is filled up. No share is empty, so every rank can take every step.
    layout: Layout | None = None  # for Parquet that is streamed
    shards: Shards | None = None
    sampler: SampledOrder | None = None  # in place of one shuffle
    drop_last: bool = False  # `positions` then follow the batch size.
    positions: range | None = None  # the part of each epoch that is used, if not all
    resident: ResidentRows | None = None  # which a `Dataset`'s rows are taken from
    by_length: LengthGroups | None = None
    trim: Callable[[Any], Any] | None = None  # cuts the padding off a finished batch
    _transform: _Observed = dataclasses.field(default_factory=_Observed, init=False, compare=False)

    def __len__(self) -> int:
        return self.drawn if self.positions is None else len(self.positions)

    @property
    def drawn(self) -> int:
        """The rows of a whole epoch."""
        return len(self.sampler or self.source)

    def shares(self, spans: Iterable[Span]) -> Generator[Share, None, None]:
        """The shares of `spans`, in order."""
        if isinstance(self.source, Parquet):
            # A thread reads a window ahead. What users wrote runs outside it, and may use the global generators.
            window = self.layout.window * self.layout.lanes / self.world.size if self.layout else 4 * _READ_ROWS
            rows = int(min(window, self.source.budget / 16 / self.source.row_bytes))
            blocks = self._read_in_blocks(spans, min(_READ_ROWS, int(_READ_BYTES / self.source.row_bytes), rows // 4))
            with closing(prefetched(blocks, rows, lambda block: sum(len(share.rows) for _, share in block))) as ahead:
                yield from self._mapped(self._finished, chain.from_iterable(ahead))
        elif isinstance(self.source, Range) and self.transform and not (self.collate or self.workers):
            yield from self._made_in_blocks(spans)
        else:
            yield from self._mapped(self._read, self.picks(spans))

    def picks(self, spans: Iterable[Span]) -> Iterator[Pick]:
        return (pick for _, picks in self._epochs(spans) for pick in picks)

    def alone(self) -> "Feed":
        """For a cheap look at a few shuffled rows. What workers would read is still not read in this process."""
        layout = self.layout and self.layout._replace(lanes=1)
        changes: dict[str, Any] = {"workers": min(self.workers, 1), "pad_to": 1, "shuffle": True, "shards": None}
        return dataclasses.replace(self, world=World(), layout=layout, by_length=None, **changes)

    def warnings(self) -> list[str]:
        if not (isinstance(self.source, Parquet) and self.shuffle and self.training):
            return []
        return layout_warnings(self.source.files, self.layout, 1 if self.shards else self.world.size)

    def require_tensors(self) -> None:
        if isinstance(self.source, Parquet) and not (self.transform or self.collate):
            self.source.require_tensors()

    def read_ahead(self, items: Iterator[Item], depth: int) -> Generator[Item, None, None]:
        """Yields what `items` makes from this feed's shares, from a thread if the first shows that this is safe."""
        yield from islice(items, 1)
        if self.uses_global_generators:
            yield from items
        else:
            with closing(prefetched(items, depth)) as ahead:
                yield from ahead

    @property
    def transform_draws_globally(self) -> bool:
        """As far as this process has seen. The transform's first call shows it."""
        return bool(self._transform.draws_globally)

    @property
    def plans_ahead(self) -> bool:
        """Whether `shares` takes spans before it starts to read them."""
        return bool(self.workers) or isinstance(self.source, Parquet | Range)

    @property
    def is_enciphered(self) -> bool:
        """Whether an epoch's order is a `Cipher`'s, over all rows."""
        has_own_order = self.sampler or self.by_length or self.shards or self.layout or isinstance(self.source, Stream)
        return self.shuffle and not has_own_order and self.drawn > BLOCK

    @property
    def decodes_rows(self) -> bool:
        return isinstance(self.source, Items | Stream) or self.collate is not None

    @property
    def uses_global_generators(self) -> bool:
        """Whether reading may reseed this process's generators, and so must not run beside the model in a thread."""
        may_draw = self.transform is not None and self._transform.draws_globally is not False
        if self.by_length and isinstance(self.source, Items):  # The lengths are found here, even with workers.
            return True
        return not self.workers and (self._decoding_may_draw or may_draw)

    @property
    def _decoding_may_draw(self) -> bool:
        is_known_not_to = isinstance(self.source, Items) and self.source.draws_nothing and self.collate is None
        return self.decodes_rows and not is_known_not_to

    # Which rows

    def _epochs(self, spans: Iterable[Span]) -> Iterator[tuple[_RandomReader | LaneReader, Iterator[Pick]]]:
        count, seed = self.drawn, self.seed if self.shuffle and not isinstance(self.source, Stream) else None
        for epoch, same_epoch in groupby(spans, key=lambda span: span.epoch):
            rows = self.shards.rows(count, self.world, epoch) if self.shards else range(count)
            own_order = self.by_length or self.sampler
            order = own_order.rows_at if own_order else rows_at
            own_rows = OwnRows(count, self.seed) if self.is_enciphered else None
            reader: _RandomReader | LaneReader = _RandomReader(self.source, rows, seed, order, own_rows)
            if self.layout and isinstance(self.source, Parquet):
                reader = LaneReader(self.source, rows, self.layout, seed, epoch)
            yield reader, (self._pick(reader, span) for span in same_epoch)

    def _pick(self, reader: _RandomReader | LaneReader, span: Span) -> Pick:
        world, batch = self.world, span.batch
        if self.positions:
            span = Span(span.epoch, span.start + self.positions.start, span.stop + self.positions.start)
        if self.shards:
            span, world = self.shards.share(len(self.source), world, span), World()
        real = len(places := reader.places(span, world))
        if real < self.pad_to:
            near = max(0, span.start - 1) if self.shards else span.start
            filler = places[:1] if real else reader.places(Span(span.epoch, near, near + 1), World())
            places = np.concatenate([places, filler.repeat(self.pad_to - real)])
        return Pick(span.epoch, batch, places, real)

    # Reading them

    def _read(self, pick: Pick) -> Share:
        source = self.source
        rows = pick.places % len(source) if self.sampler else pick.places
        data = source.take(rows, self.seed, pick.epoch) if isinstance(source, Stream) else source.take(rows)
        share = self._finished((pick, Share(data, rows, pick.real)))
        return share._replace(data=self.trim(share.data)) if self.trim else share

    def _read_in_blocks(self, spans: Iterable[Span], rows: int) -> Iterator[list[tuple[Pick, Share]]]:
        for reader, picks in self._epochs(spans):
            for block in _blocks(picks, rows):
                data, numbers = reader.read(np.concatenate([pick.places for pick in block]))
                yield list(zip(block, _cut(data, numbers, block), strict=True))

    def _made_in_blocks(self, spans: Iterable[Span]) -> Iterator[Share]:
        """Rows that a transform makes from their numbers, for several small batches in one call."""
        for _, picks in self._epochs(spans):
            for block in _blocks(picks, _MADE_ROWS):
                places = np.concatenate([pick.places for pick in block])
                made, rows, _ = self._read(Pick(block[0].epoch, None, places, 0))
                if not isinstance(made, Mapping) or any(np.shape(each)[:1] != rows.shape for each in made.values()):
                    raise InputError("The transform of a range must return a dict of arrays, one entry per number.")
                yield from _cut(made, rows, block)

    # What users wrote

    def _mapped(self, function: Callable[[Any], Share], tasks: Iterable[Any]) -> Iterator[Share]:
        if not self.workers:
            return map(function, tasks)
        return read_in_workers(function, tasks, self.workers)

    def _finished(self, task: tuple[Pick, Share]) -> Share:
        (epoch, batch, places, _), (data, rows, real) = task
        draws = places if self.sampler else rows
        if self.decodes_rows:
            data = self._collated(data, rows, hashes(draws, key(self.seed, epoch, "read")).tolist())
        if self.transform is None:
            return Share(data, rows, real)
        rng = RowRandom(draws, key(self.seed, epoch, "transform"), batch)
        if self._transform.draws_globally is False and not (self.workers or self._decoding_may_draw):
            return Share(self.transform(data, rng, self.training), rows, real)
        with lent_generators() as seed:  # Repeatable, though keyed on the share and not on the row.
            seed(key(self.seed, epoch, int(rows[0])))
            if self._transform.draws_globally is not None:
                return Share(self.transform(data, rng, self.training), rows, real)
            before = generator_positions()
            data = self.transform(data, rng, self.training)
            self._transform.draws_globally = generator_positions() != before
            return Share(data, rows, real)

    def _collated(self, data: Any, rows: NDArray[np.int64], seeds: list[int]) -> Any:
        """Python, NumPy and torch are seeded anew for each row of a `Dataset`, so its augmentation is repeatable."""
        if not self._decoding_may_draw:
            return _default_collate(list(data))
        with lent_generators() as seed:
            if isinstance(self.source, Items | Stream):
                if self.resident and (items := self.resident.take(rows.tolist())):
                    seed(seeds[-1])
                    return (self.collate or _default_collate)(items)
                if isinstance(self.source, Items) and self.source.draws_nothing:
                    seed(seeds[-1])
                    return (self.collate or _default_collate)(list(data))
                items = []
                for row_seed in seeds:
                    seed(row_seed)
                    items.append(next(data))
                return (self.collate or _default_collate)(items)
            assert self.collate is not None
            seed(seeds[0])
            if isinstance(self.source, Range):
                return self.collate(data.tolist())
            return self.collate([dict(zip(data, row, strict=True)) for row in zip(*data.values(), strict=True)])


def _default_collate(rows: list[Any]) -> Any:
    from torch.utils.data import default_collate

    try:
        return default_collate(rows)
    except RuntimeError as error:
        if "equal size" not in str(error):
            raise
        raise InputError(f"A batch's rows differ in size: {error}. Give a collate that resizes or pads them.") from None


def _blocks(picks: Iterator[Pick], rows: int) -> Iterator[list[Pick]]:
    for first in picks:
        yield [first, *islice(picks, max(0, rows // len(first.places) - 1))]


def _cut(data: Mapping[str, Any], rows: NDArray[np.int64], block: list[Pick]) -> Iterator[Share]:
    stop = 0
    for pick in block:
        part = slice(stop, stop := stop + len(pick.places))
        yield Share({name: column[part] for name, column in data.items()}, rows[part], pick.real)
