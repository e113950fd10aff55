"""Images on a square canvas, with their boxes and masks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from pycocotools import mask as run_lengths
from torch import Tensor, nn
from torchvision.transforms.v2 import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

from rampup.errors import InputError
from rampup.readers.images.coco import Coco, Photo, Thing, read_coco
from rampup.readers.images.decoding import find_pictures
from rampup.readers.images.levels import Levels, level_remarks
from rampup.readers.splits import sizes_text, with_held_out
from rampup.recipe import Recipe
from rampup.workloads import pictures
from rampup.workloads.catalogue import Decoded, on_data, on_synthetic

Batch = dict[str, Any]

_SYNTHETIC_BOXES = 7  # COCO's mean


@dataclass(frozen=True)
class Detector:
    """Labels count from 1 in targets and detections, since 0 is the background."""

    build: Callable[[int], nn.Module]  # for so many categories
    loss: Callable[[Any, Batch], Any]
    detect: Callable[[Any, Tensor], list[dict[str, Tensor]]]  # boxes, scores, labels and any masks, on the canvas
    side: int
    coco_categories: int  # of the published model. Some count the ids that COCO leaves unused.
    stretches: bool = False
    masks: bool = False


@dataclass(frozen=True)
class Frame:
    """An image's place on the canvas. It stays on the host."""

    photo: Photo
    size: tuple[int, int]  # height and width in the file
    scaled: tuple[int, int]


class Frames:
    """Hides the frames from whatever walks through a batch for its tensors."""

    def __init__(self, frames: list[Frame]) -> None:
        self.each = frames


def collate(rows: list[dict[str, Any]]) -> Batch:
    images, targets, frames = ([row[name] for row in rows] for name in ("image", "target", "frame"))
    return {"image": torch.stack(images), "targets": targets, "frames": Frames(frames)}


def real(data: Path, detector: Detector, recipe: Recipe) -> tuple[Coco, dict[str, Any]]:
    coco = read_coco(data, detector.masks)
    parts = with_held_out({split: len(photos) for split, photos in coco.photos.items()}, data)
    sources = {
        split: Decoded(
            partial(_read, coco.photos[origin], detector, coco.levels, split == "train"),
            rows,
            (coco.categories, [(photo.path.name, len(photo.things)) for photo in coco.photos[origin]]),
        )
        for split, (origin, rows) in parts.items()
    }
    about = f"{data.name}, {len(coco.categories):,} categories: {sizes_text(parts)}"
    return coco, on_data("; ".join([about, *level_remarks(coco.levels), *coco.remarks]), sources, recipe)


def unlabelled(path: Path, detector: Detector, levels: Levels | None) -> Decoded:
    photos = [Photo(file, None, []) for file in find_pictures(path)]
    return Decoded(partial(_read, photos, detector, levels, False), range(len(photos)))


def synthetic(detector: Detector, count: int, recipe: Recipe) -> tuple[Coco, dict[str, Any]]:
    side, pixels = detector.side, pictures.random_pixels(detector.side)
    frame = Frame(Photo(Path("synthetic"), None, []), (side, side), (side, side))

    def read(row: int) -> dict[str, Any]:
        corners, sizes = side * torch.rand(2, _SYNTHETIC_BOXES, 2) * 0.4 + torch.tensor([0, side / 8]).view(2, 1, 1)
        boxes = torch.cat([corners, corners + sizes], dim=1)
        target = {"boxes": boxes, "labels": 1 + torch.randint(detector.coco_categories, (len(boxes),))}
        if detector.masks:
            target["masks"] = torch.zeros(len(boxes), side, side, dtype=torch.uint8)
            for mask, (left, top, right, bottom) in zip(target["masks"], boxes.long().tolist(), strict=True):
                mask[top:bottom, left:right] = 1
        return {"image": pixels[row % len(pixels)], "target": target, "frame": frame}

    categories = {number: str(number) for number in range(1, detector.coco_categories + 1)}
    members = on_synthetic(f"images of {side} x {side} with boxes", Decoded(read, range(count)), recipe)
    return Coco({}, categories, None, []), members


def outline_runs(thing: Thing, size: tuple[int, int], where: Path) -> dict[str, Any]:
    try:
        if isinstance(thing.outline, list):
            return dict(run_lengths.merge(run_lengths.frPyObjects(thing.outline, *size)))
        if tuple(thing.outline["size"]) != size:
            raise ValueError(f"it is {thing.outline['size']} and the image {list(size)}")
        listed = isinstance(thing.outline["counts"], list)
        return dict(run_lengths.frPyObjects(thing.outline, *size) if listed else thing.outline)
    except Exception as error:  # pycocotools raises the bare kind.
        raise InputError(f"A segmentation of {where} is not valid: {error}. Correct it.") from None


def _read(photos: list[Photo], detector: Detector, levels: Levels | None, training: bool, row: int) -> dict[str, Any]:
    photo, side = photos[row], detector.side
    image = torch.from_numpy(photo.pixels(levels)).permute(2, 0, 1)
    height, width = size = image.shape[1], image.shape[2]
    scaled = (side, side) if detector.stretches else _fitted(height, width, side)
    things = [thing for thing in photo.things if not thing.crowd] if training else []
    boxes = torch.tensor([thing.box for thing in things]).view(-1, 4).float()
    layers = {"image": transforms.resize(image, list(scaled))}
    if detector.masks:
        masks = [torch.from_numpy(run_lengths.decode(outline_runs(thing, size, photo.path))) for thing in things]
        resized = [transforms.resize(mask[None], list(scaled), InterpolationMode.NEAREST_EXACT) for mask in masks]
        layers["masks"] = torch.cat([torch.zeros(0, *scaled, dtype=torch.uint8), *resized])
    if training and torch.rand(()) < 0.5:
        layers = {name: layer.flip(2) for name, layer in layers.items()}
        boxes = torch.stack([width - boxes[:, 2], boxes[:, 1], width - boxes[:, 0], boxes[:, 3]], dim=1)
    boxes *= torch.tensor([scaled[1] / width, scaled[0] / height] * 2)
    boxes[:, 2:] = torch.maximum(boxes[:, 2:], boxes[:, :2] + 0.01)  # Rounding must not close a sliver.
    padding = (0, side - scaled[1], 0, side - scaled[0])
    layers = {name: nn.functional.pad(each, padding) for name, each in layers.items()}
    image, labels = layers.pop("image"), torch.tensor([1 + thing.label for thing in things], dtype=torch.int64)
    frame = Frame(photo, size, scaled)
    return {"image": image.permute(1, 2, 0), "target": {"boxes": boxes, "labels": labels, **layers}, "frame": frame}


def _fitted(height: int, width: int, side: int) -> tuple[int, int]:
    factor = side / max(height, width)
    return max(1, round(height * factor)), max(1, round(width * factor))
