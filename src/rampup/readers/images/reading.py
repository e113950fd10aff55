"""Telling how a set of images is stored, and which of them are for training, validation and test."""

import dataclasses
import re
from pathlib import Path
from typing import Literal

import numpy as np

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.parquet.files import is_parquet
from rampup.loader.paths import PathLike, find_files, is_hidden
from rampup.readers.copies import on_disk
from rampup.readers.images.caffe2 import read_lmdb
from rampup.readers.images.decoding import is_clutter, is_picture
from rampup.readers.images.folders import classes_by_split
from rampup.readers.images.images import Images, labelled
from rampup.readers.images.levels import find_levels
from rampup.readers.images.packed import read_idx, read_npz, read_parquet
from rampup.readers.splits import SPLITS, by_split, split_of, to_hold_out

Splits = dict[str, Images]

_COMPANIONS = re.compile(r"idx[13].ubyte|^lock\.mdb$", re.IGNORECASE)  # They belong to a file that is read.


def read_images(path: PathLike, channels: Literal[1, 3] | None = None) -> dict[str, Images]:
    """Labelled images by split: "train", and "valid" and "test" if their files, folders or arrays are named so.

    It reads IDX files, an `.npz`, a folder for each class, Parquet with encoded images, and Caffe2's LMDB.
    By default the images have one channel if a sample of the training images is all grey, and otherwise three.
    """
    if channels not in (None, 1, 3):
        raise InputError(f"channels={channels!r} is not possible. Give 1 for grey or 3 for colour, or leave it out.")
    root = expanded(on_disk(path)).absolute()
    if not root.exists():
        raise InputError(f"{str(path)!r} does not exist (looked from {Path.cwd()}). Check the path.")
    try:
        splits = _file(root) if root.is_file() else _folder(root)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or root}: {error.strerror or error}.") from None
    to_hold_out(splits, root)  # It refuses a set with nothing to train on.
    splits = _with_common_classes(splits, root)
    rows = [(each, row) for each in splits.values() for row in range(len(each))]
    levels = find_levels(rows, lambda row: Images.deep_range(*row))
    channels = channels or splits["train"].usual_channels()
    return {split: dataclasses.replace(each, channels=channels, levels=levels) for split, each in splits.items()}


def _file(path: Path) -> Splits:
    if path.name == "data.mdb":
        return {"train": read_lmdb(path.parent)}
    if _is_idx(path):
        return {"train": read_idx(path)}
    if path.suffix.lower() == ".npz":
        return read_npz(path)
    if is_parquet(path):
        return {"train": read_parquet([path])}
    raise InputError(f"{path} is not IDX, .npz or Parquet. Give the images' folder, and unpack it if it is packed.")


def _folder(root: Path) -> Splits:
    files = [each.path for each in find_files([root], lambda _: True, "files", is_clutter)]
    files = [file for file in files if is_picture(file) or not any(map(is_hidden, file.relative_to(root).parts))]
    splits, used = _likeliest_form(root, files)
    strays = [file for file in sorted(set(files).difference(used)) if not _COMPANIONS.search(file.name)]
    return {split: dataclasses.replace(each, strays=strays) for split, each in splits.items()}


def _likeliest_form(root: Path, files: list[Path]) -> tuple[Splits, list[Path]]:
    """Tries each form in turn, the least ambiguous first. It also gives the files that it used."""
    if idx_files := list(filter(_is_idx, files)):
        return _one_for_each_split(root, _without_copies(idx_files)), idx_files
    if databases := [file for file in files if file.name == "data.mdb"]:
        return _one_for_each_split(root, databases), databases
    pictures = list(filter(is_picture, files))
    in_folders = [picture for picture in pictures if picture.parent != root]
    archives = [file for file in files if file.suffix.lower() == ".npz"]
    if splits := _archives(root, archives, in_folders):
        return splits, archives
    if len(tables := list(filter(is_parquet, files))) > len(in_folders):
        return {split: read_parquet(each) for split, each in _by_split(root, tables).items()}, tables
    if not pictures:
        raise InputError(f"{root} holds no images in any known form. Check the path.")
    return _class_folders(root, pictures)


def _by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    return by_split(files, lambda file: str(file.relative_to(root)))


def _without_copies(files: list[Path]) -> list[Path]:
    """IDX files often lie beside their gzipped copies, and at Kaggle above further copies in folders."""
    depth = min(len(file.parts) for file in files)
    return list({str(file).removesuffix(".gz"): file for file in files if len(file.parts) == depth}.values())


def _archives(root: Path, archives: list[Path], pictures: list[Path]) -> Splits:
    """Reads one `.npz`, or one for each split, unless there are folders of pictures instead."""
    if pictures and len(archives) <= len(SPLITS) and any(archive.parent == root for archive in archives):
        raise InputError(
            f"Either {archives[0]} or folders such as {pictures[0].parent} could be the images. Give that file's "
            "path, or move one of them away."
        )
    if len(archives) <= len(pictures):
        return {}
    if len(archives) == 1 and split_of(str(archives[0].relative_to(root))) in (None, "train"):
        return read_npz(archives[0])
    return _one_for_each_split(root, archives)


def _is_idx(path: Path) -> bool:
    return bool(re.search(r"images.idx3", path.name.lower()))


def _one_for_each_split(root: Path, files: list[Path]) -> Splits:
    splits = {}
    for split, (file, *others) in _by_split(root, files).items():
        if others:
            raise InputError(f"{file} and {others[0]} are both for {split}. Give one, or move one away.")
        splits[split], *more = _file(file).values()
        if more:
            raise InputError(f"{file} is named for one split and holds several. Give its own path, or divide it.")
    return splits


def _class_folders(root: Path, pictures: list[Path]) -> tuple[Splits, list[Path]]:
    def images(files: list[Path], classes: dict[Path, str]) -> Images:
        labels = np.array([classes[file.parent] for file in files])
        return labelled(lambda row: files[row].read_bytes(), labels, lambda row: str(files[row]))

    splits, used = {}, []
    for split, classes in classes_by_split(root, dict.fromkeys(each.parent for each in pictures)).items():
        files = [picture for picture in pictures if picture.parent in classes]
        splits[split] = images(files, classes)
        used += files
    return splits, used


def _with_common_classes(splits: Splits, root: Path) -> Splits:
    """A class has one number in all splits, even if some lack it."""
    names = {name for images in splits.values() for name in images.classes}
    classes = sorted(sorted(names), key=int) if all(name.isdecimal() for name in names) else sorted(names)
    numbers = {name: number for number, name in enumerate(classes)}
    common = {}
    for split in filter(splits.__contains__, SPLITS):
        if set((own := splits[split]).classes).isdisjoint(splits["train"].classes):
            raise InputError(
                f"The {split} images in {root} have classes such as {own.classes[0]!r}, and none that training has. "
                "Sort them into the same classes, or move them away."
            )
        labels = np.array([numbers[name] for name in own.classes])[own.labels]
        common[split] = dataclasses.replace(own, classes=classes, labels=labels)
    return common
