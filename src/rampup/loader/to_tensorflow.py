"""Batches as TensorFlow tensors."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from rampup.errors import InputError
from rampup.loader.batch import Share, as_numpy, nulls_error, to_batch
from rampup.loader.ragged import Ragged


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
