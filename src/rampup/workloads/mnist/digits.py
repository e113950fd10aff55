"""The data that the three share."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rampup.errors import InputError
from rampup.loader.randomness import RowRandom, hashes, key
from rampup.readers.images.decoding import decode, find_pictures
from rampup.readers.images.images import Images, in_memory
from rampup.readers.images.levels import Levels
from rampup.readers.images.reading import read_images

_VALID_SHARE = 12  # One row in so many, which of MNIST is 5,000.
_LEAST_PIXELS, _MOST_PIXELS = 8, 128


class Digits(NamedTuple):
    members: dict[str, Any]  # of a `Workload`
    shape: tuple[int, ...]  # height, width, channels
    classes: int


def load_digits(data: Path | None) -> Digits:
    """Any small images of one size. Without validation images of their own, some of the training images are."""
    images = _synthetic() if data is None else read_images(data)
    shape = images["train"].pixels(0).shape
    if not _LEAST_PIXELS <= min(shape[:2]) <= max(shape[:2]) <= _MOST_PIXELS:
        raise InputError(
            f"These models take sides of {_LEAST_PIXELS} to {_MOST_PIXELS} pixels, not {shape[:2]}. Resize them."
        )
    splits = {split: each.arrays() for split, each in images.items()}
    if odd := next((split for split, each in splits.items() if each["image"].shape[1:] != shape), None):
        raise InputError(f"The {odd} images are {splits[odd]['image'].shape[1:]} and the training images {shape}.")
    if "valid" not in splits and (count := len(images["train"])) >= _VALID_SHARE:
        held = hashes(np.arange(count), key("valid")).argsort().argsort() < count // _VALID_SHARE
        for split, rows in {"valid": held, "train": ~held}.items():
            splits[split] = {name: column[rows] for name, column in splits["train"].items()}
    classes, origin = len(images["train"].classes), "synthetic patterns" if data is None else Path(data).name
    sizes = {split: len(splits[split]["label"]) for split in ("train", "valid", "test") if split in splits}
    counts = ", ".join(f"{size:,} {split}" for split, size in sizes.items())
    label = f"{origin}, {classes} classes of {' x '.join(map(str, shape))} images: {counts}"
    label = "; ".join([label, *images["train"].remarks()])
    unlabelled = partial(_unlabelled, shape, images["train"].levels)
    members = {"transform": _scaled, "open_rows": unlabelled, "data_label": label, "eval_batch_size": 500}
    return Digits(splits | members, shape, classes)


def _synthetic() -> dict[str, Images]:
    """Ten blocky patterns of 28 x 28 pixels, under enough noise that a model has something to learn."""
    rng = np.random.default_rng(0)
    patterns = np.kron(rng.random((10, 7, 7)) < 0.3, np.ones((4, 4)))
    splits = {}
    for split, count in {"train": 6000, "test": 1000}.items():
        labels = rng.integers(10, size=count)
        pixels = 60 * patterns[labels] + rng.normal(30, 90, (count, 28, 28))
        splits[split] = in_memory(pixels.clip(0, 255).astype(np.uint8), labels, "the synthetic images")
    return splits


def _scaled(batch: dict[str, Any], rng: RowRandom, training: bool) -> dict[str, Any]:
    return batch | {"image": batch["image"] * np.float32(1 / 255)}


def _unlabelled(shape: tuple[int, ...], levels: Levels | None, path: Path | None) -> dict[str, Any] | None:
    if path is None:
        return None
    images = {file: decode(file, file, shape[2], levels) for file in find_pictures(path)}
    for file, pixels in images.items():
        if pixels.shape != shape:
            raise InputError(f"{file} is {pixels.shape}, and the model was trained on {shape}. Resize it.")
    return {"image": np.stack(list(images.values()))}
