"""U-Net in two or three dimensions, from MONAI, on folders of images and masks."""

import io
import json
import sys
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.masks import Masked, find_images, read_masked
from rampup.readers.splits import sizes_text, with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.wording import first_few
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, on_data, on_synthetic, synthetic_rows
from rampup.workloads.pictures import WORKERS

# By dimensions, the widths of the levels and the side of a patch: Ronneberger et al. 2015, and MLPerf's nnU-Net.
_PUBLISHED = {2: ((64, 128, 256, 512, 1024), 512), 3: ((32, 64, 128, 256, 320, 320), 128)}
_TINY = {2: ((8, 16, 32), 64), 3: ((8, 16, 32), 16)}
_PATCHES_PER_EPOCH = 256  # at least. A guess.
_ON_FOREGROUND = 1 / 3  # of the patches


def unet(
    data: Path | None = None,
    size: Size = "published",
    dims: Annotated[int, Field(ge=2, le=3)] | None = None,
    patch_size: Count | None = None,
    rows: Count | None = None,
) -> Workload:
    """U-Net, on folders of images and masks in 2-D or 3-D."""
    monai, found = _monai(), read_masked(data) if data else None
    if found and dims not in (None, found.dims):
        raise InputError(f"dims={dims}, but the masks in {data} have {found.dims} axes. Leave dims out.")
    axes = found.dims if found else dims or 2
    widths, patch = _levels_and_patch(size, axes, patch_size)
    recipe = Recipe(lr=0.0008, batch_size=2, epochs=100, warmup=0.05, decay="cosine", workers=WORKERS)
    recipe = recipe.replace(lr=0.005, batch_size=8, epochs=10) if size == "tiny" else recipe
    count = synthetic_rows(data, rows, size, recipe)
    channels, values = (found.channels, found.values.tolist()) if found else (1, list(range(axes)))
    members = _real(data, found, patch, recipe) if data and found else _synthetic(patch, len(values), count, recipe)
    overlap = monai.losses.DiceLoss(include_background=False, to_onehot_y=True, softmax=True, reduction="none")
    preprocessing = {"axes": "channels first", "scale": "each image's channels to mean 0 and std 1", "patch": patch}

    def build() -> Any:
        strides = [1] + [2] * (len(widths) - 1)
        levels = {"kernel_size": [3] * len(widths), "strides": strides, "upsample_kernel_size": strides[1:]}
        model = monai.networks.nets.DynUNet(axes, channels, len(values), filters=widths, **levels)
        return model.to(memory_format=torch.channels_last if axes == 2 else torch.channels_last_3d)

    def loss(model: nn.Module, batch: Batch) -> Any:
        logits, masks = model(torch.stack(batch["image"])).float(), torch.stack(batch["mask"])
        pixels = F.cross_entropy(logits, masks, reduction="none")
        return pixels.flatten(1).mean(1) + overlap(logits, masks[:, None]).flatten(1).mean(1)

    def segmented(model: nn.Module, batch: Batch) -> list[Tensor]:
        """Each whole image, through windows of a patch's size."""
        windows = partial(monai.inferers.sliding_window_inference, roi_size=patch, sw_batch_size=2, predictor=model)
        return [windows(image[None])[0].argmax(0) for image in batch["image"]]

    def metrics(model: nn.Module, batch: Batch) -> dict[str, Any]:
        scores = torch.stack(list(map(partial(dice, len(values)), segmented(model, batch), batch["mask"])))
        return {"dice": (scores.nan_to_num(), ~scores.isnan())}

    return Workload(
        model=build,
        collate=lambda rows: {name: [row[name] for row in rows] for name in rows[0]},
        loss=loss,
        metrics=metrics,
        predict=lambda model, batch: {
            "file": batch["file"],
            "mask": [_encoded(np.array(values)[each.cpu().numpy()]) for each in segmented(model, batch)],
        },
        open_rows=lambda path: path and _unlabelled(path, found or Masked({}, np.array(values), axes, channels)),
        export_files=lambda: {"classes.json": json.dumps(values), "preprocessing.json": json.dumps(preprocessing)},
        **members,
    )


def _levels_and_patch(size: Size, axes: int, patch_size: int | None) -> tuple[tuple[int, ...], tuple[int, ...]]:
    widths, usual_side = (_TINY if size == "tiny" else _PUBLISHED)[axes]
    side, step = patch_size or usual_side, 2 ** (len(widths) - 1)
    if side % step or side == step:
        raise InputError(
            f"patch_size={side} cannot be halved at every level. Use a multiple of {step} from {2 * step}."
        )
    return widths, (side,) * axes


def _monai() -> Any:
    """Imports MONAI, and keeps the TensorBoard that it imports from loading all of TensorFlow."""
    sys.modules.setdefault("tensorboard.compat.notf", ModuleType("notf"))
    return require("monai")


def dice(classes: int, found: Tensor, truth: Tensor) -> Tensor:
    """The mean over the classes that the image has, but for the background. It is NaN if it has none."""
    counts = partial(torch.bincount, minlength=classes)
    both, present = counts(truth[found == truth]), counts(truth.flatten())
    scores: Tensor = (2 * both.double() / (present + counts(found.flatten())))[1:][present[1:] > 0]
    return scores.mean()


def _real(data: Path, found: Masked, patch: tuple[int, ...], recipe: Recipe) -> dict[str, Any]:
    parts = with_held_out({split: len(pairs) for split, pairs in found.pairs.items()}, data)

    def read(pairs: list[tuple[Path, Path]], training: bool, row: int) -> dict[str, Any]:
        image, mask = map(torch.from_numpy, found.pair(*pairs[row]))
        image, mask = _random_patch(image, mask, patch) if training else (image, mask)
        return {"image": image, "mask": mask, "file": str(pairs[row][0])}

    repeats = -(-_PATCHES_PER_EPOCH // len(parts["train"].rows))
    sources = {
        split: Decoded(
            partial(read, found.pairs[origin], split == "train"),
            rows.repeat(repeats) if split == "train" else rows,
            (found.values.tolist(), [image.name for image, _ in found.pairs[origin]]),
        )
        for split, (origin, rows) in parts.items()
    }
    values = first_few(found.values.tolist())
    about = f"{data.name}, {found.dims}-D, mask values {values}"
    label = f"{about}: {sizes_text(parts)}; {repeats} patch(es) of each an epoch"
    return on_data("; ".join([label, *found.remarks]), sources, recipe)


def _random_patch(image: Tensor, mask: Tensor, patch: tuple[int, ...]) -> tuple[Tensor, Tensor]:
    """Cuts a patch and flips it at random. Some are sure to hold foreground, which may be a small part of a volume."""
    missing = [max(0, want - have) for have, want in zip(mask.shape[::-1], patch, strict=True)]
    padding = [amount for after in missing for amount in (0, after)]
    image, mask = F.pad(image, padding), F.pad(mask, padding)
    room = np.subtract(mask.shape, patch)
    corner = np.random.randint(room + 1)
    if np.random.random() < _ON_FOREGROUND and len(places := mask.nonzero()):
        corner = (places[np.random.randint(len(places))].numpy() - patch[0] // 2).clip(0, room)
    window: Any = (..., *(slice(start, start + side) for start, side in zip(corner, patch, strict=True)))
    flips = [-1 - axis for axis in range(len(patch)) if np.random.random() < 0.5]
    return image[window].flip(flips), mask[window].flip(flips)


def _synthetic(patch: tuple[int, ...], classes: int, count: int, recipe: Recipe) -> dict[str, Any]:
    row = {"image": torch.randn(1, *patch), "mask": torch.randint(classes, patch), "file": "synthetic"}
    return on_synthetic(f"patches of {' x '.join(map(str, patch))}", Decoded(lambda _: row, range(count)), recipe)


def _unlabelled(path: Path, like: Masked) -> Decoded:
    files = find_images(path)
    rows = range(len(files))
    return Decoded(lambda n: {"image": torch.from_numpy(like.image(files[n])), "file": str(files[n])}, rows)


def _encoded(mask: Any) -> bytes:
    """A PNG file where one can hold the values, and otherwise NumPy's."""
    file = io.BytesIO()
    if mask.ndim == 2 and 0 <= mask.min() <= mask.max() < 256:
        require("PIL.Image").fromarray(mask.astype(np.uint8)).save(file, "PNG")
    else:
        np.save(file, mask.astype(np.result_type(*map(np.min_scalar_type, (mask.min(), mask.max())))))
    return file.getvalue()
