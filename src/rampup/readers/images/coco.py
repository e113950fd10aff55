"""Images with boxes and masks, from COCO's JSON."""

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass
from math import dist, inf
from os.path import relpath
from pathlib import Path
from typing import Any

from rampup.errors import InputError
from rampup.loader.paths import is_hidden
from rampup.readers.entries import Entry, passed_over
from rampup.readers.images.decoding import Pixels, decode, deep_range, is_clutter, is_picture
from rampup.readers.images.levels import Levels, find_levels
from rampup.readers.images.turns import Size, drawn_as_stored, turn_remarks, turned_sizes
from rampup.readers.splits import by_split, files_by_split, split_folder, split_of
from rampup.text import UNDECODED

_OVERHANG = 0.03  # of a side, by which a box drawn by hand may pass the image's edge. A guess.
_FAULTS = (KeyError, TypeError, ValueError, AttributeError, OverflowError)


@dataclass(frozen=True, slots=True)
class Thing:
    box: tuple[float, float, float, float]  # left, top, right, bottom
    label: int  # a place among the categories
    crowd: bool = False  # Such a region is neither trained on nor counted against a model.
    area: float = 0
    outline: Any = None  # polygons or run lengths, as COCO has them


@dataclass(frozen=True, slots=True)
class Photo:
    path: Path
    size: Size | None  # if the file gives it
    things: list[Thing]
    upright: bool = True  # It was annotated with its EXIF turn, if it has one.

    def __str__(self) -> str:
        return str(self.path)

    def pixels(self, levels: Levels | None = None) -> Pixels:
        pixels = decode(self.path, self.path, levels=levels, upright=self.upright)
        if self.size not in (None, pixels.shape[:2]):
            raise InputError(
                f"{self.path} has a height and width of {pixels.shape[:2]}, and its annotations are for {self.size}. "
                "Correct one of them."
            )
        return pixels


@dataclass(frozen=True)
class Coco:
    photos: dict[str, list[Photo]]  # by split
    categories: dict[int, str]  # names by id
    levels: Levels | None
    remarks: list[str]


def read_coco(path: Path, outlines: bool) -> Coco:
    """Reads one JSON file, or a folder with one for each split."""
    loaded = {file: _load(file) for file in ([path] if path.is_file() else _candidates(path))}
    files = [file for file, content in loaded.items() if _is_coco(content)]
    if not files:
        raise InputError(f"{path} holds no COCO JSON, which has images, annotations and categories. Check the path.")
    splits = _file_of_each_split(path, files)
    categories: dict[int, str] = {}
    for file in files:
        _add_categories(categories, file, loaded[file])
    labels = {category: label for label, category in enumerate(sorted(categories))}
    photos, remarks = {}, []
    for split, file in splits.items():
        try:
            photos[split], own_remarks = _photos(file, loaded.pop(file), labels, outlines)
        except _FAULTS as error:
            raise _malformed(file, error) from None
        remarks += own_remarks
    if "train" in photos:
        _check_boxes(splits["train"], photos["train"])
    if list(photos) == ["train"]:
        photos = _by_their_folders(photos["train"], splits["train"])
    paths = [photo.path for each in photos.values() for photo in each]
    levels = find_levels(paths, lambda path: deep_range(path, path))
    return Coco(photos, dict(sorted(categories.items())), levels, remarks + passed_over([*_unlisted(paths), *loaded]))


def _file_of_each_split(root: Path, files: list[Path]) -> dict[str, Path]:
    splits = files_by_split(files, lambda file: str(file.relative_to(root)))
    for split, (file, *others) in splits.items():
        if others:
            raise InputError(f"{file} and {others[0]} are both for {split}. Give one file, or move one away.")
    return {split: file for split, (file,) in splits.items()}


def _by_their_folders(photos: list[Photo], file: Path) -> dict[str, list[Photo]]:
    """One file may list the images of several splits' folders."""
    folders = {photo.path: f"{relpath(photo.path.parent, file.parent)}/" for photo in photos}
    splits = set(map(split_folder, folders.values()))
    if len(splits) == 1 or splits.isdisjoint({"valid", "test"}):
        return {"train": photos}
    return by_split(photos, lambda photo: folders[photo.path])


def _unlisted(listed: list[Path]) -> list[Path]:
    beside = {file for folder in {path.parent for path in listed} for file in folder.iterdir()}
    return sorted(file for file in beside.difference(listed) if is_picture(file) and not is_clutter(file.name))


def _add_categories(known: dict[int, str], file: Path, content: Any) -> None:
    try:
        for each in content["categories"]:
            number, name = int(each["id"]), str(each.get("name") or each["id"])
            if UNDECODED in name:
                raise InputError(f"{file}: the name of category {number} is not UTF-8. Save the file as that.")
            if (earlier := known.setdefault(number, name)) != name:
                raise InputError(f"{file} calls category {each['id']} {name!r}, after {earlier!r}. Give it one name.")
    except _FAULTS as error:
        raise _malformed(file, error) from None


def _check_boxes(file: Path, photos: list[Photo]) -> None:
    if not (boxes := [thing.box for photo in photos for thing in photo.things]):
        raise InputError(f"{file} has no box to learn from. Check the export.")
    if max(map(max, boxes)) <= 2:  # With a centre for its corner, a box of fractions reaches past 1.
        raise InputError(f"The boxes in {file} seem to be fractions of the image. Give them in pixels.")


def _candidates(folder: Path) -> list[Path]:
    """Lists the JSON files: only the instances, if captions and key points lie beside them as in COCO itself."""
    near = (file for depth in ("", "*/", "*/annotations/") for file in folder.glob(f"{depth}[!.]*"))
    files = sorted(file for file in near if file.name.lower().endswith((".json", ".json.gz")))
    files = [file for file in files if not any(map(is_hidden, file.parent.relative_to(folder).parts))]
    return [file for file in files if file.name.startswith("instances")] or files


def _load(file: Path) -> Any:
    Entry.of(file).require_fits_in_memory()
    try:
        with Entry.of(file).text() as text:
            return json.load(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: this is not JSON ({error.msg}). Correct it.") from None
    except (RecursionError, ValueError) as error:
        raise _malformed(file, error) from None


def _is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def _malformed(where: Path | str, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    problem = f"an entry has no {error}" if isinstance(error, KeyError) else f"a value is not valid ({error})"
    return InputError(f"{where}: {problem}. Correct it to COCO's form.")


def _photos(file: Path, content: Any, labels: dict[int, int], outlines: bool) -> tuple[list[Photo], list[str]]:
    """Reads a file's images with their things, and remarks on what it changed."""
    photos = _listed(file, content["images"])
    for each in content["annotations"]:
        where = f"{file}: annotation {each.get('id')}"
        try:
            if (photo := photos.get(_id(each["image_id"]))) is None:
                raise InputError(
                    f"{where} is of image {each['image_id']}, which is not listed. Add it, or remove this."
                )
            photo.things.append(_thing(each, photo, labels, outlines, where))
        except _FAULTS as error:
            raise _malformed(where, error) from None
    framed, turns = _as_annotated(list(photos.values()))
    changes: dict[str, list[Path]] = defaultdict(list)
    inside = [dataclasses.replace(photo, things=_inside(photo, changes)) for photo in framed]
    remarks = [f"{len(at):,} box(es) {how} {file.name}, the first in {at[0].name}" for how, at in changes.items()]
    return inside, remarks + turns


def _listed(file: Path, images: Any) -> dict[str, Photo]:
    """The photos by id, as yet without things."""
    names = [image["file_name"].replace("\\", "/") for image in images]
    folder = _image_folder(file, names)
    photos: dict[str, Photo] = {}
    for image, name in zip(images, names, strict=True):
        try:
            size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        except _FAULTS as error:
            raise _malformed(f"{file}: the size of {name}", error) from None
        if not (folder / name).is_file():
            raise InputError(f"{file} names {folder / name}, which does not exist. Add it, or remove its entry.")
        if photos.setdefault(_id(image["id"]), photo := Photo(folder / name, size, [])) is not photo:
            raise InputError(f"{file} gives two images the id {image['id']}, one of them {name}. Number them anew.")
    return photos


def _as_annotated(photos: list[Photo]) -> tuple[list[Photo], list[str]]:
    """Gives each photo with an EXIF turn the way up and the size in which its things were drawn."""
    turned = {photo.path: (photo, *sizes) for photo in photos if (sizes := turned_sizes(photo.path))}
    evidence = {path: _fits_only_as_stored(*each) for path, each in turned.items()}
    doubtful = [photo for photo, upright, stored in turned.values() if photo.things and photo.size == stored != upright]
    if doubtful and set(evidence.values()) == {None}:
        raise InputError(
            f"{doubtful[0]} is listed with its size as stored, and its boxes also fit it as its EXIF tag turns it. If "
            "they were drawn upright, swap its width and height. If not, remove the tag."
        )
    as_stored = drawn_as_stored(evidence)

    def framed(photo: Photo) -> Photo:
        if photo.path not in turned or photo.size not in (None, *(sizes := turned[photo.path][1:])):
            return photo
        upright = photo.path not in as_stored
        return Photo(photo.path, sizes[0] if upright else sizes[1], photo.things, upright)

    return list(map(framed, photos)), turn_remarks(turned, as_stored)


def _fits_only_as_stored(photo: Photo, upright: Size, stored: Size) -> bool | None:
    """It is False if the photo was annotated upright, and None if nothing tells.

    A listed size as stored tells nothing, since converters read it from the file without the turn.
    """
    fits_upright, fits_stored = (all(_fits(thing, size) for thing in photo.things) for size in (upright, stored))
    if photo.size == upright != stored:
        if fits_stored and not fits_upright:
            raise InputError(
                f"{photo} is listed with its size as its EXIF tag turns it, but its boxes fit it only as it is stored. "
                "Correct the boxes, or swap its width and height."
            )
        return False
    return None if fits_upright == fits_stored else fits_stored


def _fits(thing: Thing, size: Size) -> bool:
    if isinstance(thing.outline, dict) and tuple(thing.outline["size"]) != size:
        return False
    return max(thing.box[2] / size[1], thing.box[3] / size[0]) <= 1 + _OVERHANG


def _inside(photo: Photo, changes: dict[str, list[Path]]) -> list[Thing]:
    """Cuts the boxes to the photo, and leaves out those with no area. It notes both among the `changes`."""
    things = []
    height, width = photo.size or (inf, inf)
    for thing in photo.things:
        left, top, right, bottom = thing.box
        box = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
        if not (box[2] > box[0] and box[3] > box[1]):
            changes["of no area left out of"].append(photo.path)
            continue
        if dist(box, thing.box) > 1:  # More than rounding
            changes["cut to the image in"].append(photo.path)
        things.append(thing if box == thing.box else dataclasses.replace(thing, box=box))
    return things


def _id(given: Any) -> str:
    """Gives an id as text. A data frame may have turned 1 into 1.0."""
    return str(given).removesuffix(".0") if isinstance(given, float) else str(given)


def _thing(entry: Any, photo: Photo, labels: dict[int, int], outlines: bool, where: str) -> Thing:
    if (label := labels.get(int(entry["category_id"]))) is None:
        raise InputError(f"{where} has category {entry['category_id']}, which is not listed. Add it.")
    bbox = entry["bbox"]
    if len(bbox or ()) != 4:
        raise InputError(f"{where}, of {photo.path.name}, has the bbox {json.dumps(bbox)}. Give it four numbers.")
    left, top, width, height = map(float, bbox)
    box = (left, top, left + width, top + height)
    outline = _outline(entry.get("segmentation")) if outlines else None
    if outlines and not outline and width > 0 and height > 0:
        raise InputError(f"{where} has no segmentation, which masks are learnt from. For boxes alone, use ssd.")
    area = float(entry.get("area") or width * height)
    return Thing(box, label, bool(int(entry.get("iscrowd") or 0)), area, outline)


def _outline(given: Any) -> Any:
    """Drops the polygons of under three corners."""
    if not isinstance(given, list):
        return given
    return [list(map(float, polygon)) for polygon in given if len(polygon) >= 6]


def _image_folder(file: Path, names: list[str]) -> Path:
    """Of the places where tools put the images, the one that has the most of the first few."""
    own = ("", "images", "data", *(f"{within}{file.stem.rpartition('_')[2]}" for within in ("", "images/")))
    folders = [parent / name for parent in (file.parent, file.parent.parent) for name in own]
    if split := split_of(file.name):  # Its own folder comes first, since each split may have a 1.jpg.
        folders.sort(key=lambda folder: split_of(folder.name) != split)
    return max(folders, key=lambda folder: sum((folder / name).is_file() for name in names[:20]))
