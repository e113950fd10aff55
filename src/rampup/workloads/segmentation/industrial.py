"""NVIDIA's small U-Net for defects on surfaces, as in the DAGM 2007 images."""

import json
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.readers.images.masks import Masked, read_masked
from rampup.readers.splits import with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import File, Workload
from rampup.workloads.catalogue import Batch, Size, synthetic_rows
from rampup.workloads.pictures import WORKERS
from rampup.workloads.segmentation.patches import (
    as_lists,
    dice_scores,
    encoded,
    logits_of,
    on_images,
    on_noise,
    read_as_stored,
    unlabelled,
)

_STEP = 16  # It halves a patch four times.
_GOOD_OVERLAP = 0.3  # NVIDIA's: below this Dice loss, that takes over from the cross-entropy.


class SmallUnet(nn.Module):
    def __init__(self, channels: int, width: int) -> None:
        super().__init__()
        levels = [channels, width, width, 2 * width, 4 * width]
        self.down = nn.ModuleList(_convolutions(before, after, after) for before, after in pairwise(levels))
        self.bottom = nn.Sequential(_convolutions(4 * width, 8 * width, 8 * width), _doubling(8 * width, 4 * width))
        self.up = nn.ModuleList(
            nn.Sequential(_convolutions(2 * own, own, own // 2), _doubling(own // 2, own // 2)) for own in levels[:1:-1]
        )
        self.up.append(nn.Sequential(_convolutions(width + width // 2, width, width), nn.Conv2d(width, 1, 1)))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_uniform_(layer.weight, nonlinearity="relu")

    def forward(self, image: Tensor) -> Tensor:
        """Gives each pixel's logit of a defect."""
        skipped = []
        for level in self.down:
            skipped.append(image := level(image))
            image = F.max_pool2d(image, 2)
        state: Tensor = self.bottom(image)
        for level in self.up:
            state = level(torch.cat([state, skipped.pop()], dim=1))
        return state


def _convolutions(*widths: int) -> nn.Module:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Conv2d(*pair, 3, padding=1), nn.ReLU())))


def _doubling(before: int, after: int) -> nn.Module:
    return nn.Sequential(nn.ConvTranspose2d(before, after, 2, 2), nn.ReLU())


def unet_industrial(
    data: Path | None = None, size: Size = "published", patch_size: Count | None = None, rows: Count | None = None
) -> Workload:
    """A small U-Net that finds defects, on images with masks. An image without one has no defect."""
    tiny = size == "tiny"
    if (side := patch_size or (64 if tiny else 512)) % _STEP:
        raise InputError(f"patch_size={side} cannot be halved at every level. Use a multiple of {_STEP}.")
    recipe = Recipe(lr=0.002, batch_size=8, epochs=10, warmup=0.05, decay="cosine")
    if not tiny:
        recipe = Recipe(
            optimizer="own", lr=1e-4, momentum=0.8, weight_decay=1e-5, batch_size=16, micro_batch_size=4, steps=2500
        )
    count, patch = synthetic_rows(data, rows, size, recipe := recipe.replace(workers=WORKERS)), (side, side)
    if data:
        if (found := read_masked(data, masks_are_optional=True)).dims != 2:
            raise InputError(f"The masks in {data} are volumes. Use nnunet or vnet.")
        parts = with_held_out({split: len(pairs) for split, pairs in found.pairs.items()}, data)
        members = on_images(data, found, parts, partial(read_as_stored, found), patch, recipe)
    else:
        found, members = Masked({}, np.arange(2), dims=2, channels=1), on_noise(patch, 2, count, recipe)

    def defects(model: nn.Module, batch: Batch) -> list[Tensor]:
        return [logits_of(model, image, patch)[0] > 0 for image in batch["image"]]

    def predict(model: nn.Module, batch: Batch) -> dict[str, Any]:
        masks = [each.cpu().numpy() for each in defects(model, batch)]
        files = [
            File(f"{Path(file).stem}.png", encoded(255 * mask)) for file, mask in zip(batch["file"], masks, strict=True)
        ]
        return {"file": batch["file"], "defect_pixels": [int(mask.sum()) for mask in masks], "mask": files}

    preprocessing = {"axes": "channels first", "scale": "each image's channels to mean 0 and std 1", "patch": patch}
    return Workload(
        model=lambda: SmallUnet(found.channels, 8 if tiny else 32).to(memory_format=torch.channels_last),
        collate=as_lists,
        loss=loss,
        metrics=lambda model, batch: defect_scores(defects(model, batch), [mask > 0 for mask in batch["mask"]]),
        optimizer=None if tiny else _rmsprop,
        predict=predict,
        open_rows=lambda path: path and unlabelled(path, found),
        export_files=lambda: {"preprocessing.json": json.dumps(preprocessing)},
        **members,
    )


def _rmsprop(model: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    return torch.optim.RMSprop(
        model.parameters(), recipe.lr, 0.9, weight_decay=recipe.weight_decay, momentum=recipe.momentum
    )


def loss(model: nn.Module, batch: Batch) -> Tensor:
    logits, truth = (
        model(torch.stack(batch["image"])).float().flatten(1),
        (torch.stack(batch["mask"]) > 0).float().flatten(1),
    )
    chances = logits.sigmoid()
    overlap = 1 - 2 * (chances * truth).sum(1) / (chances.square().sum(1) + truth.sum(1) + 1e-5)
    pixels = F.binary_cross_entropy_with_logits(logits, truth, reduction="none").mean(1)
    return torch.where(overlap < _GOOD_OVERLAP, overlap, pixels)


def defect_scores(found: list[Tensor], truths: list[Tensor]) -> dict[str, Any]:
    """A defect is found if any of its pixels is. An alarm is false if an image without a defect has any."""
    is_faulty = torch.stack([truth.any() for truth in truths])
    hits = torch.stack([(ours & truth).any() for ours, truth in zip(found, truths, strict=True)])
    alarms = torch.stack([ours.any() for ours in found]) & ~is_faulty
    overlaps = dice_scores(2, [each.long() for each in found], [each.long() for each in truths])
    return overlaps | {"found_defects": (hits, is_faulty), "false_alarms": (alarms, ~is_faulty)}
