"""A set of labelled images, each decoded only when it is asked for."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.readers.images.decoding import Pixels, decode

MAX_DECODED_BYTES = 2**33

_SAMPLE = 100


@dataclass(frozen=True, eq=False)
class Images:
    """A map-style source whose rows are `{"image": pixels, "label": number}`. Pixels are height x width x channels.

    Attributes:
        stored: Gives a row's pixels, or the bytes of its encoded file.
        labels: Places in `classes`.
        classes: The names of the classes.
        where: Says where a row is, for a message.
        strays: Files among the images that are none, and were passed over.
    """

    stored: Callable[[int], Pixels | bytes]
    labels: NDArray[np.int64]
    classes: Sequence[str]
    where: Callable[[int], str]
    strays: Sequence[Path] = ()
    channels: int | None = None
    decodes: bool = True

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, row: int) -> dict[str, Any]:
        return {"image": self.pixels(row) if self.decodes else self.stored(row), "label": self.labels[row]}

    def usual_channels(self) -> Literal[1, 3] | None:
        """By a sample of the files. Arrays stay as they are."""
        if not isinstance(self.stored(0), bytes):
            return None
        return 3 if any(self.pixels(row).shape[-1] == 3 for row in range(0, len(self), len(self) // _SAMPLE + 1)) else 1

    def pixels(self, row: int) -> Pixels:
        """Upright as its EXIF tag says."""
        if not isinstance(stored := self.stored(row), bytes):
            if self.channels not in (None, stored.shape[-1]):
                raise InputError(f"{self.where(row)} has {stored.shape[-1]} channel(s). Leave channels= out.")
            return stored.copy()
        return decode(stored, self.where(row), self.channels)

    def arrays(self) -> dict[str, Any]:
        """All rows at once, for small images of one size."""
        shape = self.pixels(0).shape
        if len(self) * int(np.prod(shape)) > MAX_DECODED_BYTES:
            raise InputError(
                f"{len(self):,} images of {shape} are over {MAX_DECODED_BYTES >> 30} GiB. Use them row by row."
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
    if labels.ndim == 2 and labels.shape[1] > 1 and (labels.sum(1) == 1).all():
        labels = labels.argmax(1)  # one-hot
    if pixels.ndim == 4 and pixels.shape[1] in (1, 3) and pixels.shape[3] not in (1, 3):
        pixels = pixels.transpose(0, 2, 3, 1)
    if pixels.dtype != np.uint8 or pixels.ndim not in (3, 4):
        raise InputError(
            f"{where} holds {pixels.dtype} of shape {pixels.shape}. Images are uint8, rows x height x width."
        )
    if labels.size != len(pixels):
        raise InputError(f"{where} has {len(pixels):,} images and {labels.size:,} labels. Are they of one set?")
    pixels = pixels if pixels.ndim == 4 else pixels[..., None]
    return labelled(pixels.__getitem__, labels.reshape(-1), lambda row: f"Image {row:,} of {where}")


def labelled(stored: Callable[[int], Pixels | bytes], labels: NDArray[Any], where: Callable[[int], str]) -> Images:
    """Whole numbers are the classes' places as they are. Names are numbered in order."""
    if not len(labels):
        raise InputError(f"{where(0)} does not exist, since there are no images. Check what wrote the data.")
    if labels.dtype.kind in "OUS":
        names, numbers = np.unique(labels.astype(str), return_inverse=True)
        return Images(stored, numbers.astype(np.int64), names.tolist(), where)
    if len(bad := np.flatnonzero(~((labels >= 0) & (labels < 2**24) & (labels == labels // 1)))):
        raise InputError(
            f"{where(int(bad[0]))} has the label {labels[bad[0]]}. Labels are whole numbers from 0, or names."
        )
    return Images(stored, labels.astype(np.int64), list(map(str, range(int(labels.max()) + 1))), where)
