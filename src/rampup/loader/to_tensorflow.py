"""Batches as TensorFlow tensors, and a loader as a `tf.data.Dataset`."""

import copy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.data.ops.dataset_ops import UnaryUnchangedStructureDataset
from tensorflow.python.data.ops.iterator_ops import OwnedIterator

from rampup.errors import InputError
from rampup.loader.batch import Batch, Share, as_numpy, nulls_error, to_batch
from rampup.loader.cursor import Cursor
from rampup.loader.ragged import Ragged

Read = Callable[[Cursor], Iterator[Any]]  # one loop, which moves the cursor


def tensorflow_batch(share: Share) -> Any:
    """Columns keep their types. Lists become ragged tensors, and times whole numbers in their own unit."""
    if not isinstance(share.data, Mapping):
        return to_batch(share, lambda leaf: _tensor("An array of the batch", leaf))
    batch = to_batch(share._replace(data={}), tf.constant)
    for name, column in share.data.items():
        batch[name] = tf.nest.map_structure(lambda leaf: _tensor(f"Column {name!r}", leaf), column)  # noqa: B023
    return batch


def _tensor(name: str, leaf: Any) -> Any:
    if isinstance(leaf, Ragged):
        values, offsets = _tensor(name, leaf.values), leaf.offsets.astype(np.int64)
        return tf.RaggedTensor.from_row_splits(values, offsets, validate=False)
    array = np.asanyarray(as_numpy(leaf))
    kind = array.dtype.kind
    if np.ma.is_masked(array) or (kind in "Mm" and np.isnat(array).any()) or (kind == "O" and None in array):
        raise nulls_error(name)
    try:
        plain = np.asarray(array.view(np.int64) if kind in "Mm" else array)  # Times become whole numbers.
        return tf.constant(plain, tf.string if kind == "O" else None)
    except (TypeError, ValueError):
        raise InputError(
            f"{name} cannot be a tensor. Convert it in a transform, or leave it out with columns=."
        ) from None


def dataset(read: Read, cursor: Cursor, sample: Any, one_shape: bool) -> Any:
    """Pipelines read ahead, so batches are counted where the loop takes them."""

    def spec(tensor: Any) -> Any:
        rows = tensor.shape[0] if one_shape else None
        if isinstance(tensor, tf.RaggedTensor):
            return tf.RaggedTensorSpec((rows, *tensor.shape[1:]), tensor.dtype, ragged_rank=1)
        return tf.TensorSpec((rows, *tensor.shape[1:]), tensor.dtype)

    source, options = _Source(read, cursor), tf.data.Options()
    # It is sharded already.
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.OFF
    signature = tf.nest.map_structure(spec, _plain(sample))
    batches = tf.data.Dataset.from_generator(source.batches, output_signature=signature)
    return _CountedDataset(batches.with_options(options), source)


def _plain(batch: Any) -> tuple[Any, Any]:
    return dict(batch) if isinstance(batch, Batch) else tuple(batch), batch.mask


@dataclass
class _Pass:
    """One pass over the dataset. The loader's cursor follows the loop if that is counted, and otherwise the reader."""

    reader: Cursor
    counted: bool


@dataclass
class _Source:
    read: Read
    cursor: Cursor
    starting: _Pass | None = None  # the counted pass that waits for its first batch

    def batches(self) -> Iterator[Any]:
        this = self.starting or _Pass(copy.copy(self.cursor), counted=False)
        for batch in self.read(this.reader):
            self.report(this)
            yield _plain(batch)
        self.report(this)

    def report(self, this: _Pass) -> None:
        if not this.counted:
            self.cursor.follow(this.reader)


class _CountedDataset(UnaryUnchangedStructureDataset):  # type: ignore[misc]
    """One element for each of the loader's batches, in their order. Any other transformation gives a plain dataset."""

    def __init__(self, inner: Any, source: _Source) -> None:
        self._source = source
        super().__init__(inner, inner._variant_tensor)

    def prefetch(self, *arguments: Any, **options: Any) -> Any:
        return _CountedDataset(super().prefetch(*arguments, **options), self._source)

    def take(self, *arguments: Any, **options: Any) -> Any:
        return _CountedDataset(super().take(*arguments, **options), self._source)

    def map(
        self, map_func: Any, num_parallel_calls: Any = None, deterministic: Any = None, *rest: Any, **options: Any
    ) -> Any:
        mapped = super().map(map_func, num_parallel_calls, deterministic, *rest, **options)
        return mapped if deterministic is False else _CountedDataset(mapped, self._source)

    def __iter__(self) -> Any:
        in_keras = [
            frame.f_code.co_name
            for frame, _ in traceback.walk_stack(sys._getframe())
            if frame.f_globals.get("__name__", "").startswith("keras.")
        ]
        # It looks at a batch before `fit` begins, which must use up no rows.
        if any(name.endswith("_symbolic_build") for name in in_keras):
            return _CountedIterator(self, self._source, copy.copy(self._source.cursor))
        if in_keras or not tf.executing_eagerly():  # Keras holds batches back too.
            return super().__iter__()
        return _CountedIterator(self, self._source, self._source.cursor)


class _CountedIterator(OwnedIterator):  # type: ignore[misc]
    """Counts the batches that Python takes. Those that a graph takes cannot be counted."""

    def __init__(self, dataset: Any, source: _Source, cursor: Cursor) -> None:
        self._source, self._cursor, self._loop = source, cursor, cursor.loop()
        self._pass: _Pass | None = None
        self._counts = True
        super().__init__(dataset)

    def _next_internal(self) -> Any:
        """What `next` and `get_next` both call."""
        if not tf.executing_eagerly():
            self._stop_counting()
        if not self._counts:
            return super()._next_internal()
        if self._pass is None:
            self._pass = self._source.starting = _Pass(copy.copy(self._cursor), counted=True)
        try:
            batch = super()._next_internal()
        except tf.errors.OutOfRangeError:
            if not self._cursor.starts(self._cursor.at.position):  # Otherwise `take` has ended the pass.
                next(self._loop, None)
            raise
        finally:
            self._source.starting = None
        next(self._loop)
        return batch

    def get_next_as_optional(self) -> Any:
        self._stop_counting()
        return super().get_next_as_optional()

    @property
    def _type_spec(self) -> Any:
        """Asked for when the iterator is passed to a `tf.function`."""
        self._stop_counting()
        return super()._type_spec

    def _stop_counting(self) -> None:
        if self._counts and self._pass:
            self._pass.counted = False
            self._source.report(self._pass)
        self._counts = False
