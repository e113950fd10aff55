"""Whether boxes and masks were drawn on a photo as its EXIF tag shows it, or as its pixels are stored."""

from collections.abc import Mapping, Sized
from pathlib import Path

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.decoding import opened

Size = tuple[int, int]  # height and width

_ORIENTATION = 274  # EXIF's tag. Its values 2 to 4 are mirrorings and a half turn, and 5 to 8 swap the sides.


def turned_sizes(path: Path) -> tuple[Size, Size] | None:
    """A photo's size upright and as it is stored, if its tag turns or mirrors it. Only the header is read."""
    with opened(path, path) as image:
        turn = require("PIL.Image").Image.getexif(image).get(_ORIENTATION)  # A PNG's own method decodes its pixels.
        if turn not in range(2, 9) or image.format == "TIFF":  # Pillow gives a TIFF only upright.
            return None
        stored = (image.height, image.width)
        return (image.width, image.height) if turn >= 5 else stored, stored


def drawn_as_stored(evidence: Mapping[Path, bool | None]) -> set[Path]:
    """Of the turned photos, those that were annotated as they are stored.

    `evidence` says so for each photo whose annotations fit it only one way. One tool annotated all of them, so the
    others follow those. With no evidence at all they were annotated upright, as viewers show them.
    """
    shown_by = {as_stored: path for path, as_stored in evidence.items()}
    if len(shown_by) == 3:
        raise InputError(
            f"Was {shown_by[None]} annotated as its EXIF tag turns it, like {shown_by[False].name}, or as it is "
            f"stored, like {shown_by[True].name}? Save the photos as they were annotated, without the tag."
        )
    return {path for path, as_stored in evidence.items() if as_stored or (as_stored is None and True in shown_by)}


def turn_remarks(turned: Sized, as_stored: Sized) -> list[str]:
    remark = f"{len(turned):,} photo(s) with an EXIF turn, of which {len(as_stored):,} taken as annotated without it"
    return [remark] if turned else []
