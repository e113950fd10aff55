"""Batches of sequences that are padded to their longest, on which the padding has no effect."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rampup.workloads.catalogue import Batch


def padded_batch(rows: Sequence[dict[str, Any]]) -> Batch:
    """Pads each tensor along its last axis. Its lengths are `NAME_lengths`, and as plain numbers `NAME_counts`."""
    batch: Batch = {}
    for name, first in rows[0].items():
        column = [row[name] for row in rows]
        if isinstance(first, Tensor):
            counts = batch[f"{name}_counts"] = [each.shape[-1] for each in column]
            batch[f"{name}_lengths"] = torch.tensor(counts)
            batch[name] = torch.stack([F.pad(each, (0, max(counts) - each.shape[-1])) for each in column])
        else:
            batch[name] = column
    return batch


def mask_of(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


class Frames(NamedTuple):
    """Which frames of a batch of rows x channels x time are real."""

    mask: Tensor  # rows x 1 x time
    places: Tensor | None  # among all rows' frames, if batch norm needs them

    @classmethod
    def of(cls, lengths: Tensor, width: int, training: bool, count: int | None = None) -> "Frames":
        """`count` is the sum of the lengths. If it is given, the device is not waited for."""
        mask = mask_of(lengths, width)
        if not training:
            return cls(mask[:, None], None)
        places = mask.flatten().nonzero() if count is None else mask.flatten().nonzero_static(size=count)
        return cls(mask[:, None], places[:, 0])

    def normalised(self, norm: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        """Applies a batch norm whose statistics are of the real frames alone, and leaves zeros in the others."""
        if self.places is None:
            return norm(values) * self.mask
        flat = values.mT.flatten(0, 1)
        real = norm(flat.index_select(0, self.places))
        return real.new_zeros(flat.shape).index_copy_(0, self.places, real).view(len(values), -1, flat.shape[1]).mT
