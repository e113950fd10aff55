"""Images with boxes and masks, from COCO's JSON."""

import json
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampup.errors import InputError
from rampup.loader.paths import is_hidden
from rampup.readers.entries import Entry
from rampup.readers.images.decoding import Pixels, decode
from rampup.readers.splits import by_split

MAX_BYTES = 2**31  # of a file. A guess at what can be parsed in memory.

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
    size: tuple[int, int] | None  # height and width, if the file gives them
    things: list[Thing]

    def pixels(self) -> Pixels:
        """Decodes the image upright, unless its size shows that it was annotated as it is stored."""
        for upright in (True, False):
            if self.size in (None, (pixels := decode(self.path, self.path, upright=upright)).shape[:2]):
                return pixels
        raise InputError(
            f"{self.path} has a height and width of {pixels.shape[:2]}, and its annotations are for {self.size}. "
            "Correct one of them."
        )


@dataclass(frozen=True)
class Coco:
    photos: dict[str, list[Photo]]  # by split
    categories: dict[int, str]  # names by id
    remarks: list[str]


def read_coco(path: Path, outlines: bool) -> Coco:
    """Reads one JSON file, or a folder with one for each split."""
    contents = {file: _load(file) for file in ([path] if path.is_file() else _candidates(path))}
    contents = {file: each for file, each in contents.items() if _is_coco(each)}
    if not contents:
        raise InputError(f"{path} holds no COCO JSON, which has images, annotations and categories. Check the path.")
    files = by_split(contents, lambda file: str(file.relative_to(path)) if len(contents) > 1 else "train")
    categories: dict[int, str] = {}
    photos, remarks = {}, []
    for split, (file, *others) in files.items():
        if others:
            raise InputError(f"{file} and {others[0]} are both for {split}. Give one file, or move one away.")
        _add_categories(categories, file, contents[file])
    labels = {category: label for label, category in enumerate(sorted(categories))}
    for split, (file,) in files.items():
        try:
            photos[split], dropped = _photos(file, contents.pop(file), labels, outlines)
        except _FAULTS as error:
            raise _malformed(file, error) from None
        if dropped:
            first = next(iter(dropped)).name
            remarks.append(f"{dropped.total():,} box(es) of no area left out of {file.name}, the first in {first}")
    if "train" in photos:
        _check_boxes(files["train"][0], photos["train"])
    return Coco(photos, dict(sorted(categories.items())), remarks)


def _add_categories(known: dict[int, str], file: Path, content: Any) -> None:
    try:
        for each in content["categories"]:
            number, name = int(each["id"]), str(each.get("name", each["id"]))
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
    files = sorted([*folder.glob("[!.]*.json"), *folder.glob("*/[!.]*.json")])
    files = [file for file in files if file.parent == folder or not is_hidden(file.parent.name)]
    return [file for file in files if file.name.startswith("instances")] or files


def _load(file: Path) -> Any:
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file} is over {MAX_BYTES >> 30} GiB, the limit for annotations. Use a part of it.")
    try:
        with Entry.of(file).text() as text:
            return json.load(text)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}, line {error.lineno}: this is not JSON. If it was cut short, get it again.") from None


def _is_coco(content: Any) -> bool:
    return isinstance(content, dict) and {"images", "annotations", "categories"} <= content.keys()


def _malformed(where: Path | str, error: Exception) -> InputError:
    if isinstance(error, InputError):
        return error
    problem = f"an entry has no {error}" if isinstance(error, KeyError) else f"a value is not valid ({error})"
    return InputError(f"{where}: {problem}. Correct it to COCO's form.")


def _photos(file: Path, content: Any, labels: dict[int, int], outlines: bool) -> tuple[list[Photo], Counter[Path]]:
    names = [image["file_name"].replace("\\", "/") for image in content["images"]]
    folder, dropped = _image_folder(file, names), Counter[Path]()
    photos: dict[str, Photo] = {}
    for image, name in zip(content["images"], names, strict=True):
        size = (int(image["height"]), int(image["width"])) if image.get("height") and image.get("width") else None
        if not (folder / name).is_file():
            raise InputError(f"{file} names {folder / name}, which does not exist. Add it, or remove its entry.")
        if photos.setdefault(_id(image["id"]), photo := Photo(folder / name, size, [])) is not photo:
            raise InputError(f"{file} gives two images the id {image['id']}, one of them {name}. Number them anew.")
    for each in content["annotations"]:
        where = f"{file}: annotation {each.get('id')}"
        try:
            image_id = each["image_id"]
            if (found := photos.get(_id(image_id))) is None:
                raise InputError(f"{where} is of image {image_id}, which is not listed. Add it, or remove this.")
            if thing := _thing(each, found, labels, outlines, where):
                found.things.append(thing)
            else:
                dropped[found.path] += 1
        except _FAULTS as error:
            raise _malformed(where, error) from None
    return list(photos.values()), dropped


def _id(given: Any) -> str:
    """Gives an id as text. A data frame may have turned 1 into 1.0."""
    return str(given).removesuffix(".0") if isinstance(given, float) else str(given)


def _thing(entry: Any, photo: Photo, labels: dict[int, int], outlines: bool, where: str) -> Thing | None:
    """Reads one annotation. It is None if its box has no area within the image."""
    if (label := labels.get(int(entry["category_id"]))) is None:
        raise InputError(f"{where} has category {entry['category_id']}, which is not listed. Add it.")
    bbox = entry["bbox"]
    if len(bbox or ()) != 4:
        raise InputError(f"{where}, of {photo.path.name}, has the bbox {json.dumps(bbox)}. Give it four numbers.")
    left, top, width, height = map(float, bbox)
    bottom, right = photo.size or (top + height, left + width)
    box = max(left, 0), max(top, 0), min(left + width, right), min(top + height, bottom)
    if not (box[2] > box[0] and box[3] > box[1]):
        return None
    if outlines and not (outline := _outline(entry.get("segmentation"))):
        raise InputError(f"{where} has no segmentation, which masks are learnt from. For boxes alone, use ssd.")
    area = float(entry.get("area") or width * height)
    return Thing(box, label, bool(int(entry.get("iscrowd") or 0)), area, outline if outlines else None)


def _outline(given: Any) -> Any:
    """Drops the polygons of under three corners."""
    return [polygon for polygon in given if len(polygon) >= 6] if isinstance(given, list) else given


def _image_folder(file: Path, names: list[str]) -> Path:
    """Of the places where tools put the images, the one that has the most of the first few."""
    own = ("", "images", "data", *(f"{within}{file.stem.rpartition('_')[2]}" for within in ("", "images/")))
    folders = [parent / name for parent in (file.parent, file.parent.parent) for name in own]
    return max(folders, key=lambda folder: sum((folder / name).is_file() for name in names[:20]))
