"""Times as Spark, Hive and Impala store them: a day and its nanoseconds, which no 64-bit unit holds for every date."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import types


def as_written(in_micros: pa.Array, in_nanos: pa.Array) -> pa.Array | None:
    """Of two readings of a column, the one that changes no time, if either does.

    Microseconds drop the last digits, and nanoseconds wrap around outside the years 1677 to 2262.
    """
    both = zip(_times(in_micros), _times(in_nanos), strict=True)
    pairs = [(_ticks(micros), _ticks(nanos)) for micros, nanos in both if micros.type != nanos.type]
    if all(np.array_equal(micros * 1000, nanos) for micros, nanos in pairs):  # The product wraps around alike.
        return in_micros
    if all(np.array_equal(micros, nanos // 1000) for micros, nanos in pairs):
        return in_nanos
    return None


def _times(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays of times within a column, at any depth."""
    if types.is_struct(array.type):
        for field in array.flatten():
            yield from _times(field)
    elif types.is_nested(array.type):
        yield from _times(array.values)
    elif types.is_timestamp(array.type):
        yield array


def _ticks(times: pa.Array) -> Any:
    return times.drop_null().view(pa.int64()).to_numpy()
