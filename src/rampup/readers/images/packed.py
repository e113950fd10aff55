"""Many labelled images in one file: IDX, NumPy's `.npz` and Parquet."""

import re
import struct
import zipfile
import zlib
from math import prod
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles
from rampup.readers import limits
from rampup.readers.entries import Entry
from rampup.readers.images.images import Images, in_memory, labelled
from rampup.readers.splits import by_split, split_of

_NAMES = {"image": "x|images?|imgs?|data|pixels|jpe?g|png", "label": "y|labels?|targets?|class(es)?|cls"}
_IDX_OF_BYTES = b"\0\0\x08"


def read_idx(images: Path) -> Images:
    stem = re.sub(r"images(.)idx3", r"labels\1idx1", images.name.removesuffix(".gz"), flags=re.IGNORECASE)
    labels = next(filter(Path.is_file, map(images.with_name, (stem, f"{stem}.gz"))), None)
    if labels is None:
        raise InputError(f"{images} has no {stem} beside it. Get that too.")
    return in_memory(_idx_array(images), _idx_array(labels), str(images))


def _idx_array(path: Path) -> NDArray[np.uint8]:
    """Reads no more than the header promises."""
    with Entry.of(path).binary() as file:
        try:
            kind, axes = struct.unpack("3sB", file.read(4))
            shape = struct.unpack(f">{axes}I", file.read(4 * axes))
        except struct.error:
            kind = None
        if kind != _IDX_OF_BYTES or not 1 <= axes <= 4:
            raise InputError(f"{path} is not an IDX file of bytes. Get it again.")
        if prod(shape) > limits.IN_MEMORY_BYTES:
            raise InputError(f"{path} is over {limits.IN_MEMORY_BYTES >> 30} GiB, the limit for IDX. Use Parquet.")
        content = file.read(prod(shape) + 1)
    if len(content) != prod(shape):
        amount = "less" if len(content) < prod(shape) else "more"
        raise InputError(f"{path} holds {amount} than the {prod(shape):,} bytes that its header states. Get it again.")
    return np.frombuffer(content, np.uint8).reshape(shape)


def read_npz(path: Path) -> dict[str, Images]:
    """By split. Only the images and the labels are unpacked."""
    try:
        with np.load(path) as archive:
            _check_size([path], sum(member.file_size for member in archive.zip.infolist()))
            used = [name for name in archive.files if split_of(name)] or archive.files
            return {
                split: in_memory(
                    archive[_named("image", names, path)], archive[_named("label", names, path)], str(path)
                )
                for split, names in by_split(used, str).items()
            }
    except InputError:
        raise
    except (ValueError, zipfile.BadZipFile, EOFError, zlib.error, TypeError, MemoryError):
        raise InputError(f"{path} is cut short, or holds more than plain arrays. Save it with numpy.savez.") from None


def read_parquet(paths: list[Path]) -> Images:
    """The images are bytes, or Hugging Face's records of `bytes` and `path`. They are held, still encoded."""
    names = ParquetFiles(paths).schema.names
    files = ParquetFiles(paths, [_named(kind, names, paths[0]) for kind in _NAMES])
    _check_size(paths, files.bytes)
    images, labels = pa.concat_tables(files.tables()).columns
    if pa.types.is_struct(images.type) and "bytes" in images.type.names:
        images = images.flatten()[images.type.get_field_index("bytes")]
    if "binary" not in str(images.type) or pa.types.is_nested(images.type) or pa.types.is_nested(labels.type):
        raise InputError(f"{paths[0]} has {images.type} and {labels.type}. Give a row one encoded image and one label.")

    def where(row: int) -> str:
        return f"Image {row:,} from {paths[0]} on"

    for kind, column in {"bytes": images, "label": labels}.items():
        if column.null_count:
            raise InputError(
                f"{where(column.is_null().index(True).as_py())} has no {kind}. Add them, or remove the row."
            )
    return labelled(lambda row: images[row].as_py(), labels.to_numpy(), where)


def _check_size(paths: list[Path], unpacked_bytes: int) -> None:
    if unpacked_bytes > limits.IMAGE_SET_BYTES:
        raise InputError(
            f"{paths[0]} has over {limits.IMAGE_SET_BYTES >> 30} GiB of images. Stream Parquet, and decode in a "
            "transform."
        )
    limits.require_usual_ratio(paths[0], unpacked_bytes, sum(path.stat().st_size for path in paths))


def _named(kind: str, names: list[str], where: Path) -> str:
    pattern = _NAMES[kind]
    found = [name for name in names if any(re.fullmatch(pattern, word) for word in re.split(r"[\W_]+", name.lower()))]
    found = [name for name in found if re.fullmatch(pattern, name.lower())] or found
    if len(found) != 1:
        raise InputError(f"{where}: which of {', '.join(names)} holds the {kind}s? Name just that one {kind!r}.")
    return found[0]
