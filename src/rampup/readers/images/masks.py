"""Images or volumes, each with a mask that has a class for every pixel."""

import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.paths import find_files, is_hidden
from rampup.readers.images.decoding import PICTURES, is_clutter, opened
from rampup.readers.splits import by_split, split_of

MAX_CLASSES = 200  # A guess: more values than this are smoothed edges.

_VOLUMES = (".nii", ".nii.gz", ".npy")
_FOLDERS = {"image": "(images?|imgs?|volumes?)(tr)?", "mask": "(masks?|labels?|annotations?|gt|segmentations?)(tr)?"}
_MASK_WORD = re.compile(r"[_.-](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_SAMPLE = 10  # images that are opened to count the channels. A guess.


@dataclass(frozen=True)
class Masked:
    pairs: dict[str, list[tuple[Path, Path]]]  # by split, each image with its mask
    values: NDArray[np.int64]  # that the masks hold, in order. The first is the background.
    dims: int
    channels: int

    def image(self, path: Path) -> NDArray[np.float32]:
        """Reads an image with its channels first, each with a mean of 0 and a spread of 1."""
        image = _channels_first(_array(path, is_mask=False), self.dims, path).astype(np.float32)
        if len(image) != self.channels:
            if {len(image), self.channels} != {1, 3}:
                raise InputError(f"{path} has {len(image)} channel(s), and the others {self.channels}. Replace it.")
            image = image.mean(0, keepdims=True).repeat(self.channels, 0)
        if not np.isfinite(image).all():
            raise InputError(f"{path} holds NaN or infinity. Fill those pixels in.")
        axes = tuple(range(1, image.ndim))
        mean, spread = image.mean(axes, keepdims=True), image.std(axes, keepdims=True)
        scaled: NDArray[np.float32] = (image - mean) / (spread + 1e-8)
        return scaled

    def pair(self, image_path: Path, mask_path: Path) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        image, mask = self.image(image_path), _array(mask_path, is_mask=True)
        if image.shape[1:] != mask.shape:
            raise InputError(f"{image_path} is {image.shape[1:]} and {mask_path} is {mask.shape}. Give them one size.")
        return image, self.values.searchsorted(mask)


def read_masked(root: Path) -> Masked:
    """Pairs each image with its mask, split by split, and finds the classes and the channels."""
    named = [folder for folder in _folders(root) if split_of(folder.name)]
    splits = by_split(named, lambda folder: folder.name) if named else {"train": [root]}
    pairs = {split: [pair for folder in folders for pair in _pairs(folder)] for split, folders in splits.items()}
    if not named:  # The splits may be below instead, as in images/train/.
        pairs = by_split(pairs["train"], lambda pair: str(pair[0].parent.relative_to(root.absolute())))
    everything = [pair for each in pairs.values() for pair in each]
    masks = [mask for _, mask in everything]
    dims = _array(masks[0], is_mask=True).ndim
    values = _class_values(root, masks, dims)
    sample = [image for image, _ in everything[:: len(everything) // _SAMPLE + 1]]
    return Masked(pairs, values, dims, max(len(_channels_first(_array(each, False), dims, each)) for each in sample))


def _class_values(root: Path, masks: list[Path], dims: int) -> NDArray[np.int64]:
    """Reads every mask for the values that stand for the classes."""
    values = np.zeros(0, np.int64)
    for path in masks:
        if (mask := _array(path, is_mask=True)).ndim != dims or dims not in (2, 3):
            raise InputError(f"{path} has {mask.ndim} axes. The masks must all have 2, or all have 3.")
        if path.suffix.lower() in (".jpg", ".jpeg") and len(own := np.unique(mask)) > 2:
            raise InputError(f"JPEG has blurred {path} into {len(own)} values, which would each be a class. Use PNG.")
        if len(values := np.union1d(values, mask)) > MAX_CLASSES:
            raise InputError(
                f"With {path}, the masks have over {MAX_CLASSES} values. Each value is a class, so save them without "
                "smoothing."
            )
    if values.tolist() == [0, 1, 255] and not any(len(np.unique(_array(path, True))) > 2 for path in masks):
        raise InputError(f"Some masks in {root} mark an object with 1 and others with 255. Save them all one way.")
    if len(values) < 2:
        raise InputError(f"Every mask in {root} is {values[0]} throughout, so there is nothing to learn. Check them.")
    return values


def find_images(path: Path) -> list[Path]:
    return [each.path for each in find_files([path], lambda file: bool(_ending(file)), "images or volumes", is_clutter)]


def _ending(path: Path) -> str:
    return next((each for each in (*PICTURES, *_VOLUMES) if path.name.lower().endswith(each)), "")


def _folders(root: Path) -> list[Path]:
    return sorted(each for each in root.glob("*") if each.is_dir() and not is_hidden(each.name))


def _pairs(root: Path) -> list[tuple[Path, Path]]:
    found: dict[str, dict[str, Path]] = {"image": {}, "mask": {}}
    for kind, pattern in _FOLDERS.items():
        if len(folders := [each for each in _folders(root) if re.fullmatch(pattern, each.name.lower())]) != 1:
            raise InputError(f"{root} needs one folder of {kind}s, such as {root / f'{kind}s'}. It has {len(folders)}.")
        for path in find_images(folders[0]):
            stem = str(path.relative_to(folders[0].absolute()))[: -len(_ending(path))]
            if (other := found[kind].setdefault(_MASK_WORD.sub("", stem), path)) != path:
                raise InputError(f"{other} and {path} have the same name. Keep one.")
    if found["image"].keys() != found["mask"].keys():  # nnU-Net ends an image's name with its channel.
        without = {stem.removesuffix("_0000"): path for stem, path in found["image"].items()}
        found["image"] = without if all(stem.endswith("_0000") for stem in found["image"]) else found["image"]
    for kind, lacking in (("image", "mask"), ("mask", "image")):
        if alone := sorted(found[kind].keys() - found[lacking].keys()):
            raise InputError(f"{found[kind][alone[0]]} has no {lacking} of the same name. Add one, or remove it.")
    return [(path, found["mask"][stem]) for stem, path in found["image"].items()]


def _array(path: Path, is_mask: bool) -> NDArray[Any]:
    array: NDArray[Any]
    if _ending(path) in PICTURES:
        with opened(path, path) as image:
            pages = [_page(page, is_mask) for page in require("PIL.ImageSequence").Iterator(image)]
            array = np.stack(pages) if len(pages) > 1 and image.format == "TIFF" else pages[0]
    else:
        nibabel = require("nibabel")
        try:
            array = np.load(path) if _ending(path) == ".npy" else np.asanyarray(nibabel.load(path).dataobj)
        except (OSError, ValueError, EOFError, zlib.error, nibabel.filebasedimages.ImageFileError):
            raise InputError(f"{path} is cut short, or is not an array of numbers. Replace or remove it.") from None
    if array.dtype.kind not in "biuf" or (is_mask and array.dtype.kind == "f" and (array != array.round()).any()):
        expected = "whole numbers" if is_mask else "numbers"
        raise InputError(f"{path} holds other things than {expected}. Replace or remove it.")
    return array.astype(np.int64) if is_mask else array


def _page(image: Any, is_mask: bool) -> NDArray[Any]:
    """A mask has one number for each pixel: its grey, its place in a palette, or its colour."""
    image = require("PIL.ImageOps").exif_transpose(image)
    if image.mode in ("1", "LA"):
        image = image.convert("L")
    if image.mode == "L" or image.mode[0] in "IF" or (is_mask and image.mode == "P"):
        return np.array(image)
    colours: NDArray[Any] = np.array(image.convert("RGB"))
    if not is_mask:
        return colours
    red, green, blue = np.moveaxis(colours.astype(np.int64), 2, 0)
    return np.asarray(np.where((red == green) & (green == blue), red, 1 << 24 | red << 16 | green << 8 | blue))


def _channels_first(array: NDArray[Any], dims: int, path: Path) -> NDArray[Any]:
    if array.ndim not in (dims, dims + 1):
        raise InputError(f"{path} has {array.ndim} axes, and the masks have {dims}. Replace or remove it.")
    return array[None] if array.ndim == dims else np.moveaxis(array, -1, 0) if array.shape[-1] <= len(array) else array
