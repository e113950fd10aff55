"""From an image's file to its pixels."""

import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.paths import find_files, is_hidden
from rampup.readers import limits
from rampup.readers.images.levels import Levels, in_eight_bits

Pixels = NDArray[np.uint8]

PICTURES = (".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp", ".avif", ".ppm", ".pgm")

_SUBFILE_TYPE, _SAMPLES_PER_PIXEL = 254, 277  # TIFF's tags. An odd subfile type marks a preview.


def is_picture(path: Path) -> bool:
    return path.suffix.lower() in PICTURES


def is_clutter(name: str) -> bool:
    """An underscore hides no picture: cameras write `_DSC0001.JPG`, and a class may be `_background_`."""
    return name in ("__MACOSX", "__pycache__") or (name.startswith(".") and is_hidden(name))


def find_pictures(path: Path) -> list[Path]:
    return [each.path for each in find_files([path], is_picture, "pictures", is_clutter)]


def check_pixels(count: int, where: object) -> None:
    if count > limits.PIXELS:
        raise InputError(f"{where} has over {limits.PIXELS:,} pixels, which is the limit. Shrink it, or cut it up.")


@contextmanager
def opened(file: Path | bytes, where: object) -> Iterator[Any]:
    """A Pillow image. What goes wrong with it is blamed on `where`."""
    module = require("PIL.Image")
    if module.MAX_IMAGE_PIXELS:  # Pillow's own limit is below a phone's largest photo.
        module.MAX_IMAGE_PIXELS = max(module.MAX_IMAGE_PIXELS, limits.PIXELS)
    try:
        with module.open(io.BytesIO(file) if isinstance(file, bytes) else file) as image:
            check_pixels(image.width * image.height, where)
            yield image
    except InputError:
        raise
    except (OSError, ValueError, SyntaxError, EOFError, TypeError, module.DecompressionBombError) as error:
        reason = "it is not an image of a known kind" if isinstance(error, module.UnidentifiedImageError) else error
        reason = getattr(error, "strerror", None) or str(reason).partition(", could be")[0]
        raise InputError(f"{where} cannot be decoded: {reason}. Replace or remove it.") from None


def page_numbers(image: Any, where: object) -> list[int]:
    """The pages of a TIFF, less its previews. Any other file, an animation too, is its first frame."""
    if image.format != "TIFF":
        return [0]
    numbers, pixels = [], 0
    for number, page in enumerate(require("PIL.ImageSequence").Iterator(image)):
        if number == 0 or page.tag_v2.get(_SUBFILE_TYPE, 0) % 2 == 0:
            numbers.append(number)
            pixels += page.width * page.height
            check_pixels(pixels, where)
    image.seek(0)
    return numbers


def load(image: Any, where: object, upright: bool = True) -> None:
    """Decodes the present page and turns it as its EXIF tag says. It refuses what Pillow would lose unseen."""
    if image.format == "TIFF" and image.tag_v2.get(_SAMPLES_PER_PIXEL, 1) > len(image.getbands()):
        raise InputError(f"{where} has channels besides its colours. Save it without them, or as a NumPy array.")
    is_deep_colour = image.mode.startswith("RGB") and re.search(";16[BLN]", str(image.tile[:1]))
    image.load()
    if is_deep_colour and max(highest for _, highest in image.getextrema()[:3]) < 16:
        raise InputError(
            f"{where} has 16-bit colours, of which the upper 8 bits are read, and those are all but black. Stretch the "
            "images to the full range, or save them in 8 bits."
        )
    if upright:
        require("PIL.ImageOps").exif_transpose(image, in_place=True)


def is_grey(image: Any) -> bool:
    return image.mode in ("1", "L", "LA") or is_deep(image)


def is_deep(image: Any) -> bool:
    """Whether its pixels are of 16 or 32 bits, whole or floating."""
    return image.mode[0] in "IF"


def on_white(image: Any) -> Any:
    """A drawing may be nothing but its alpha."""
    if not image.has_transparency_data:
        return image
    module = require("PIL.Image")
    return module.alpha_composite(module.new("RGBA", image.size, "white"), image.convert("RGBA"))


def deep_range(file: Path | bytes, where: object) -> tuple[Any, Any] | None:
    """The lowest and the highest value of an image of over 8 bits."""
    with opened(file, where) as image:
        if not is_deep(image):
            return None
        values = np.asarray(image)
        return values.min(), values.max()


def decode(
    file: Path | bytes, where: object, channels: int | None = 3, levels: Levels | None = None, upright: bool = True
) -> Pixels:
    """Height x width x channels, turned as its EXIF tag says. Without `channels`, a grey image keeps just one."""
    with opened(file, where) as image:
        if (pages := len(page_numbers(image, where))) > 1:
            raise InputError(f"{where} has {pages:,} pages. Save each image in a file of its own.")
        load(image, where, upright)
        if is_deep(image):
            image = require("PIL.Image").fromarray(in_eight_bits(np.asarray(image), levels, where))
        grey = channels == 1 or (channels is None and is_grey(image))
        return np.atleast_3d(np.array(on_white(image).convert("L" if grey else "RGB")))
