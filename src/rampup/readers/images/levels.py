"""Images of over 8 bits become 8 bits by one scale for their whole set, so that the darker of two stays darker."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError

Image = TypeVar("Image")

_USUAL_WHITES = (1, 2**8 - 1, 2**10 - 1, 2**12 - 1, 2**14 - 1, 2**16 - 1)
_GLANCED_AT, _MEASURED = 100, 1000  # images of a set, at most. Guesses.
_LEAST_KEPT, _LEAST_LOST = 4, 32  # An image is wiped out if it keeps under 4 levels of over 32. Guesses.
_WAY_OUT = "Save all the images in 8 bits, scaled alike."


class Levels(NamedTuple):
    black: float
    white: float

    def __str__(self) -> str:
        return f"levels {self.black:g} to {self.white:g}"


def find_levels(images: Sequence[Image], deep_range: Callable[[Image], tuple[Any, Any] | None]) -> Levels | None:
    """The levels of a set, from the ranges of a sample of its images. It is None if those all have 8 bits."""
    sample = images[:: len(images) // _MEASURED + 1]
    if not any(map(deep_range, sample[:: len(sample) // _GLANCED_AT + 1])):
        return None
    ranges = list(map(deep_range, sample))
    ends = np.nan_to_num(np.array(list(filter(None, ranges))), posinf=0, neginf=0)  # `in_eight_bits` refuses those.
    levels = _enclosing(ends)
    if None in ranges and levels.white == 2**14 - 1:  # Among 8-bit images, these are more likely dark ones of 16 bits.
        return levels._replace(white=2**16 - 1)
    return levels


def level_remarks(levels: Levels | None) -> list[str]:
    return [f"{levels} scaled to 8 bits"] if levels else []


def _enclosing(values: NDArray[Any]) -> Levels:
    """White is the top of the usual depth that the values fill to over a quarter, or else the next power of two."""
    lowest, highest = float(values.min()), float(values.max())
    if values.dtype.kind != "f" or highest <= 0:
        highest = max(highest, 255)
    white = next((usual for usual in _USUAL_WHITES if usual / 4 < highest <= usual), None)
    return Levels(-_power_of_two(-lowest) if lowest < 0 else 0, white or _power_of_two(highest))


def _power_of_two(least: float) -> float:
    return 2.0 ** math.ceil(math.log2(least))


def in_eight_bits(values: NDArray[Any], levels: Levels | None, where: object) -> NDArray[np.uint8]:
    """Without `levels` the set is of 8 bits, and an image must fill a range whose brightness is beyond doubt."""
    if not np.isfinite(values).all():
        raise InputError(f"{where} holds NaN or infinity. Fill those pixels in.")
    has = f"{where} has values from {values.min():g} to {values.max():g}"
    if levels is None:
        levels = _enclosing(values)
        if levels not in ((0, 1), (0, 2**8 - 1), (0, 2**16 - 1)):
            raise InputError(f"{has}, and the other images have 8 bits. {_WAY_OUT}")
    if values.min() < levels.black or values.max() > levels.white:
        raise InputError(f"{has}, beyond the other images' {levels}. {_WAY_OUT}")
    shares = (values.astype(np.float32) - levels.black) / (levels.white - levels.black)
    pixels: NDArray[np.uint8] = np.minimum(256 * shares, 255).astype(np.uint8)
    if np.ptp(pixels) < _LEAST_KEPT - 1 and len(np.unique(values)) > _LEAST_LOST:
        raise InputError(f"{has}, which would be all but blank within the other images' {levels}. {_WAY_OUT}")
    return pixels
