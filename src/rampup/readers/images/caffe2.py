"""Caffe2's LMDB databases, in which each value is a `TensorProtos` message of an image and its label."""

import os
from functools import cache
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.decoding import Pixels
from rampup.readers.images.images import Images, channels_last, labelled
from rampup.readers.protobuf import message_class

_TensorProtos = message_class(
    "TensorProtos",
    """
    field { name: "tensors" number: 1 label: LABEL_REPEATED type_name: "Tensor" }
    nested_type {
        name: "Tensor"
        field { name: "dims" number: 1 label: LABEL_REPEATED type: TYPE_INT64 }
        field { name: "floats" number: 3 label: LABEL_REPEATED type: TYPE_FLOAT }
        field { name: "int32s" number: 4 label: LABEL_REPEATED type: TYPE_INT32 }
        field { name: "bytes" number: 5 type: TYPE_BYTES }
        field { name: "strings" number: 6 label: LABEL_REPEATED type: TYPE_BYTES }
        field { name: "int64s" number: 10 label: LABEL_REPEATED type: TYPE_INT64 }
    }
    """,
)
_TENSOR_TAG = 1 << 3 | 2  # field 1, with a length before its content


def read_lmdb(folder: Path) -> Images:
    lmdb = require("lmdb")
    try:
        database = _opened(folder.resolve(), (folder / "data.mdb").stat().st_mtime_ns, os.getpid())
        if (folder / "data.mdb").stat().st_size < (database.info()["last_pgno"] + 1) * database.stat()["psize"]:
            raise ValueError("it is cut short")  # Reading on would end the process with a bus error.
        with database.begin(buffers=True) as reading:
            found = [(bytes(key), _label(_tensors(_after_the_image(value))[0])) for key, value in reading.cursor()]
    except (DecodeError, LookupError):
        raise _unreadable(folder, "its values are not an image and a label") from None
    except (lmdb.Error, OSError, ValueError) as error:
        raise _unreadable(folder, error) from None
    keys, stamp = [key for key, _ in found], (folder.resolve(), (folder / "data.mdb").stat().st_mtime_ns)

    def stored(row: int) -> Pixels | bytes:
        with _opened(*stamp, os.getpid()).begin() as reading:
            return _image(_tensors(reading.get(keys[row]))[0], folder)

    return labelled(stored, np.array([label for _, label in found]), lambda row: f"Image {row:,} of {folder}")


def _unreadable(folder: Path, reason: object) -> InputError:
    return InputError(f"{folder} cannot be read as Caffe2's LMDB: {reason}. Check what wrote it.")


_databases: dict[Path, Any] = {}


@cache
def _opened(folder: Path, changed: int, process: int) -> Any:
    """Once in each process: LMDB allows no more, and a database must not be used across a fork."""
    if folder in _databases:
        _databases.pop(folder).close()
    _databases[folder] = require("lmdb").open(str(folder), readonly=True, lock=False, readahead=False)
    return _databases[folder]


def _tensors(message: bytes | memoryview) -> Any:
    return _TensorProtos.FromString(bytes(message)).tensors


def _after_the_image(message: memoryview) -> memoryview:
    """Steps over the first tensor by its length, since parsing it would read the whole database just to open it."""
    if message[0] != _TENSOR_TAG:
        raise DecodeError
    size = 0
    for place, byte in enumerate(message[1:11]):  # a varint: seven bits a byte, the lowest first
        size |= (byte & 127) << 7 * place
        if byte < 128:
            return message[2 + place + size :]
    raise DecodeError


def _image(tensor: Any, folder: Path) -> Pixels | bytes:
    if tensor.strings or len(tensor.dims) < 2:  # an image file's content
        return bytes(tensor.strings[0] if tensor.strings else tensor.bytes)
    if len(tensor.bytes) != prod(tensor.dims):
        raise _unreadable(folder, "its raw images are not bytes of the size that they state")
    pixels = np.atleast_3d(np.frombuffer(tensor.bytes, np.uint8).reshape(tensor.dims).copy())
    return channels_last(pixels[None]).squeeze(0)


def _label(tensor: Any) -> float:
    labels: list[float] = tensor.floats or tensor.int32s or tensor.int64s
    if len(labels) > 1:
        raise ValueError("an image has several labels")
    return labels[0]
