"""Caffe2's LMDB databases, in which each value is a `TensorProtos` message of an image and its label."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.decoding import Pixels
from rampup.readers.images.images import Images, labelled

# The numbers of a `TensorProto`'s fields
_DIMS, _FLOATS, _INT32S, _BYTES, _STRINGS, _INT64S = 1, 3, 4, 5, 6, 10


def read_lmdb(folder: Path) -> Images:
    lmdb = require("lmdb")
    try:
        database = _opened(folder.resolve(), (folder / "data.mdb").stat().st_mtime_ns, os.getpid())
        if (folder / "data.mdb").stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
            raise ValueError("it is cut short")  # Reading on would end the process with a bus error.
        with database.begin(buffers=True) as reading:
            found = [(bytes(key), _label(_tensors(value)[1])) for key, value in reading.cursor()]
    except (lmdb.Error, OSError, ValueError, LookupError) as error:
        reason = "its values are not an image and a label" if isinstance(error, LookupError) else error
        raise InputError(f"{folder} cannot be read as Caffe2's LMDB: {reason}. Check what wrote it.") from None
    keys, stamp = [key for key, _ in found], (folder.resolve(), (folder / "data.mdb").stat().st_mtime_ns)

    def stored(row: int) -> Pixels | bytes:
        with _opened(*stamp, os.getpid()).begin() as reading:
            return _image(_tensors(reading.get(keys[row]))[0])

    return labelled(stored, np.array([label for _, label in found]), lambda row: f"Image {row:,} of {folder}")


_databases: dict[Path, Any] = {}


@cache
def _opened(folder: Path, changed: int, process: int) -> Any:
    """Once in each process: LMDB allows no more, and a database must not be used across a fork."""
    if folder in _databases:
        _databases.pop(folder).close()
    _databases[folder] = require("lmdb").open(str(folder), readonly=True, lock=False, readahead=False)
    return _databases[folder]


def _tensors(message: Any) -> list[dict[int, list[Any]]]:
    tensors: list[dict[int, list[Any]]] = []
    for number, tensor in _fields(memoryview(message)):
        if number == 1 and not isinstance(tensor, int):
            tensors.append({})
            for field, value in _fields(tensor):
                tensors[-1].setdefault(field, []).append(value)
    return tensors


def _image(tensor: dict[int, list[Any]]) -> Pixels | bytes:
    if _STRINGS in tensor:
        return bytes(tensor[_STRINGS][0])
    if len(dims := _numbers(tensor.get(_DIMS, []))) < 2:
        return bytes(tensor[_BYTES][0])
    return np.atleast_3d(np.array(tensor[_BYTES][0], np.uint8).reshape(dims))


def _label(tensor: dict[int, list[Any]]) -> float:
    if _FLOATS in tensor:
        return float(np.frombuffer(tensor[_FLOATS][0], "<f4")[0])
    return _numbers(tensor.get(_INT32S) or tensor[_INT64S])[0]


def _numbers(values: list[Any]) -> list[int]:
    """A repeated field comes number by number, or packed."""
    numbers = []
    for value in values:
        if isinstance(value, int):
            numbers.append(value)
        while not isinstance(value, int) and len(value):
            number, value = _varint(value)
            numbers.append(number)
    return numbers


def _fields(message: memoryview) -> Iterator[tuple[int, Any]]:
    while len(message):
        tag, message = _varint(message)
        size, message = _varint(message) if tag & 7 in (0, 2) else ({1: 8, 5: 4}[tag & 7], message)
        if tag & 7 == 0:
            yield tag >> 3, size
        else:
            yield tag >> 3, message[:size]
            message = message[size:]


def _varint(message: memoryview) -> tuple[int, memoryview]:
    length = next((place + 1 for place, byte in enumerate(message[:10]) if byte < 128), len(message) + 1)
    return sum((message[place] & 127) << 7 * place for place in range(length)), message[length:]
