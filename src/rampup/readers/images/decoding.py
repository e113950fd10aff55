"""From an image's file to its pixels."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.paths import find_files, is_hidden

Pixels = NDArray[np.uint8]

PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES


def is_clutter(name: str) -> bool:
    """An underscore hides no picture: cameras write `_DSC0001.JPG`, and a class may be `_background_`."""
    return name in ("__MACOSX", "__pycache__") or (name.startswith(".") and is_hidden(name))


def find_pictures(path: Path) -> list[Path]:
    return [each.path for each in find_files([path], is_picture, "pictures", is_clutter)]


@contextmanager
def opened(file: Path | bytes, where: object) -> Iterator[Any]:
    """A Pillow image. What goes wrong with it is blamed on `where`."""
    module = require("PIL.Image")
    try:
        with module.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, module.DecompressionBombError) as error:
        reason = "it is not an image" if isinstance(error, module.UnidentifiedImageError) else error
        reason = getattr(error, "strerror", None) or reason
        raise InputError(f"{where} cannot be decoded: {reason}. Replace or remove it.") from None


def decode(file: Path | bytes, where: object, channels: int | None = 3, upright: bool = True) -> Pixels:
    """Height x width x channels, turned as its EXIF tag says. Without `channels`, a grey image keeps just one."""
    module = require("PIL.Image")
    with opened(file, where) as image:
        if upright:
            require("PIL.ImageOps").exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):  # Pillow would clip it.
            image = module.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        elif image.mode in ("I", "F"):
            raise ValueError("its 32-bit pixels have no agreed range")
        grey = channels == 1 or (channels is None and image.mode in ("1", "L", "LA"))
        if image.has_transparency_data:  # A drawing may be nothing but its alpha.
            image = module.alpha_composite(module.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return np.atleast_3d(np.array(image.convert("L" if grey else "RGB")))
