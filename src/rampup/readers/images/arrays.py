"""An image, a volume or a mask as an array of the values that its file holds."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images import decoding
from rampup.readers.images.decoding import PICTURES, check_pixels, is_deep, opened

NIFTI = (".nii", ".nii.gz")

_ROUNDING = 1e-3  # of a class's value that was stored as a float
_MOST_VOXELS_OFF = 0.25  # A guess: far above the rounding of an affine, and below a resampling's half voxel.


def ending(path: Path) -> str:
    """It is empty for a file of any other kind."""
    return next((each for each in (*PICTURES, *NIFTI, ".npy") if path.name.lower().endswith(each)), "")


class Grid(NamedTuple):
    """Where an image's voxels lie. Only NIfTI says so, and any other file has a spacing of 1."""

    shape: tuple[int, ...]
    affine: Any = None
    header: Any = None


def grid_of(path: Path) -> Grid:
    if ending(path) not in NIFTI:
        return Grid(read_image(path).shape)
    with _volume(path) as volume:
        return Grid(volume.shape, volume.affine, volume.header)


def read_image(path: Path, upright: bool = True) -> NDArray[Any]:
    if ending(path) in PICTURES:
        return _pages(path, is_mask=False, upright=upright)
    with _volume(path) as volume:
        return np.asarray(getattr(volume, "dataobj", volume))


def read_mask(path: Path, image: Path) -> NDArray[np.int64]:
    """Reads a mask with its axes in the order and the directions of its image's."""
    rounding = _ROUNDING
    if ending(path) in PICTURES:
        mask = _pages(path, is_mask=True, upright=True)
    else:
        with _volume(path) as volume:
            mask = np.asarray(stored := getattr(volume, "dataobj", volume))
        if abs(step := getattr(stored, "slope", 1)) < 1:  # nibabel has spread the values over the stored type's range.
            rounding += abs(step) / 2
        if ending(path) in NIFTI and ending(image) in NIFTI:
            mask = _on_grid_of(image, mask, volume, path)
    if mask.dtype.kind == "f":
        if not (np.abs(mask - mask.round()) <= rounding).all():
            raise InputError(f"{path} holds other things than whole numbers. Save the mask without smoothing.")
        mask = mask.round()
    return mask.astype(np.int64)


def palette_colours(path: Path) -> dict[int, int]:
    """For each place in its palette that a mask uses, the value that it would have if it were saved as colours."""
    if ending(path) not in PICTURES:
        return {}
    with opened(path, path) as image:
        if image.mode != "P":
            return {}
        colours = _colour_values(np.reshape(image.getpalette(), (-1, 3)))
        return {place: int(colours[place]) for _, place in image.getcolors() if place < len(colours)}


@contextmanager
def _volume(path: Path) -> Iterator[Any]:
    """A NIfTI image or a mapped array, of which only the header has been read."""
    nibabel = require("nibabel")
    damage = (nibabel.filebasedimages.ImageFileError, nibabel.spatialimages.HeaderDataError, zlib.error, EOFError)
    try:
        volume = np.load(path, mmap_mode="r") if ending(path) == ".npy" else nibabel.load(path)
        check_pixels(prod(volume.shape), path)
        if getattr(volume, "dataobj", volume).dtype.kind not in "biuf":
            raise ValueError
        yield volume
    except InputError:
        raise
    except (OSError, ValueError, AttributeError, *damage):
        raise InputError(f"{path} is cut short, or is not an array of numbers. Replace or remove it.") from None


def _on_grid_of(image_path: Path, mask: NDArray[Any], volume: Any, path: Path) -> NDArray[Any]:
    """Reorders and flips a mask's axes as the two affines say. A file that states no orientation is taken as it is."""
    orientations = require("nibabel").orientations
    with _volume(image_path) as image:
        if not all(each.header["sform_code"] or each.header["qform_code"] for each in (image, volume)):
            return mask
        to_image = np.linalg.inv(image.affine) @ volume.affine  # from the mask's voxels to the image's
    is_flat, mask = mask.ndim == 2, np.atleast_3d(mask)
    turn = orientations.io_orientation(to_image)
    if not np.isnan(turn).any():
        misfit = to_image @ orientations.inv_ornt_aff(turn, mask.shape) - np.eye(4)
        turned: NDArray[Any] = orientations.apply_orientation(mask, turn)
        if (np.abs(misfit) @ [*turned.shape[:3], 1]).max() <= _MOST_VOXELS_OFF:
            return turned[..., 0] if is_flat and turned.shape[2] == 1 else turned
    raise InputError(
        f"{path} is on another grid than {image_path}: their spacing, origin or tilt differ. Resample the mask onto "
        "the image, or if their voxels do match, save it with the image's affine."
    )


def _pages(path: Path, is_mask: bool, upright: bool) -> NDArray[Any]:
    with opened(path, path) as image:
        pages = []
        for number in decoding.page_numbers(image, path):
            image.seek(number)
            decoding.load(image, path, upright)
            pages.append(_mask_page(image) if is_mask else _image_page(image))
        return np.stack(pages) if len(pages) > 1 else pages[0]


def _image_page(image: Any) -> NDArray[Any]:
    if is_deep(image):
        return np.array(image)
    return np.array(decoding.on_white(image).convert("L" if decoding.is_grey(image) else "RGB"))


def _mask_page(image: Any) -> NDArray[Any]:
    """A mask has one number for each pixel: its grey, its place in a palette, or its colour. Transparent is 0."""
    if image.mode in ("L", "P") or is_deep(image):
        return np.array(image)
    colours = np.array(image.convert("RGBA"))
    return np.where(colours[..., 3] > 0, _colour_values(colours[..., :3]), 0)


def _colour_values(colours: NDArray[Any]) -> NDArray[Any]:
    red, green, blue = np.moveaxis(colours.astype(np.int32), -1, 0)
    return np.asarray(np.where((red == green) & (green == blue), red, 1 << 24 | red << 16 | green << 8 | blue))
