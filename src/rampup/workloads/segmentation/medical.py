"""Medical volumes, as the Decathlon has them: nnU-Net (Isensee et al. 2021) and V-Net (Milletari et al. 2016)."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.masks import Masked, find_images, read_masked
from rampup.readers.splits import with_held_out
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import File, Workload
from rampup.workloads.catalogue import Batch, Decoded, Size, synthetic_rows
from rampup.workloads.pictures import WORKERS
from rampup.workloads.segmentation.patches import (
    Patch,
    as_lists,
    dice_scores,
    encoded,
    load_monai,
    logits_of,
    on_images,
    on_noise,
)
from rampup.workloads.segmentation.planning import Space, at_size, plan_levels, plan_space

_TINY = Recipe(lr=0.01, batch_size=4, epochs=4, warmup=0.05, decay="cosine")
_SUPERVISED_LEVELS = 2  # below the first, as in NVIDIA's
_VNET_STEP = 16  # It halves a patch four times.


class _Cases(NamedTuple):
    """What a network is planned for."""

    size: Sequence[int]
    spacing: Sequence[float]
    channels: int
    classes: int


class _Network(NamedTuple):
    build: Callable[[], nn.Module]
    patch: Patch


def nnunet(
    data: Path | None = None, size: Size = "published", patch_size: Count | None = None, rows: Count | None = None
) -> Workload:
    """nnU-Net, planned from a Decathlon folder."""
    recipe = Recipe(
        optimizer="sgd",
        lr=0.01,
        momentum=0.99,
        weight_decay=3e-5,
        batch_size=2,
        steps=250_000,
        decay="linear",
        clip_norm=12,
    )
    plan = partial(_plan_nnunet, size == "tiny", patch_size)
    return _segmenter(data, size, rows, recipe, plan, _dice_and_cross_entropy, usual=(128, 128, 128))


def vnet(
    data: Path | None = None, size: Size = "published", patch_size: Count | None = None, rows: Count | None = None
) -> Workload:
    """V-Net, on a Decathlon folder."""
    recipe = Recipe(optimizer="sgd", lr=1e-4, momentum=0.99, batch_size=2, steps=30_000)
    return _segmenter(
        data, size, rows, recipe, partial(_plan_vnet, size == "tiny", patch_size), _dice_alone, usual=(128, 128, 64)
    )


def _segmenter(
    data: Path | None,
    size: Size,
    rows: int | None,
    published: Recipe,
    plan: Callable[[_Cases], _Network],
    loss: Callable[[Tensor, Tensor], Tensor],
    usual: Patch,
) -> Workload:
    recipe = (_TINY if size == "tiny" else published).replace(workers=WORKERS)
    count = synthetic_rows(data, rows, size, recipe)
    if data:
        found = read_masked(data)
        parts = with_held_out({split: len(pairs) for split, pairs in found.pairs.items()}, data)
        space, median = plan_space(data, found, [found.pairs["train"][row] for row in parts["train"].rows])
        build, patch = plan(_Cases(median, space.spacing, found.channels, len(found.values)))
        members = on_images(data, found, parts, space.read, patch, recipe)
        sides, spacing = (" x ".join(f"{each:.3g}" for each in axes) for axes in (patch, space.spacing))
        members["data_label"] += f"; patches of {sides} at a spacing of {spacing}"
    else:
        found = Masked({}, np.arange(3), dims=3, channels=1)
        space, (build, patch) = (
            Space(found, (1, 1, 1), None),
            plan(_Cases((16,) * 3 if size == "tiny" else usual, (1, 1, 1), 1, 3)),
        )
        members = on_noise(patch, len(found.values), count, recipe)

    def metrics(model: nn.Module, batch: Batch) -> dict[str, Any]:
        pairs = zip(batch["image"], batch["mask"], strict=True)
        classes = [at_size(logits_of(model, image, patch), mask.shape).argmax(0) for image, mask in pairs]
        return dice_scores(len(found.values), classes, batch["mask"])

    def mask_file(model: nn.Module, image: Tensor, file: str) -> File:
        logits = logits_of(model, image, patch)
        return (
            File("synthetic.npy", encoded(logits.argmax(0).cpu().numpy()))
            if file == "synthetic"
            else space.mask_file(logits, Path(file))
        )

    def unlabelled(files: list[Path]) -> Decoded:
        return Decoded(lambda n: {"image": space.image(files[n]), "file": str(files[n])}, range(len(files)))

    scale = {"CT: lowest, highest, mean, std": space.window} if space.window else "each channel to mean 0 and std 1"
    preprocessing = {"axes": "channels, then RAS", "spacing": space.spacing, "scale": scale, "patch": patch}
    return Workload(
        model=build,
        collate=as_lists,
        loss=lambda model, batch: loss(model(torch.stack(batch["image"])).float(), torch.stack(batch["mask"])),
        metrics=metrics,
        predict=lambda model, batch: {
            "file": batch["file"],
            "mask": list(map(partial(mask_file, model), batch["image"], batch["file"])),
        },
        open_rows=lambda path: path and unlabelled(find_images(path)),
        export_files=lambda: {
            "classes.json": json.dumps(found.values.tolist()),
            "preprocessing.json": json.dumps(preprocessing),
        },
        **members,
    )


def _plan_nnunet(tiny: bool, patch_size: int | None, cases: _Cases) -> _Network:
    dims = len(cases.size)
    most_voxels = (patch_size or (32 if tiny else 128 if dims == 3 else 512)) ** dims
    patch, strides, kernels = plan_levels(cases.size, cases.spacing, most_voxels, 2 if tiny else 5 if dims == 3 else 7)
    widths = [min((8 if tiny else 32) * 2**level, 320 if dims == 3 else 512) for level in range(len(strides))]
    supervised = min(_SUPERVISED_LEVELS, len(strides) - 2)

    def build() -> Any:
        levels = {"kernel_size": kernels, "strides": strides, "upsample_kernel_size": strides[1:], "filters": widths}
        return load_monai().networks.nets.DynUNet(
            dims, cases.channels, cases.classes, **levels, deep_supervision=True, deep_supr_num=supervised
        )

    return _Network(build, patch)


def _plan_vnet(tiny: bool, patch_size: int | None, cases: _Cases) -> _Network:
    if len(cases.size) != 3:
        raise InputError("vnet is for volumes, and these masks have two axes. Use nnunet or unet.")
    if (patch_size or _VNET_STEP) % _VNET_STEP:
        raise InputError(f"patch_size={patch_size} cannot be halved at every level. Use a multiple of {_VNET_STEP}.")
    most = (patch_size or 32,) * 3 if patch_size or tiny else (128, 128, 64)
    patch = tuple(
        min(limit, max(2, -(-side // _VNET_STEP)) * _VNET_STEP) for side, limit in zip(cases.size, most, strict=True)
    )
    return _Network(partial(_vnet, cases.channels, cases.classes, tiny), patch)


def _vnet(channels: int, classes: int, tiny: bool) -> nn.Module:
    """MONAI's has fixed widths, and adds its input to its first layer's output, whose channels it must divide."""
    load_monai()
    parts, width = require("monai.networks.nets.vnet"), 2 if tiny else 16
    entering = 1 if width % channels else channels
    model = parts.VNet(3, entering, classes) if not tiny else _narrow_vnet(parts, entering, classes, width)
    return model if entering == channels else nn.Sequential(nn.Conv3d(channels, entering, 1), model)


def _narrow_vnet(parts: Any, channels: int, classes: int, width: int) -> Any:
    class NarrowVNet(parts.VNet):  # type: ignore[misc]
        def __init__(self) -> None:
            nn.Module.__init__(self)
            self.in_tr = parts.InputTransition(3, channels, width, "elu")
            for level, name in enumerate((32, 64, 128, 256)):
                own = width * 2**level
                setattr(self, f"down_tr{name}", parts.DownTransition(3, own, 1, "elu"))
                setattr(
                    self, f"up_tr{name}", parts.UpTransition(3, min(4 * own, 16 * width), 2 * own, 1, "elu", (None, 0))
                )
            self.out_tr = parts.OutputTransition(3, 2 * width, classes, "elu")

    return NarrowVNet()


def _dice_alone(logits: Tensor, masks: Tensor) -> Tensor:
    overlap = load_monai().losses.DiceLoss(include_background=False, to_onehot_y=True, softmax=True, reduction="none")
    losses: Tensor = overlap(logits, masks[:, None]).flatten(1).mean(1)
    return losses


def _dice_and_cross_entropy(logits: Tensor, masks: Tensor) -> Tensor:
    """In training there are logits from several levels, of which each deeper one counts half."""
    levels = logits.unbind(1) if logits.ndim == masks.ndim + 2 else [logits]
    losses = [
        _dice_alone(each, masks) + F.cross_entropy(each, masks, reduction="none").flatten(1).mean(1) for each in levels
    ]
    weights = [0.5**level for level in range(len(levels))]
    return torch.stack([loss * weight for loss, weight in zip(losses, weights, strict=True)]).sum(0) / sum(weights)
