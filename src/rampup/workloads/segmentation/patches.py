"""What the segmenters share: training on random patches, and scoring whole images through a sliding window."""

import io
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.extras import require
from rampup.readers.images.masks import Masked, Pair, find_images
from rampup.readers.splits import Part, sizes_text
from rampup.recipe import Recipe
from rampup.wording import first_few
from rampup.workloads.catalogue import Batch, Decoded, on_data, on_synthetic

Patch = tuple[int, ...]

_PATCHES_PER_EPOCH = 256  # at least. A guess.
_ON_FOREGROUND = 1 / 3  # of the patches


def load_monai() -> Any:
    """Imports MONAI, and keeps the TensorBoard that it imports from loading all of TensorFlow."""
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    return require("monai")


def as_lists(rows: Sequence[dict[str, Any]]) -> Batch:
    """Whole images differ in size, so nothing is stacked."""
    return {name: [row[name] for row in rows] for name in rows[0]}


def logits_of(model: nn.Module, image: Tensor, patch: Patch) -> Tensor:
    logits: Tensor = load_monai().inferers.sliding_window_inference(image[None], patch, 2, model)[0]
    return logits


def dice_scores(classes: int, found: Sequence[Tensor], truths: Sequence[Tensor]) -> dict[str, Any]:
    scores = torch.stack([dice(classes, *pair) for pair in zip(found, truths, strict=True)])
    return {"dice": (scores.nan_to_num(), ~scores.isnan())}


def dice(classes: int, found: Tensor, truth: Tensor) -> Tensor:
    """The mean over the classes that the image has, but for the background. It is NaN if it has none."""
    counts = partial(torch.bincount, minlength=classes)
    both, present = counts(truth[found == truth]), counts(truth.flatten())
    scores: Tensor = (2 * both.double() / (present + counts(found.flatten())))[1:][present[1:] > 0]
    return scores.mean()


def on_images(
    data: Path,
    found: Masked,
    parts: dict[str, Part],
    read: Callable[[Pair, bool], dict[str, Any]],
    patch: Patch,
    recipe: Recipe,
) -> dict[str, Any]:
    """`read(pair, training)` gives an `image` and its `mask`, of which a patch is cut for training."""

    def row(pairs: list[Pair], training: bool, number: int) -> dict[str, Any]:
        whole: dict[str, Any] = read(pairs[number], training) | {"file": str(pairs[number][0])}
        if training:
            whole["image"], whole["mask"] = _random_patch(whole["image"], whole["mask"], patch)
        return whole

    repeats = -(-_PATCHES_PER_EPOCH // len(parts["train"].rows))
    sources = {
        split: Decoded(
            partial(row, found.pairs[origin], split == "train"),
            rows.repeat(repeats) if split == "train" else rows,
            (found.values.tolist(), [image.name for image, _ in found.pairs[origin]]),
        )
        for split, (origin, rows) in parts.items()
    }
    values = first_few(found.values.tolist())
    about = f"{data.name}, {found.dims}-D, mask values {values}"
    label = f"{about}: {sizes_text(parts)}; {repeats} patch(es) of each an epoch"
    return on_data("; ".join([label, *found.remarks]), sources, recipe)


def _random_patch(image: Tensor, mask: Tensor, patch: Patch) -> tuple[Tensor, Tensor]:
    """Cuts a patch and flips it at random. Some are sure to hold foreground, which may be a small part of a volume."""
    missing = [max(0, want - have) for have, want in zip(mask.shape, patch, strict=True)]
    padding = [amount for after in reversed(missing) for amount in (0, after)]
    image, mask = F.pad(image, padding), F.pad(mask, padding)
    room = np.subtract(mask.shape, patch)
    corner = np.random.randint(room + 1)
    if np.random.random() < _ON_FOREGROUND and len(places := mask.nonzero()):
        corner = (places[np.random.randint(len(places))].numpy() - np.array(patch) // 2).clip(0, room)
    window: Any = (..., *(slice(start, start + side) for start, side in zip(corner, patch, strict=True)))
    flips = [-1 - axis for axis in range(len(patch)) if np.random.random() < 0.5]
    return image[window].flip(flips), mask[window].flip(flips)


def read_as_stored(found: Masked, pair: Pair, training: bool) -> dict[str, Any]:
    image, mask = map(torch.from_numpy, found.pair(*pair))
    return {"image": image, "mask": mask}


def on_noise(patch: Patch, classes: int, count: int, recipe: Recipe) -> dict[str, Any]:
    row = {"image": torch.randn(1, *patch), "mask": torch.randint(classes, patch), "file": "synthetic"}
    return on_synthetic(f"patches of {' x '.join(map(str, patch))}", Decoded(lambda _: row, range(count)), recipe)


def unlabelled(path: Path, like: Masked) -> Decoded:
    files = find_images(path)
    rows = range(len(files))
    return Decoded(lambda n: {"image": torch.from_numpy(like.image(files[n])), "file": str(files[n])}, rows)


def encoded(mask: Any) -> bytes:
    """A PNG file where one can hold the values, and otherwise NumPy's."""
    file = io.BytesIO()
    if mask.ndim == 2 and 0 <= mask.min() <= mask.max() < 256:
        require("PIL.Image").fromarray(mask.astype(np.uint8)).save(file, "PNG")
    else:
        np.save(file, mask.astype(np.result_type(*map(np.min_scalar_type, (mask.min(), mask.max())))))
    return file.getvalue()
