"""U-Net in two or three dimensions, from MONAI, on folders of images and masks."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.readers.images.masks import Masked, read_masked
from rampup.readers.splits import with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, Size, synthetic_rows
from rampup.workloads.pictures import WORKERS
from rampup.workloads.segmentation.patches import (
    as_lists,
    dice_scores,
    encoded,
    load_monai,
    logits_of,
    on_images,
    on_noise,
    read_as_stored,
    unlabelled,
)

# By dimensions, the widths of the levels and the side of a patch: Ronneberger et al. 2015, and MLPerf's nnU-Net.
_PUBLISHED = {2: ((64, 128, 256, 512, 1024), 512), 3: ((32, 64, 128, 256, 320, 320), 128)}
_TINY = {2: ((8, 16, 32), 64), 3: ((8, 16, 32), 16)}


def unet(
    data: Path | None = None,
    size: Size = "published",
    dims: Annotated[int, Field(ge=2, le=3)] | None = None,
    patch_size: Count | None = None,
    rows: Count | None = None,
) -> Workload:
    """U-Net, on folders of images and masks in 2-D or 3-D."""
    monai, found = load_monai(), read_masked(data) if data else None
    if found and dims not in (None, found.dims):
        raise InputError(f"dims={dims}, but the masks in {data} have {found.dims} axes. Leave dims out.")
    axes = found.dims if found else dims or 2
    widths, patch = _levels_and_patch(size, axes, patch_size)
    recipe = Recipe(lr=0.0008, batch_size=2, epochs=100, warmup=0.05, decay="cosine", workers=WORKERS)
    recipe = recipe.replace(lr=0.005, batch_size=8, epochs=10) if size == "tiny" else recipe
    count = synthetic_rows(data, rows, size, recipe)
    channels, values = (found.channels, found.values.tolist()) if found else (1, list(range(axes)))
    if data and found:
        parts = with_held_out({split: len(pairs) for split, pairs in found.pairs.items()}, data)
        members = on_images(data, found, parts, partial(read_as_stored, found), patch, recipe)
    else:
        members = on_noise(patch, len(values), count, recipe)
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
        return [logits_of(model, image, patch).argmax(0) for image in batch["image"]]

    return Workload(
        model=build,
        collate=as_lists,
        loss=loss,
        metrics=lambda model, batch: dice_scores(len(values), segmented(model, batch), batch["mask"]),
        predict=lambda model, batch: {
            "file": batch["file"],
            "mask": [encoded(np.array(values)[each.cpu().numpy()]) for each in segmented(model, batch)],
        },
        open_rows=lambda path: path and unlabelled(path, found or Masked({}, np.array(values), axes, channels)),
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
