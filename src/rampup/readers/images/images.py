"""A set of labelled images, each decoded only when it is asked for."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.readers import limits
from rampup.readers.entries import passed_over
from rampup.readers.images.decoding import Pixels, decode, deep_range, is_grey, opened
from rampup.readers.images.levels import Levels, level_remarks

_SAMPLE = 100
_MOST_CLASSES = 2**20  # A guess: larger labels are ids.


@dataclass(frozen=True, eq=False)
class Images:
    """A map-style source whose rows are `{"image": pixels, "label": number}`. Pixels are height x width x channels.

    Attributes:
        stored: Gives a row's pixels, or the bytes of its encoded file.
        labels: Places in `classes`.
        classes: The names of the classes.
        where: Says where a row is, for a message.
        strays: Files in the set's folder that were passed over.
        levels: The values that become 0 and 255, if the set has images of over 8 bits.
    """

    stored: Callable[[int], Pixels | bytes]
    labels: NDArray[np.int64]
    classes: Sequence[str]
    where: Callable[[int], str]
    strays: Sequence[Path] = ()
    channels: int | None = None
    levels: Levels | None = None
    decodes: bool = True

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"image": self.pixels(row) if self.decodes else self.stored(row), "label": self.labels[row]}

    def usual_channels(self) -> Literal[1, 3] | None:
        """By a sample of the files. Arrays stay as they are."""
        for row in range(0, len(self), len(self) // _SAMPLE + 1):
            if not isinstance(stored := self.stored(row), bytes):
                return None
            with opened(stored, self.where(row)) as image:
                if not is_grey(image):
                    return 3
        return 1

    def remarks(self) -> list[str]:
        """For a data label."""
        return level_remarks(self.levels) + passed_over(self.strays)

    def deep_range(self, row: int) -> tuple[Any, Any] | None:
        return deep_range(stored, self.where(row)) if isinstance(stored := self.stored(row), bytes) else None

    def pixels(self, row: int) -> Pixels:
        """Upright as its EXIF tag says."""
        if not isinstance(stored := self.stored(row), bytes):
            if self.channels not in (None, stored.shape[-1]):
                raise InputError(f"{self.where(row)} has {stored.shape[-1]} channel(s). Leave channels= out.")
            return stored.copy()
        return decode(stored, self.where(row), self.channels, self.levels)

    def arrays(self) -> dict[str, Any]:
        """All rows at once, for small images of one size."""
        shape = self.pixels(0).shape
        if len(self) * int(np.prod(shape)) > limits.IMAGE_SET_BYTES:
            raise InputError(
                f"{len(self):,} images of {shape} are over {limits.IMAGE_SET_BYTES >> 30} GiB. Use them row by row."
            )
        images = np.empty((len(self), *shape), np.uint8)
        for row in range(len(self)):
            if (pixels := self.pixels(row)).shape != shape:
                raise InputError(
                    f"{self.where(row)} is {pixels.shape} and {self.where(0)} is {shape}. Give them one size."
                )
            images[row] = pixels
        return {"image": images, "label": self.labels}

    def undecoded(self) -> "Images":
        """The same rows with each file's bytes as its image, for a transform that decodes them, such as DALI's."""
        return dataclasses.replace(self, decodes=False)


def in_memory(pixels: NDArray[Any], labels: NDArray[Any], where: str) -> Images:
    if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all() and (labels.max(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4):
        raise InputError(
            f"{where} holds {pixels.dtype} of shape {pixels.shape}. Save uint8 from 0 to 255, rows x height x width."
        )
    if labels.size != len(pixels):
        raise InputError(f"{where} has {len(pixels):,} images and {labels.size:,} labels. Are they of one set?")
    pixels = channels_last(pixels) if pixels.ndim == 4 else pixels[..., None]
    return labelled(pixels.__getitem__, labels.reshape(-1), lambda row: f"Image {row:,} of {where}")


def channels_last(images: Pixels) -> Pixels:
    is_channels_first = images.shape[1] in (1, 3) and images.shape[3] not in (1, 3)
    return images.transpose(0, 2, 3, 1) if is_channels_first else images


def labelled(stored: Callable[[int], Pixels | bytes], labels: NDArray[Any], where: Callable[[int], str]) -> Images:
    """Whole numbers are the classes' places as they are. Names are numbered in order."""
    if not len(labels):
        raise InputError(f"{where(0)} does not exist, since there are no images. Check what wrote the data.")
    if labels.dtype.kind not in "biuf":
        names, numbers = np.unique(labels.astype(str), return_inverse=True)
        if not names[0].strip():
            raise InputError(f"{where(int(numbers.argmin()))} has an empty label. Give it one, or remove it.")
        return Images(stored, numbers.astype(np.int64), names.tolist(), where)
    is_valid = (labels >= 0) & (labels < _MOST_CLASSES) & (labels == labels // 1)
    if not is_valid[bad := int(is_valid.argmin())]:
        raise InputError(f"{where(bad)} has the label {labels[bad]}. Number the classes from 0, or name them.")
    return Images(stored, labels.astype(np.int64), list(map(str, range(int(labels.max()) + 1))), where)
