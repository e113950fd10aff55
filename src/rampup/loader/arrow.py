"""How each Arrow type becomes a column. `docs/loader.md` has the policy as a table."""

from collections import Counter
from collections.abc import Mapping
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types

from rampup.errors import InputError, unknown
from rampup.loader.ragged import Ragged

_NUMBERS = {pa.from_numpy_dtype(np.dtype(code)).id for code in "bhiqBHIQfd"}
_ROUNDS_CENTS = 1e13  # A float64 keeps 15 digits, so from here on it may change an amount or an id.


def check_schema(schema: pa.Schema, fill_nulls: Mapping[str, Any]) -> None:
    """Raises `InputError` for a column that has no place in a batch, or a filler that does not suit its column."""
    table = _flattened(pa.Table.from_batches([], schema))
    names = Counter(table.schema.names)
    for name, count in names.items():
        if count > 1:
            raise InputError(f"There are {count} columns named {name!r}. Rename one of them.")
    for name in fill_nulls:
        if name not in names:
            raise unknown("column in fill_nulls", name, names)
    from_arrow(table, fill_nulls)


def from_arrow(table: pa.Table, fill_nulls: Mapping[str, Any]) -> dict[str, Any]:
    table = _flattened(table)
    columns = zip(table.column_names, table.columns, strict=True)
    return {name: arrow_column(name, column, fill_nulls.get(name)) for name, column in columns}


def _flattened(table: pa.Table) -> pa.Table:
    return _flattened(table.flatten()) if any(types.is_struct(kind) for kind in table.schema.types) else table


def arrow_column(name: str, column: pa.Array | pa.ChunkedArray, filler: Any = None) -> Any:
    kind = plain_type(column.type)
    try:
        array = column if column.type == kind else column.cast(kind)
        if isinstance(array, pa.ChunkedArray):
            array = array.chunk(0) if array.num_chunks == 1 else pa.concat_arrays(array.chunks or [pa.nulls(0, kind)])
        if not is_list(kind):
            return _dense(array, filler)
        if array.null_count:  # A null list may cover values, which `flatten` leaves out.
            ends = array.value_lengths().fill_null(0).to_numpy().cumsum()
            return Ragged(_dense(array.flatten(), filler), np.append(0, ends))
        offsets = array.offsets.to_numpy()
        start, stop = int(offsets[0]), int(offsets[-1])
        return Ragged(_dense(array.values.slice(start, stop - start), filler), offsets - start if start else offsets)
    except NotImplementedError:
        problem = f"has the type {column.type}, which cannot be a tensor. Leave it out with columns="
    except (pa.ArrowException, OverflowError) as error:
        problem = f"cannot be read as its type {column.type} calls for: {error}. Leave it out with columns="
    except InputError as error:
        problem = str(error)
    raise InputError(f"Column {name!r} {problem}.".replace("large_", ""))


def _dense(array: pa.Array, filler: Any) -> Any:
    kind = array.type
    if kind.id in _NUMBERS and filler is None and not array.null_count:  # the usual case, first for speed
        return array.to_numpy()
    if isinstance(kind, pa.FixedShapeTensorType):
        if (order := list(kind.permutation or ())) != sorted(order):
            raise NotImplementedError
        return _dense(array.storage, filler).reshape(len(array), *kind.shape)
    if isinstance(kind, pa.BaseExtensionType):
        return _dense(array.storage, filler)
    if types.is_fixed_size_list(kind):
        size = kind.list_size
        if array.null_count:  # A null row is a row of nulls.
            array = array.fill_null(pa.scalar([None] * size, kind))
        values = _dense(array.flatten(), filler)
        values = values.to_numpy(zero_copy_only=False) if isinstance(values, pa.Array) else values
        return values.reshape(len(array), size, *values.shape[1:])
    if types.is_nested(kind) or types.is_interval(kind):
        raise NotImplementedError
    if types.is_null(kind) and isinstance(filler, str | bytes):
        array = array.cast(plain_type(pa.scalar(filler).type))
    array = _filled(_numeric(array), filler)
    kind = array.type
    is_whole = types.is_integer(kind) or types.is_boolean(kind)
    if is_whole and array.null_count:
        return np.ma.MaskedArray(_dense(array, 0), array.is_null().to_numpy(zero_copy_only=False))
    if is_whole or types.is_floating(kind) or types.is_temporal(kind):
        return array.to_numpy(zero_copy_only=False)
    return array


def _numeric(array: pa.Array) -> pa.Array:
    """The types that NumPy lacks, as the nearest that it has."""
    kind = array.type
    if types.is_null(kind):
        return array.cast(pa.float32())
    if types.is_decimal(kind):
        return array.cast(pa.int64()) if kind.scale <= 0 else _nearest_floats(array)
    if types.is_time(kind):
        ticks = array.view(pa.int32() if kind.bit_width == 32 else pa.int64())
        return ticks.cast(pa.int64()).cast(pa.duration(kind.unit))
    return array


def _nearest_floats(decimals: pa.Array) -> pa.Array:
    floats = decimals.cast(pa.string()).cast(pa.float64())  # Arrow's own cast can be a bit off.
    large = np.abs(floats.to_numpy(zero_copy_only=False)) >= _ROUNDS_CENTS
    for written in decimals.filter(large).to_pylist():
        if Decimal(repr(float(written))) != written:
            raise InputError(f"holds {written}, which a float64 would round. Store it as whole numbers or as text")
    return floats


def _filled(array: pa.Array, filler: Any) -> pa.Array:
    if filler is None:
        return array
    try:
        value = pa.scalar(filler).cast(array.type)
    except (pa.ArrowException, OverflowError):
        raise InputError(f"is {array.type}, so fill_nulls cannot fill it with {filler!r}. Give such a value") from None
    return array.fill_null(value) if array.null_count else array


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind))


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The type without what only says how a writer stored it."""
    if kind.id in _NUMBERS:
        return kind
    if types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if types.is_string(kind) or types.is_string_view(kind):
        return pa.large_string()
    if types.is_binary(kind) or types.is_binary_view(kind):
        return pa.large_binary()
    if is_list(kind):
        return (pa.list_ if types.is_list(kind) else pa.large_list)(plain_type(kind.value_type))
    if types.is_fixed_size_list(kind):
        return pa.list_(plain_type(kind.value_type), kind.list_size)
    return kind
