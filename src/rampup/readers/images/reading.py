"""Telling how a set of images is stored, and which of them are for training, validation and test."""

import dataclasses
import gzip
import re
import struct
import unicodedata
import zipfile
import zlib
from math import prod
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.files import ParquetFiles, is_parquet
from rampup.loader.paths import PathLike, find_files, is_hidden, walk
from rampup.readers.images.caffe2 import read_lmdb
from rampup.readers.images.decoding import is_clutter, is_picture
from rampup.readers.images.images import MAX_DECODED_BYTES, Images, in_memory, labelled
from rampup.readers.splits import SPLITS, by_split, split_of

_IMAGE_NAMES, _LABEL_NAMES = "x|images?|imgs?|data|pixels|jpe?g|png", "y|labels?|targets?|class(es)?|cls"


def read_images(path: PathLike, channels: Literal[1, 3] | None = None) -> dict[str, Images]:
    """Labelled images by split: "train", and "valid" and "test" if their files, folders or arrays are named so.

    It reads IDX files, an `.npz`, a folder for each class, Parquet with encoded images, and Caffe2's LMDB.
    By default the images have one channel if a sample of the training images is all grey, and otherwise three.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"channels={channels!r} is not possible. Give 1 for grey or 3 for colour, or leave it out.")
    root = expanded(path).absolute()
    if not root.exists():
        raise InputError(f"{str(path)!r} does not exist (looked from {Path.cwd()}). Check the path.")
    try:
        splits = _read(root.parent if root.name == "data.mdb" else root)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or root}: {error.strerror or error}.") from None
    if "train" not in splits:
        raise InputError(f"{root} has images for {' and '.join(splits)}, but none named for training. Check the path.")
    for split, each in splits.items():
        if set(each.classes).isdisjoint(splits["train"].classes):
            raise InputError(
                f"The {split} images in {root} have classes such as {each.classes[0]!r}, and none that training has. "
                "Sort them into the same classes, or move them away."
            )
    channels = channels or splits["train"].usual_channels()
    return {split: dataclasses.replace(each, channels=channels) for split, each in _with_common_classes(splits).items()}


def _read(root: Path) -> dict[str, Images]:
    """Tries each layout in turn, the least ambiguous first."""
    if root.is_file():
        return _file(root)
    if (root / "data.mdb").is_file():
        return {"train": read_lmdb(root)}
    entries = [entry for entry in sorted(root.iterdir()) if not is_clutter(entry.name)]
    if splits := _idx_files(entries):
        return splits
    folders = [entry for entry in entries if entry.is_dir() and any(map(_holds_images, walk(entry, is_clutter)))]
    if splits := _archives(entries, folders):
        return splits
    if _are_splits(folders):
        return _one_for_each_split(folders)
    is_only_a_wrapper = len(folders) == 1 and not _is_class(folders[0]) and not any(map(_holds_images, entries))
    return _read(folders[0]) if is_only_a_wrapper else _tables_or_class_folders(root)


def _idx_files(entries: list[Path]) -> dict[str, Images]:
    found = [entry for entry in entries if re.search(r"images.idx3", entry.name.lower()) and entry.is_file()]
    if not found:
        return {}
    packed_or_not = {file.name.removesuffix(".gz"): file for file in found}
    splits = by_split(packed_or_not.values(), lambda file: file.name)
    return {split: _idx(_only(files)) for split, files in splits.items()}


def _archives(entries: list[Path], folders: list[Path]) -> dict[str, Images]:
    """Reads one `.npz`, or one for each split."""
    archives = [entry for entry in entries if entry.suffix.lower() == ".npz"]
    if not archives or (len(archives) > 1 and not all(split_of(archive.name) for archive in archives)):
        return {}
    for folder in folders:
        if any(map(is_picture, walk(folder, is_clutter))):
            raise InputError(
                f"Either {archives[0]} or folders such as {folder} could be the images. Give that file's path, or "
                "move one of them away."
            )
    return _npz(archives[0]) if len(archives) == 1 else _one_for_each_split(archives)


def _are_splits(folders: list[Path]) -> bool:
    all_named = len(folders) > 1 and all(split_of(folder.name) for folder in folders)
    return any(split_of(folder.name) == "train" and (all_named or not _is_class(folder)) for folder in folders)


def _tables_or_class_folders(root: Path) -> dict[str, Images]:
    """Reads whichever there are more of: Parquet files or pictures."""
    files = [each.path for each in find_files([root], lambda _: True, "files", is_clutter)]
    pictures = list(filter(is_picture, files))
    others = [file for file in files if not is_picture(file) and not any(map(is_hidden, file.relative_to(root).parts))]
    tables = list(filter(is_parquet, others))
    if len(tables) > len(pictures):
        splits = by_split(tables, lambda file: str(file.relative_to(root)))
        return {split: _parquet(each) for split, each in splits.items()}
    if not pictures:
        raise InputError(f"{root} holds no images in any known form. Check the path.")
    return {"train": dataclasses.replace(_class_folders(root, pictures), strays=others)}


def _file(path: Path) -> dict[str, Images]:
    if path.suffix.lower() == ".npz":
        return _npz(path)
    if not is_parquet(path):
        raise InputError(
            f"{path} is neither an .npz nor Parquet. Give the images' folder, and unpack it if it is packed."
        )
    return {"train": _parquet([path])}


def _one_for_each_split(paths: list[Path]) -> dict[str, Images]:
    splits = {}
    for split, each in by_split(paths, lambda path: path.name).items():
        splits[split], *more = _read(_only(each)).values()
        if more:
            raise InputError(f"{each[0]} is named for one split and holds several. Give its own path, or divide it.")
    return splits


def _holds_images(path: Path) -> bool:
    packed = path.name.endswith((".mdb", ".npz", "ubyte", "ubyte.gz"))
    return path.is_file() and (packed or is_picture(path) or is_parquet(path))


def _is_class(folder: Path) -> bool:
    """Images lie right in it, as in one of vehicles that is called `train`."""
    return any(map(is_picture, folder.iterdir()))


def _only(paths: list[Path]) -> Path:
    if len(paths) > 1:
        raise InputError(f"{paths[0]} and {paths[1]} are named for the same split. Move one away.")
    return paths[0]


def _with_common_classes(splits: dict[str, Images]) -> dict[str, Images]:
    """A class has one number in all splits, even if some lack it."""
    names = {name for images in splits.values() for name in images.classes}
    classes = sorted(names, key=int) if all(name.isdecimal() for name in names) else sorted(names)
    numbers = {name: number for number, name in enumerate(classes)}
    return {
        split: dataclasses.replace(
            each, classes=classes, labels=np.array([numbers[name] for name in each.classes])[each.labels]
        )
        for split in SPLITS
        if (each := splits.get(split))
    }


def _class_folders(root: Path, files: list[Path]) -> Images:
    if loose := next((file for file in files if file.parent == root), None):
        raise InputError(f"{loose} is in no class's folder. Put each image in a folder that is named after its class.")
    # macOS may spell the é of one folder in two characters, and of another in one.
    labels = np.array([unicodedata.normalize("NFC", file.relative_to(root).parts[0]) for file in files])
    return labelled(lambda row: files[row].read_bytes(), labels, lambda row: str(files[row]))


def _idx(images: Path) -> Images:
    stem = re.sub(r"images(.)idx3", r"labels\1idx1", images.name.removesuffix(".gz"), flags=re.IGNORECASE)
    labels = next(filter(Path.is_file, map(images.with_name, (stem, f"{stem}.gz"))), None)
    if labels is None:
        raise InputError(f"{images} has no {stem} beside it. Get that too.")
    return in_memory(_idx_array(images), _idx_array(labels), str(images))


def _idx_array(path: Path) -> NDArray[np.uint8]:
    try:
        content = path.read_bytes()
        content = gzip.decompress(content) if content.startswith(b"\x1f\x8b") else content
        shape = struct.unpack_from(f">{content[3]}I", content, 4)
        if content.startswith(b"\0\0\x08") and len(content) == 4 + 4 * len(shape) + prod(shape):
            return np.frombuffer(content, np.uint8, offset=4 + 4 * len(shape)).reshape(shape)
    except (EOFError, gzip.BadGzipFile, zlib.error, struct.error, IndexError):
        pass
    raise InputError(f"{path} is cut short, or is not an IDX file of bytes. Get it again.")


def _npz(path: Path) -> dict[str, Images]:
    try:
        with np.load(path) as archive:
            arrays = dict(archive)
    except (ValueError, zipfile.BadZipFile, EOFError, zlib.error, TypeError):
        raise InputError(
            f"{path} is cut short, or holds more than arrays of numbers. Save it with numpy.savez."
        ) from None
    used = [name for name in arrays if split_of(name)] or list(arrays)
    return {
        split: in_memory(
            arrays[_named(_IMAGE_NAMES, names, path)], arrays[_named(_LABEL_NAMES, names, path)], str(path)
        )
        for split, names in by_split(used, str).items()
    }


def _named(pattern: str, names: list[str], where: Path) -> str:
    found = [name for name in names if any(re.fullmatch(pattern, word) for word in re.split(r"[\W_]+", name.lower()))]
    exact = [name for name in found if re.fullmatch(pattern, name.lower())]
    found = exact or found
    if len(found) != 1:
        usual = "image" if pattern == _IMAGE_NAMES else "label"
        raise InputError(f"{where}: which of {', '.join(names)} holds the {usual}s? Name just that one {usual!r}.")
    return found[0]


def _parquet(paths: list[Path]) -> Images:
    """The images are bytes, or Hugging Face's records of `bytes` and `path`. They are held, still encoded."""
    names = ParquetFiles(paths).schema.names
    files = ParquetFiles(paths, [_named(kind, names, paths[0]) for kind in (_IMAGE_NAMES, _LABEL_NAMES)])
    if files.bytes > MAX_DECODED_BYTES:
        raise InputError(
            f"{paths[0]} has over {MAX_DECODED_BYTES >> 30} GiB of images. Stream it, and decode in a transform."
        )
    images, labels = pa.concat_tables(files.tables()).columns
    if pa.types.is_struct(images.type) and "bytes" in images.type.names:
        images = images.flatten()[images.type.get_field_index("bytes")]
    if "binary" not in str(images.type) or pa.types.is_nested(images.type) or images.null_count or labels.null_count:
        raise InputError(f"{paths[0]} needs an encoded image and a label in every row. Its images are {images.type}.")
    return labelled(lambda row: images[row].as_py(), labels.to_numpy(), lambda row: f"Image {row:,} from {paths[0]} on")
