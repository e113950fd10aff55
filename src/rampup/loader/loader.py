"""The loader for a user's own loop."""

import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import partial
from typing import Any, Literal

from rampup.errors import InputError, unknown
from rampup.extras import require
from rampup.loader.batch import Share, as_numpy, as_tensor, to_batch
from rampup.loader.cursor import Cursor, Point
from rampup.loader.feed import Collate, Feed, Transform
from rampup.loader.lanes import Layout
from rampup.loader.order import Shards, Span
from rampup.loader.parquet.source import Parquet
from rampup.loader.sources import MEMORY_BUDGET, open_source
from rampup.world import World

STATE_FORMAT = 1
_TARGETS = ("numpy", "torch", "jax", "tensorflow")
_LAST_BATCH = ("partial", "pad", "drop")


class Loader:
    """Batches in which every row appears once an epoch, and every rank takes the same number of steps.

    Step k holds the same rows at any world size. Each loop takes a new epoch from its start, unless a state was
    loaded. A look at the first batch, as with `next(iter(loader))`, uses nothing up.

    Args:
        source: Parquet (a file, a folder, a pattern or a list of them), a dict of arrays, an Arrow table, a data
            frame or a map-style `Dataset`.
        batch_size: The global batch, over all ranks.
        shuffle: False means file order.
        seed: Fixes the order and every random transform. It must be the same on all ranks.
        columns: The columns to read. The default is all.
        rank: With `world_size`, who this process is. By default torch.distributed, torchrun, MPI or Slurm says.
        world_size: The number of ranks.
        to: The kind of array in a batch.
        last_batch: An epoch's short last batch is kept short, padded with masked rows, or dropped.
        collate: Turns a list of rows into a batch.
        transform: `transform(batch, rng, training)` changes each batch; `training` is `shuffle`.
        workers: The number of processes that decode a `Dataset`, collate and transform ahead.
        fill_nulls: The value that stands for null, by column.
        memory_budget: What the loader may hold of Parquet, in bytes or as in "512MiB". It must be the same on all
            ranks. More data than half of it is streamed.
        shard_id: With `num_shards`, in place of `rank` and `world_size`: read one contiguous shard, as DALI does.
        num_shards: The number of shards.
        stick_to_shard: Stay on that shard. Otherwise each epoch moves on to the next.
        sharding: For JAX, a `NamedSharding` to lay the global batch out for, or "pmap" to stack it by local device.
        list_length: For JAX, the width to which list columns are padded.
    """

    def __init__(
        self,
        source: Any,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        columns: Sequence[str] | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        to: Literal["numpy", "torch", "jax", "tensorflow"] = "numpy",
        last_batch: Literal["partial", "pad", "drop"] = "partial",
        collate: Collate | None = None,
        transform: Transform | None = None,
        workers: int = 0,
        fill_nulls: Mapping[str, Any] | None = None,
        memory_budget: int | str = MEMORY_BUDGET,
        shard_id: int | None = None,
        num_shards: int | None = None,
        stick_to_shard: bool = False,
        sharding: Any = None,
        list_length: int | None = None,
    ) -> None:
        if to not in _TARGETS:
            raise unknown("to=", to, _TARGETS)
        if to != "jax" and (sharding is not None or list_length is not None):
            raise InputError('sharding and list_length shape batches for JAX. Give to="jax" too.')
        if last_batch not in _LAST_BATCH:
            raise unknown("last_batch=", last_batch, _LAST_BATCH)
        for name, value, least in (("batch_size", batch_size, 1), ("workers", workers, 0), ("seed", seed, 0)):
            if not hasattr(value, "__index__") or value < least:
                raise InputError(f"{name}={value!r} must be a whole number, {least} or more.")
        given = _world(rank, world_size, shard_id, num_shards)
        world, self._convert = _conversion(to, given, int(batch_size), sharding, list_length)
        self._one_shape = last_batch == "pad"
        if stick_to_shard and num_shards is None:
            raise InputError("stick_to_shard applies to fixed shards. Give shard_id and num_shards too.")
        opened = open_source(source, columns, fill_nulls, memory_budget)
        if len(opened) < (num_shards or 1):
            raise InputError(f"{len(opened):,} rows leave some of {num_shards} shards empty. Use rank and world_size.")
        self._cursor = Cursor(len(opened), int(batch_size), drops_last=last_batch == "drop")
        if last_batch == "drop" and len(opened) < batch_size:
            raise InputError(f"last_batch='drop' leaves nothing of {len(opened):,} rows at batch_size={batch_size:,}.")
        self._feed = Feed(
            opened,
            world,
            int(seed),
            bool(shuffle),
            collate,
            transform,
            training=bool(shuffle),
            workers=workers,
            pad_to=math.ceil(batch_size / world.size) if last_batch == "pad" else 1,
            layout=opened.layout(shuffle) if isinstance(opened, Parquet) else None,
            shards=None if num_shards is None else Shards(bool(stick_to_shard)),
        )
        if to != "numpy":
            self._feed.require_tensors()
        if world.rank == 0:
            for warning in self._feed.warnings():
                warnings.warn(warning, stacklevel=2)

    def __len__(self) -> int:
        """The steps in a whole epoch."""
        return len(self._cursor.starts(0))

    def __iter__(self) -> Iterator[Any]:
        return self._loop(self._cursor)

    def _loop(self, cursor: Cursor) -> Iterator[Any]:
        with closing(self._feed.shares(cursor.spans(cursor.next_loop))) as shares:
            for share, _ in zip(shares, cursor.loop(), strict=True):
                yield self._convert(share)

    def as_dataset(self) -> Any:
        """A `tf.data.Dataset` of `(columns, mask)`. Each pass over it is one loop over this loader."""
        require("tensorflow")
        from rampup.loader.to_tensorflow import dataset, tensorflow_batch

        if self._convert is not tensorflow_batch:
            raise InputError('as_dataset needs tensors. Build the loader with to="tensorflow".')
        (share,) = dataclasses.replace(self._feed.alone(), pad_to=self._feed.pad_to).shares([Span(0, 0, 1)])
        return dataset(self._loop, self._cursor, tensorflow_batch(share), self._one_shape)

    def set_epoch(self, epoch: int) -> None:
        """Make the next loop take `epoch`. A state that was loaded in that epoch stays, so a resume repeats nothing."""
        upcoming = self._cursor.next_loop
        if epoch != upcoming.epoch or upcoming.position == 0:
            self._cursor.set_origin(Point(int(epoch)))

    def state_dict(self, steps: int | None = None) -> dict[str, Any]:
        """Where the loop is, as plain values. The state is the same on all ranks.

        Args:
            steps: Needed only where `as_dataset` cannot count them, as under Keras's `fit`: the batches that were used
                since the loader was built, loaded or set to an epoch's start.
        """
        if steps is not None and (not hasattr(steps, "__index__") or steps < 0):
            raise InputError(f"steps={steps!r} must be a whole number, 0 or more.")
        where = self._cursor.of_loop(steps)._asdict()
        layout = self._feed.layout and self._feed.layout._asdict()
        return {"format": STATE_FORMAT, **where, "layout": layout, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Continue after the last batch that was handed out. The batch size and the world size may have changed.

        So may the memory budget, but the saved order of rows needs the old one's memory, and wins.
        """
        if state.get("format") != STATE_FORMAT or not state.keys() >= self.state_dict(steps=0).keys():
            raise InputError(f"This is not a loader state of format {STATE_FORMAT}. Pass what state_dict() returned.")
        for name, value in self._identity().items():
            if state[name] != value:
                raise InputError(
                    f"The state was saved with {name}={state[name]!r} and this loader has {name}={value!r}, so rows "
                    "would be lost or repeated. Build the loader as it was, or start again with set_epoch()."
                )
        self._feed = dataclasses.replace(self._feed, layout=state["layout"] and Layout(**state["layout"]))
        self._cursor.set_origin(Point(state["epoch"], state["position"]))

    def _identity(self) -> dict[str, Any]:
        feed = self._feed
        shards = {"num_shards": feed.shards and feed.world.size, "stick_to_shard": feed.shards and feed.shards.stick}
        return {"seed": feed.seed, "shuffle": feed.shuffle, "data": feed.source.fingerprint(), **shards}


def _world(rank: int | None, world_size: int | None, shard_id: int | None, num_shards: int | None) -> World | None:
    if (rank is None) != (world_size is None):
        raise InputError("Give both rank and world_size, or neither to have them read from the launcher.")
    if (shard_id is None) != (num_shards is None) or None not in (rank, shard_id):
        raise InputError("For fixed shards give both shard_id and num_shards, and neither rank nor world_size.")
    rank, world_size = (rank, world_size) if shard_id is None else (shard_id, num_shards)
    return None if rank is None or world_size is None else World(int(rank), int(world_size))


def _conversion(
    to: str, given: World | None, batch_size: int, sharding: Any, list_length: int | None
) -> tuple[World, Callable[[Share], Any]]:
    """Who this process is, on which a sharding has the last word, and how its shares become batches."""
    if to == "jax":
        jax = require("jax")
        from rampup.loader.to_jax import Placement, host_batch

        placement = Placement(sharding, given)
        rows = placement.rows(batch_size)
        return placement.world, lambda share: jax.tree.map(placement.put, host_batch(share, rows, list_length))
    if to == "tensorflow":
        require("tensorflow")
        from rampup.loader.to_tensorflow import tensorflow_batch

        return given or World.detect(), tensorflow_batch
    return given or World.detect(), partial(to_batch, convert=as_tensor if to == "torch" else as_numpy)
