"""Whatever holds the user's rows, behind one small interface."""

import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.digests import short_digest
from rampup.errors import InputError, unknown
from rampup.loader.arrow import arrow_column, check_schema, from_arrow
from rampup.loader.columns import Columns
from rampup.loader.parquet.source import Parquet
from rampup.loader.ragged import Ragged

MEMORY_BUDGET = "2GiB"  # Fixed, and never detected: it shapes the order of rows, on which all ranks must agree.

_SIZE = re.compile(r"(\d*\.?\d+)\s*(?:([kmgtp])(i)?)?b?")


class Source(Protocol):
    def __len__(self) -> int: ...

    def take(self, rows: NDArray[np.int64]) -> Any:
        """These rows, as a dict of columns if the source has columns."""

    def fingerprint(self) -> str:
        """A quick digest of the size and of a sample of the rows."""


def open_source(
    source: Any,
    columns: Sequence[str] | None = None,
    fill_nulls: Mapping[str, Any] | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
) -> Source:
    if isinstance(columns, str) or (columns is not None and not len(columns)):
        raise InputError(f"columns={columns!r} must be a list of one or more names.")
    if not isinstance(fill_nulls, Mapping | None):
        raise InputError(f"fill_nulls={fill_nulls!r} must give a value for each column, as in {{'age': -1}}.")
    opened = _open(source, None if columns is None else list(columns), fill_nulls or {}, byte_size(memory_budget))
    if len(opened) == 0:
        raise InputError("The source has no rows. Check the path or the filter that made it.")
    return opened


def byte_size(budget: int | str) -> int:
    if parts := _SIZE.fullmatch(str(budget).strip().lower()):
        number, prefix, binary = parts.groups()
        power = " kmgtp".index(prefix or " ")
        if size := int(float(number) * (1024 if binary else 1000) ** power):
            return size
    raise InputError(f"memory_budget={budget!r} is not a size. Give a number of bytes, or text such as '512MiB'.")


def _open(source: Any, columns: list[str] | None, fill_nulls: Mapping[str, Any], budget: int) -> Source:
    places = source if isinstance(source, list | tuple) and source else [source]
    if all(isinstance(place, str | os.PathLike) for place in places):
        return Parquet(places, columns, fill_nulls, budget)
    if isinstance(source, pa.Table | pa.RecordBatch):
        table = pa.table(source)
        table = table if columns is None else table.select(_chosen(table.schema.names, columns))
        check_schema(table.schema, fill_nulls)
        return Arrays(from_arrow(table, fill_nulls))
    is_frame = any(kind.__name__ == "DataFrame" for kind in type(source).__mro__)
    if is_frame or isinstance(source, Mapping):
        names = _chosen(list(source.columns if is_frame else source), columns)
        _chosen(names, list(fill_nulls))  # Only to refuse an unknown name.
        return Arrays({name: _column(name, source[name], fill_nulls.get(name)) for name in names})
    if columns is not None or fill_nulls:
        raise InputError(f"columns= and fill_nulls= need a source with columns, not a {type(source).__name__}.")
    if isinstance(source, tuple) and source and all(getattr(part, "ndim", 0) for part in source):
        raise InputError('A tuple of arrays could be columns or rows. Name the columns, as in {"x": x, "y": y}.')
    if isinstance(source, range):
        return Range(source)
    if not isinstance(source, bytes) and hasattr(source, "__len__") and hasattr(source, "__getitem__"):
        return Items(source)
    raise InputError(
        f"A {type(source).__name__} is not a source of rows. Pass Parquet paths, a dict of arrays, an Arrow table, a "
        "data frame or a map-style Dataset. A DataLoader, with its sampler, serves only in a Workload."
    )


def _chosen(names: list[str], columns: list[str] | None) -> list[str]:
    for name in columns or ():
        if name not in names:
            raise unknown("column", name, map(str, names))
    return names if columns is None else columns


def _column(name: str, values: Any, filler: Any) -> Any:
    """Tensors stay tensors, rows of one shape are stacked, and rows of different lengths become a `Ragged`."""
    torch = sys.modules.get("torch")
    if isinstance(values, Ragged):
        return values
    if torch and isinstance(values, torch.Tensor) and values.ndim:
        return values.detach()
    if isinstance(values, np.ma.MaskedArray) and values.ndim:
        return values if filler is None else values.filled(filler)
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return arrow_column(name, values, filler)
    nullable = hasattr(getattr(values, "dtype", None), "na_value")  # pandas's own types
    if hasattr(values, "to_arrow") and values.null_count():  # Polars would make floats of whole numbers with nulls.
        return arrow_column(name, values.to_arrow(), filler)
    if not nullable and filler is None and (array := _numpy_column(name, values)) is not None:
        return array
    try:
        return arrow_column(name, pa.array(values, from_pandas=True), filler)
    except (pa.ArrowException, TypeError, OverflowError):
        raise InputError(f"The rows of column {name!r} differ in shape or type. Pad them, or use a Dataset.") from None


def _numpy_column(name: str, values: Any) -> NDArray[Any] | None:
    """Converts a column with NumPy alone. None means that it needs Arrow, for nulls or rows of different lengths."""
    try:
        array: NDArray[Any] = np.asarray(values)
        holds_objects = array.ndim and array.dtype == object
        first = next((each for each in array.flat if each is not None), None) if holds_objects else None
        array = np.stack(list(array)) if isinstance(first, np.ndarray | list) else array
    except ValueError:
        return None
    if array.ndim == 0:
        raise InputError(f"Column {name!r} is a single {type(values).__name__}. It needs one entry per row.")
    if isinstance(values, list | tuple) and array.dtype.kind == "f":
        large = np.abs(array) >= np.float64(2**53)
        if large.any() and (np.array(values, object)[large] != array[large].astype(object)).any():
            raise InputError(f"Column {name!r} has whole numbers that a float would round. Pass an array of one type.")
    return None if array.dtype == object and isinstance(first, Number | np.bool_ | np.ndarray | list) else array


class Arrays:
    """Columns of equal length in memory."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        lengths = {name: len(values) for name, values in columns.items()}
        if len(set(lengths.values())) > 1:
            listed = ", ".join(f"{name!r} has {length:,}" for name, length in lengths.items())
            raise InputError(f"The columns must have the same number of rows, but {listed}.")
        self._count = next(iter(lengths.values()), 0)
        self.columns, self._columns = columns, Columns(columns)

    def __len__(self) -> int:
        return self._count

    def take(self, rows: NDArray[np.int64]) -> dict[str, Any]:
        return self._columns.take(rows)

    def fingerprint(self) -> str:
        taken = self.take(np.linspace(0, self._count - 1, num=min(self._count, 64)).astype(np.int64))
        flat = {name: (each.values if isinstance(each, Ragged) else each).reshape(-1) for name, each in taken.items()}
        return _digest(self._count, {name: each[:: len(each) // 1024 + 1].tolist() for name, each in flat.items()})


class Range:
    """A `range`: rows that are not stored, but made from their numbers by a transform."""

    def __init__(self, numbers: range) -> None:
        self._numbers = numbers

    def __len__(self) -> int:
        return len(self._numbers)

    def take(self, rows: NDArray[np.int64]) -> NDArray[np.int64]:
        return rows * self._numbers.step + self._numbers.start

    def fingerprint(self) -> str:
        return _digest(self._numbers)


class Items:
    """A map-style `Dataset`."""

    def __init__(self, dataset: Any) -> None:
        from torch.utils.data import IterableDataset

        if isinstance(dataset, IterableDataset):
            raise InputError("An IterableDataset cannot be shared out exactly. Pass a map-style Dataset.")
        self.dataset = dataset

    def __len__(self) -> int:
        return len(self.dataset)

    @cached_property
    def only_looks_up(self) -> bool:
        """Whether its rows are surely stored as they are."""
        from torch.utils.data import Subset, TensorDataset

        dataset = self.dataset
        while type(dataset) is Subset:
            dataset = dataset.dataset
        return type(dataset) in (TensorDataset, list, tuple)

    @property
    def draws_nothing(self) -> bool:
        """Whether its rows surely need no seed, as a dataset can say by an attribute of this name."""
        return self.only_looks_up or getattr(self.dataset, "draws_nothing", None) is True

    def take(self, rows: NDArray[np.int64]) -> Iterator[Any]:
        """Each row is decoded only as it is asked for, so that the caller can seed it first."""
        return (self.dataset[row] for row in rows.tolist())

    def fingerprint(self) -> str:
        from torch.utils.data import Subset

        if callable(own := getattr(self.dataset, "fingerprint", None)):
            return _digest(len(self), own())
        chosen = self.dataset.indices[:64] if isinstance(self.dataset, Subset) else ()
        return _digest(type(self.dataset).__name__, len(self), list(map(int, chosen)))


def _digest(*parts: object) -> str:
    return short_digest(parts, 8)
