"""nnU-Net's plan (Isensee et al. 2021): the spacing, the patch and the network's depth follow from the data."""

import gzip
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from rampup.errors import InputError
from rampup.extras import require
from rampup.readers.images.arrays import NIFTI, Grid, ending, grid_of
from rampup.readers.images.masks import Masked, Pair
from rampup.text import read_text
from rampup.workload import File
from rampup.workloads.segmentation.patches import Patch, encoded

# All are the paper's.
_LEAST_SIDE = 4  # of the deepest level
_ANISOTROPY = 3  # An axis that is so much coarser than the others gets the spacing of the finest tenth of the images.
_CT_PERCENTILES = (0.5, 99.5)
_SAMPLED_IMAGES, _SAMPLED_VOXELS = 50, 10_000  # for the intensities of CT


@dataclass(frozen=True)
class Space:
    """Takes an image into the model's space, where its axes run to the right, the front and the top, and back."""

    found: Masked
    spacing: tuple[float, ...]
    window: tuple[float, ...] | None  # of CT: the lowest and the highest value, and their mean and spread

    def read(self, pair: Pair, training: bool) -> dict[str, Any]:
        """For a score, the mask keeps its own resolution."""
        stored, labels = self.found.pair(*pair, scaled=self.window is None)
        grid = grid_of(pair[0])
        image, mask = self._into(stored, grid), _upright(torch.from_numpy(labels)[None], grid, self.found.dims)
        if training and mask.shape[1:] != image.shape[1:]:
            mask = F.interpolate(mask[None].float(), image.shape[1:], mode="nearest-exact")[0].long()
        return {"image": image, "mask": mask[0]}

    def image(self, path: Path) -> Tensor:
        return self._into(self.found.image(path, scaled=self.window is None), grid_of(path))

    def mask_file(self, logits: Tensor, path: Path) -> File:
        """Gives the classes on the image's own grid, in a file of its kind."""
        grid, dims, stem = grid_of(path), self.found.dims, path.name[: -len(ending(path))]
        if grid.affine is None:
            content = encoded(self.found.values[logits.argmax(0).cpu().numpy()])
            return File(stem + (".png" if content.startswith(b"\x89PNG") else ".npy"), content)
        order, flips = _turn(grid, dims)
        classes = (
            at_size(logits, [grid.shape[axis] for axis in order])
            .argmax(0)
            .flip(flips)
            .permute(np.argsort(order).tolist())
        )
        values = self.found.values[classes.cpu().numpy()]
        kind = np.uint8 if 0 <= self.found.values.min() <= self.found.values.max() < 256 else np.int32
        nibabel = require("nibabel")
        volume = (nibabel.Nifti2Image if isinstance(grid.header, nibabel.Nifti2Header) else nibabel.Nifti1Image)(
            values.astype(kind), grid.affine, grid.header, dtype=kind
        )
        return File(f"{stem}.nii.gz", gzip.compress(volume.to_bytes(), mtime=0))

    def _into(self, array: Any, grid: Grid) -> Tensor:
        image = _upright(torch.from_numpy(np.ascontiguousarray(array)), grid, self.found.dims)
        if self.window:
            lowest, highest, mean, spread = self.window
            image = (image.clamp(lowest, highest) - mean) / spread
        own = _spacing(grid, self.found.dims) if grid.affine is not None else self.spacing
        return at_size(image, _resampled(image.shape[1:], own, self.spacing))


def at_size(channels: Tensor, size: Sequence[int]) -> Tensor:
    if tuple(size) == channels.shape[1:]:
        return channels
    return F.interpolate(channels[None], tuple(size), mode="trilinear" if len(size) == 3 else "bilinear")[0]


def plan_space(root: Path, found: Masked, trained: Sequence[Pair]) -> tuple[Space, tuple[int, ...]]:
    """Also gives the median size of the training images in it."""
    grids = [grid_of(image) if ending(image) in NIFTI else Grid(found.image(image).shape[1:]) for image, _ in trained]
    spacings = np.array([_spacing(grid, found.dims) for grid in grids])
    spacing = np.median(spacings, axis=0)
    if spacing.max() >= _ANISOTROPY * np.sort(spacing)[-2]:
        spacing[spacing.argmax()] = np.percentile(spacings[:, spacing.argmax()], 10)
    shapes = [[grid.shape[axis] for axis in _turn(grid, found.dims)[0]] for grid in grids]
    sizes = [_resampled(shape, own, spacing.tolist()) for shape, own in zip(shapes, spacings, strict=True)]
    window = _ct_window(found, trained) if _is_ct(root) else None
    return Space(found, tuple(spacing.tolist()), window), tuple(np.median(sizes, axis=0).round().astype(int).tolist())


def plan_levels(
    size: Sequence[int], spacing: Sequence[float], most_voxels: int, most_halvings: int
) -> tuple[Patch, list[list[int]], list[list[int]]]:
    """Gives the patch, and each level's strides and kernel.

    The patch is the median image, less what the memory needs. An axis is halved while it is long, unless it is coarse.
    """
    patch = list(size)
    while True:
        strides, kernels = _levels(patch, list(spacing), most_halvings)
        multiples = np.prod(strides, axis=0)
        whole = (np.ceil(np.divide(patch, multiples)) * multiples).astype(int)
        if whole.prod() <= most_voxels:
            return tuple(whole.tolist()), strides, kernels
        patch[np.argmax(np.multiply(patch, spacing))] -= 1


def _levels(sides: list[int], spacing: list[float], most_halvings: int) -> tuple[list[list[int]], list[list[int]]]:
    strides, kernels = [[1] * len(sides)], []
    while True:
        is_fine = [each < 2 * min(spacing) for each in spacing]
        kernels.append([3 if fine else 1 for fine in is_fine])
        stride = [2 if fine and side >= 2 * _LEAST_SIDE else 1 for fine, side in zip(is_fine, sides, strict=True)]
        if len(strides) > most_halvings or (max(stride) == 1 and len(strides) > 2):
            return strides, kernels
        strides.append(stride)
        sides = [math.ceil(side / step) for side, step in zip(sides, stride, strict=True)]
        spacing = [each * step for each, step in zip(spacing, stride, strict=True)]


def _resampled(shape: Sequence[int], own: Sequence[float], wanted: Sequence[float]) -> list[int]:
    return [max(1, round(side * before / after)) for side, before, after in zip(shape, own, wanted, strict=True)]


def _turn(grid: Grid, dims: int) -> tuple[list[int], list[int]]:
    """Gives the order in which the stored axes are taken, and which of those are then flipped."""
    if grid.affine is None or dims != 3:
        return list(range(dims)), []
    orientation = require("nibabel").orientations.io_orientation(grid.affine)
    order = np.argsort(orientation[:, 0]).tolist()
    return order, [place for place, axis in enumerate(order) if orientation[axis, 1] < 0]


def _upright(channels: Tensor, grid: Grid, dims: int) -> Tensor:
    order, flips = _turn(grid, dims)
    return channels.permute(0, *(1 + axis for axis in order)).flip([1 + axis for axis in flips])


def _spacing(grid: Grid, dims: int) -> list[float]:
    sizes = np.ones(dims) if grid.affine is None else np.linalg.norm(grid.affine[:3, :3], axis=0)
    return [float(sizes[axis]) for axis in _turn(grid, dims)[0]]


def _is_ct(root: Path) -> bool:
    if not (path := root / "dataset.json").is_file():
        return False
    try:
        about = json.loads(read_text(path))
        return {name.upper() for name in (about.get("modality") or about.get("channel_names") or {}).values()} == {"CT"}
    except (ValueError, AttributeError):
        raise InputError(f"{path} is not the Decathlon's JSON. Mend or remove it.") from None


def _ct_window(found: Masked, trained: Sequence[Pair]) -> tuple[float, ...]:
    """CT has absolute values, so all images are scaled alike, by the training images' foreground."""
    samples = []
    for pair in trained[:: len(trained) // _SAMPLED_IMAGES + 1]:
        image, mask = found.pair(*pair, scaled=False)
        samples.append((values := image[:, mask > 0].ravel())[:: len(values) // _SAMPLED_VOXELS + 1])
    if not len(values := np.concatenate(samples)):
        raise InputError(f"The masks beside {trained[0][0]} have too little foreground to scale CT by. Check them.")
    return *np.percentile(values, _CT_PERCENTILES).tolist(), float(values.mean()), float(values.std()) or 1
