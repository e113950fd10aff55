"""A workload's splits, opened as feeds and set to be read as a recipe wants."""

import dataclasses
from functools import partial
from typing import Any

from rampup.errors import InputError
from rampup.loader.data_loaders import batch_size_of, is_iterable, loading_of
from rampup.loader.feed import Feed
from rampup.loader.iterables import Stream
from rampup.loader.lengths import LengthGroups
from rampup.loader.order import rows_at
from rampup.loader.parquet.source import Parquet
from rampup.loader.resident import resident_rows
from rampup.loader.sampling import SampledOrder
from rampup.loader.sources import Source, byte_size, open_source
from rampup.recipe import Recipe
from rampup.workload import Workload
from rampup.world import World


def open_feeds(workload: Workload, world: World, seed: int, recipe: Recipe) -> dict[str, Feed]:
    feeds = {}
    for split in ("train", "valid", "test"):
        if getattr(workload, split) is not None or split == "train":
            try:
                feeds[split] = reading_by(recipe, workload, _open_feed(workload, split, world, seed))
            except InputError as error:
                raise InputError(f"Workload({split}=...): {error}") from None
    return feeds


def count_rows(workload: Workload) -> int:
    """Gives those of one of the prototype's epochs."""
    return len(reading_by(workload.recipe, workload, _open_feed(workload, "train", World(), seed=0)))


def _open_feed(workload: Workload, split: str, world: World, seed: int) -> Feed:
    given, training = getattr(workload, split), split == "train"
    loading = loading_of(given, training)
    if loading.collate and workload.collate:
        raise InputError("The DataLoader has a collate_fn, and the workload has collate=. Keep one.")
    source = _source(loading.rows, workload, training, world)
    layout = source.layout(shuffle=True) if isinstance(source, Parquet) else None
    sampler = None
    if loading.sampler is not None:
        sampler = SampledOrder(loading.sampler, len(source), given.generator)
        sampler.require_repeatable()
    feed = Feed(
        source,
        world,
        seed if training else 0,  # Every seed is scored on the same evaluation rows, random transforms included.
        # In file order every rank would decode every row group.
        shuffle=(training and loading.shuffle) or layout is not None,
        collate=loading.collate or workload.collate,
        transform=workload.transform,
        training=training,
        layout=layout,
        sampler=sampler,
        drop_last=loading.drop_last,
    )
    feed.require_tensors()
    return feed


def _source(rows: Any, workload: Workload, training: bool, world: World) -> Source:
    if not is_iterable(rows):
        return open_source(rows, workload.columns, workload.fill_nulls, workload.memory_budget)
    prototype = workload.recipe
    stream = Stream(rows, prototype.steps * prototype.batch_size if training and prototype.steps else None)
    if not len(stream):
        raise InputError("The IterableDataset gives no rows. Its __iter__ must start anew each time.")
    if world.size > 1:
        require_repeatable(stream, "shared between devices")
    return stream


def require_repeatable(source: Source, purpose: str) -> None:
    if isinstance(source, Stream) and not source.is_repeatable:
        raise InputError(
            f"The IterableDataset gives other rows each time, so it cannot be {purpose} without losing some. Have it "
            "shuffle with the global generator of Python, NumPy or torch, or by set_epoch."
        )


def reading_by(recipe: Recipe, workload: Workload, feed: Feed) -> Feed:
    """Gives the feed as the recipe wants it read, with nothing kept from another recipe's reading."""
    if recipe.workers and feed.training and isinstance(feed.source, Stream):
        raise InputError("An IterableDataset is read in order, so workers cannot share it. Leave workers out.")
    copies = (feed.world.local_size or feed.world.size) * (max(1, recipe.workers) if feed.training else 1)
    resident = resident_rows(feed.source, byte_size(workload.memory_budget) // copies) if recipe.resident else None
    by_length = None
    if recipe.group_by_length and feed.training:
        if workload.is_jax:
            raise InputError("group_by_length would have JAX compile a step for each length. Leave it out.")
        by_length = LengthGroups(feed.source, recipe.batch_size, feed.sampler.rows_at if feed.sampler else rows_at)
    # Each evaluation starts its workers anew, so they would keep nothing.
    workers = 0 if (resident and not feed.training) or isinstance(feed.source, Stream) else recipe.workers
    positions = _whole_batches(feed, workload, recipe) if feed.drop_last else feed.positions
    return dataclasses.replace(feed, workers=workers, resident=resident, by_length=by_length, positions=positions)


def _whole_batches(feed: Feed, workload: Workload, recipe: Recipe) -> range:
    """A prototype that accumulates its loader's batches drops only a part of one of those."""
    is_prototypes = recipe.batch_size == workload.recipe.batch_size
    batch_size = batch_size_of(workload.train) if is_prototypes else recipe.batch_size
    if batch_size > feed.drawn:
        raise InputError(f"With drop_last, a batch of {batch_size:,} leaves none of {feed.drawn:,} rows. Lower it.")
    return range(feed.drawn - feed.drawn % batch_size)


def halves(feed: Feed) -> tuple[Feed, Feed]:
    if isinstance(feed.source, Stream):
        raise InputError("An IterableDataset cannot be split at random for the search and the verdict. Add test=.")
    if len(feed) < 2:
        raise InputError("One validation row cannot serve both the search and the verdict. Add rows, or test=.")
    shuffled, middle = partial(dataclasses.replace, feed, shuffle=True), (len(feed) + 1) // 2
    return shuffled(positions=range(middle)), shuffled(positions=range(middle, len(feed)))
