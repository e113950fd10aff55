"""Batches as users get them."""

import copy
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.ragged import Ragged


class Share(NamedTuple):
    """One rank's part of a global batch. The first `real` rows count; any others are filler."""

    data: Any
    rows: NDArray[np.int64]
    real: int


class Batch(dict[str, Any]):
    """Column names to arrays. `mask` is True for real rows, and `index` holds the rows' numbers in the source."""

    mask: Any
    index: Any

    # These two let code that was written for Hugging Face's batches run unchanged.
    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"The batch has no column {name!r}. It has {', '.join(map(repr, self))}.")
        return self[name]

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        def moved(leaf: Any) -> Any:
            return leaf.to(device, **{"non_blocking": True} if non_blocking else {}) if hasattr(leaf, "to") else leaf

        batch: Batch = map_batch(moved, self)
        return batch


class TupleBatch(tuple[Any, ...]):
    """The batch of a `Dataset` whose rows are tuples, with the same `mask` and `index`."""

    mask: Any
    index: Any


def to_batch(share: Share, convert: Callable[[Any], Any]) -> Any:
    """A share with `convert` applied to every leaf. Dicts and plain tuples or lists also get `mask` and `index`."""
    data = map_leaves(convert, share.data)
    if not isinstance(data, dict) and type(data) not in (tuple, list):
        return data
    batch = Batch(data) if isinstance(data, dict) else TupleBatch(data)
    batch.index = convert(share.rows)
    batch.mask = convert(np.arange(len(share.rows)) < share.real)
    return batch


def map_batch(convert: Callable[[Any], Any], batch: Any) -> Any:
    """As `map_leaves`, for a finished batch with its `mask` and `index`."""
    data = map_leaves(convert, batch)
    if isinstance(batch, Batch | TupleBatch):
        data = type(batch)(data)
        data.mask, data.index = convert(batch.mask), convert(batch.index)
    return data


def map_leaves(convert: Callable[[Any], Any], data: Any) -> Any:
    if isinstance(data, np.ndarray):
        return convert(data)
    if isinstance(data, Ragged):
        return Ragged(convert(data.values), convert(data.offsets))
    if isinstance(data, Mapping):
        mapped = {}
        for name, value in data.items():
            try:
                mapped[name] = map_leaves(convert, value)
            except _NullsError:
                raise nulls_error(f"Column {name!r}") from None
        return mapped
    if isinstance(data, tuple | list) and not hasattr(data, "to"):  # A PackedSequence knows which parts may move.
        parts = [map_leaves(convert, part) for part in data]
        return type(data)(*parts) if hasattr(data, "_fields") else tuple(parts) if isinstance(data, tuple) else parts
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        data = copy.copy(data)
        for field in dataclasses.fields(data):
            object.__setattr__(data, field.name, map_leaves(convert, getattr(data, field.name)))
        return data
    return convert(data)


def as_numpy(leaf: Any) -> Any:
    return leaf.numpy(force=True) if hasattr(leaf, "detach") else leaf


def as_tensor(leaf: Any) -> Any:
    """Numeric arrays become tensors of the same type, without a copy where possible. All else stays as it is."""
    if not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
        return leaf
    import torch

    if isinstance(leaf, np.ma.MaskedArray):
        if leaf.mask.any():
            raise _NullsError(nulls_error("An array of the batch"))
        leaf = leaf.data
    if not (leaf.flags.writeable and leaf.flags.c_contiguous and leaf.dtype.isnative):
        leaf = leaf.astype(leaf.dtype.newbyteorder("="), order="C")
    return torch.from_numpy(leaf)


class _NullsError(InputError):
    """Raised where the column's name is not known."""


def nulls_error(column: str) -> InputError:
    return InputError(
        f"{column} has nulls, which a tensor of whole numbers or booleans cannot hold. Give their value with "
        "fill_nulls=, or leave the column out with columns=."
    )
