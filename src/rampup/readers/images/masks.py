"""Images or volumes, each with a mask that has a class for every pixel."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.paths import find_files, is_hidden
from rampup.readers.entries import passed_over
from rampup.readers.images.arrays import NIFTI, ending, grid_of, palette_colours, read_image, read_mask
from rampup.readers.images.decoding import is_clutter, is_picture
from rampup.readers.images.turns import drawn_as_stored, turn_remarks, turned_sizes
from rampup.readers.splits import by_split

MAX_CLASSES = 200  # A guess: more values than this are smoothed edges.

Pair = tuple[Path, Path | None]  # an image and its mask. None stands for one that is all background.

_FOLDER = re.compile(
    r"(?P<image>images?|imgs?|volumes?)(?:tr)?|(?P<mask>masks?|labels?|annotations?|gt|segmentations?)(?:tr)?"
)
_MASK_WORD = re.compile(r"[_.-](mask|label|seg|segmentation|gt)$", re.IGNORECASE)
_SAMPLE = 10  # images that are opened to count the channels. A guess.


@dataclass(frozen=True)
class Masked:
    pairs: dict[str, list[Pair]]  # by split
    values: NDArray[np.int64]  # that the masks hold, in order. The first is the background.
    dims: int
    channels: int
    as_stored: Collection[Path] = ()  # images whose masks were drawn without their EXIF turn
    remarks: Sequence[str] = ()

    def image(self, path: Path, upright: bool = True, scaled: bool = True) -> NDArray[np.float32]:
        """Reads an image with its channels first. If `scaled`, each has a mean of 0 and a spread of 1."""
        image = _channels_first(read_image(path, upright), self.dims, path).astype(np.float32)
        if len(image) != self.channels:
            if {len(image), self.channels} != {1, 3}:
                raise InputError(f"{path} has {len(image)} channel(s), and the others {self.channels}. Replace it.")
            image = image.mean(0, keepdims=True).repeat(self.channels, 0)
        if not np.isfinite(image).all():
            raise InputError(f"{path} holds NaN or infinity. Fill those pixels in.")
        if not scaled:
            return image
        axes = tuple(range(1, image.ndim))
        mean, spread = image.mean(axes, keepdims=True), image.std(axes, keepdims=True)
        standard: NDArray[np.float32] = (image - mean) / (spread + 1e-8)
        return standard

    def pair(
        self, image_path: Path, mask_path: Path | None, scaled: bool = True
    ) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        image = self.image(image_path, image_path not in self.as_stored, scaled)
        mask = read_mask(mask_path, image_path) if mask_path else np.full(image.shape[1:], self.values[0])
        if image.shape[1:] != mask.shape:
            raise InputError(f"{image_path} is {image.shape[1:]} and {mask_path} is {mask.shape}. Give them one size.")
        return image, self.values.searchsorted(np.ascontiguousarray(mask))


def read_masked(root: Path, masks_are_optional: bool = False) -> Masked:
    """Pairs each image with its mask, split by split, and finds the classes and the channels.

    If masks are optional, as for parts without a defect, every picture outside the masks' folders is an image.
    """
    root = root.absolute()
    files = [each.path for each in find_files([root], lambda _: True, "files", is_clutter)]
    masks = _masks_by_image(root, files, masks_are_optional)
    splits = by_split(masks, lambda image: f"{image.parent.relative_to(root)}/")
    pairs = {split: [(image, masks[image]) for image in images] for split, images in splits.items()}
    everything = [(image, mask) for image, mask in masks.items() if mask]
    dims = read_mask(*reversed(everything[0])).ndim
    values = _class_values(root, everything, dims)
    sample = [image for image, _ in everything[:: len(everything) // _SAMPLE + 1]]
    channels = max(len(_channels_first(read_image(image), dims, image)) for image in sample)
    evidence = _turn_evidence(everything)
    as_stored = drawn_as_stored(evidence)
    strays = sorted(set(files).difference(masks, masks.values()))
    remarks = turn_remarks(evidence, as_stored) + passed_over(strays)
    if unmasked := len(masks) - len(everything):
        remarks.append(f"{unmasked:,} image(s) without a mask, taken as all background")
    return Masked(pairs, values, dims, channels, as_stored, remarks)


def find_images(path: Path) -> list[Path]:
    return [each.path for each in find_files([path], lambda file: bool(ending(file)), "images or volumes", is_clutter)]


def _by_kind(root: Path, files: list[Path], takes_all: bool) -> tuple[dict[str, Path], dict[str, Path]]:
    """The images and the masks, each by its path without the folder that says which it is."""
    found: dict[str | None, dict[str, Path]] = {"image": {}, "mask": {}}
    for path in filter(ending, files):
        folders = list(path.parent.relative_to(root).parts)
        kinds = [match.lastgroup if (match := _FOLDER.fullmatch(name.lower())) else None for name in folders]
        if (folders and is_hidden(folders[0])) or not (any(kinds) or takes_all):
            continue
        kind: str | None = "image"
        if any(kinds):
            innermost = max(place for place, each in enumerate(kinds) if each)
            kind, folders = kinds[innermost], folders[:innermost] + folders[innermost + 1 :]
        name = "/".join([*folders, _MASK_WORD.sub("", path.name[: -len(ending(path))])])
        if (other := found[kind].setdefault(name, path)) != path:
            raise InputError(f"{other} and {path} have the same name. Keep one.")
    return found["image"], found["mask"]


def _masks_by_image(root: Path, files: list[Path], are_optional: bool) -> dict[Path, Path | None]:
    images, masks = _by_kind(root, files, takes_all=are_optional)
    if not (images and masks):
        raise InputError(
            f"{root} needs a folder of images and one of masks, such as images/ and masks/. Check the path."
        )
    if images.keys() != masks.keys() and all(name.endswith("_0000") for name in images):  # nnU-Net's channel
        images = {name.removesuffix("_0000"): path for name, path in images.items()}
    if alone := min(masks.keys() - images.keys() if are_optional else images.keys() ^ masks.keys(), default=None):
        path, lacking = (images[alone], "mask") if alone in images else (masks[alone], "image")
        raise InputError(f"{path} has no {lacking} of the same name. Add one, or remove it.")
    return {path: masks.get(name) for name, path in images.items()}


def _class_values(root: Path, pairs: list[tuple[Path, Path]], dims: int) -> NDArray[np.int64]:
    """Reads every mask for the values that stand for the classes."""
    values, most_in_one = np.zeros(0, np.int64), 0
    for image, path in pairs:
        if (mask := read_mask(path, image)).ndim != dims or dims not in (2, 3):
            raise InputError(f"{path} has {mask.ndim} axes. The masks must all have 2, or all have 3.")
        if ending(image) in NIFTI and (shape := grid_of(image).shape[:dims]) != mask.shape:
            raise InputError(f"{image} is {shape} and {path} is {mask.shape}. Give them one size.")
        own = np.unique(mask)
        values, most_in_one = np.union1d(values, own), max(most_in_one, len(own))
        if path.suffix.lower() in (".jpg", ".jpeg") and len(own) > 2:
            raise InputError(f"JPEG has blurred {path} into {len(own)} values, which would each be a class. Use PNG.")
        if len(values) > MAX_CLASSES:
            raise InputError(
                f"With {path}, the masks have over {MAX_CLASSES} values. Each value is a class, so save them without "
                "smoothing."
            )
    _check_palettes([mask for _, mask in pairs], values)
    if values.tolist() == [0, 1, 255] and most_in_one <= 2:
        raise InputError(f"Some masks in {root} mark an object with 1 and others with 255. Save them all one way.")
    if len(values) < 2:
        raise InputError(f"Every mask in {root} is {values[0]} throughout, so there is nothing to learn. Check them.")
    return values


def _check_palettes(masks: list[Path], values: NDArray[np.int64]) -> None:
    """A place in a palette is a class only if it has one colour, and no other mask has that colour as its value."""
    legend: dict[int, int] = {}
    for path in masks:
        for place, colour in palette_colours(path).items():
            if legend.setdefault(place, colour) != colour or (colour > 255 and colour in values):
                raise InputError(
                    f"{path} numbers its colours otherwise than the other masks. Save them all with one palette, or "
                    "all as RGB."
                )


def _turn_evidence(pairs: list[tuple[Path, Path]]) -> dict[Path, bool | None]:
    """For each turned photo, whether its mask was drawn on it as it is stored, if the mask's size or tag tells."""
    evidence: dict[Path, bool | None] = {}
    for image, mask in pairs:
        if is_picture(image) and (sizes := turned_sizes(image)):
            upright, stored = sizes
            if is_picture(mask) and turned_sizes(mask):
                evidence[image] = False
            else:
                evidence[image] = None if upright == stored else read_mask(mask, image).shape == stored
    return evidence


def _channels_first(array: NDArray[Any], dims: int, path: Path) -> NDArray[Any]:
    if array.ndim not in (dims, dims + 1):
        raise InputError(f"{path} has {array.ndim} axes, and the masks have {dims}. Replace or remove it.")
    return array[None] if array.ndim == dims else np.moveaxis(array, -1, 0) if array.shape[-1] <= len(array) else array
