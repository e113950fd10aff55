"""`RowRandom` on tensors. Torch has few operations on unsigned numbers, so the same bits are held as signed ones."""

import math
from typing import Any

import torch
from torch import Tensor

from rampup.loader.randomness import GOLDEN, MIXERS, RowRandom, Size


class DeviceRandom(RowRandom):
    """The `rng` of a transform on the device. It gives the host's draws, as tensors."""

    _rows: Any

    def integers(self, low: Any, high: Any = None, size: Size = None, dtype: Any = torch.int64) -> Any:
        low, high = (0, low) if high is None else (low, high)
        bits, width = self._bits(size), high - low
        return ((_shifted(bits, 1) % width * 2 + (bits & 1)) % width + low).to(dtype)

    def random(self, size: Size = None) -> Any:
        return _shifted(self._bits(size), 40).float() * 2**-24

    def uniform(self, low: float = 0.0, high: float = 1.0, size: Size = None) -> Any:
        return low + (high - low) * self.random(size)

    def normal(self, loc: float = 0.0, scale: float = 1.0, size: Size = None) -> Any:
        radius = torch.sqrt(-2 * torch.log1p(-self.random(size)))
        return loc + scale * radius * torch.cos(math.tau * self.random(size))

    def _bits(self, size: Size) -> Any:
        shape, draw_key = self._next_draw(size)
        per_row, rows = math.prod(shape[1:]), self._rows
        numbers = rows if per_row == 1 else rows[:, None] * per_row + torch.arange(per_row, device=rows.device)
        bits = numbers * _signed(GOLDEN) + _signed(draw_key)
        for shift, mixer in zip((30, 27), MIXERS, strict=True):
            bits = (bits ^ _shifted(bits, shift)) * _signed(mixer)
        return (bits ^ _shifted(bits, 31)).view(shape)


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _shifted(bits: Tensor, count: int) -> Tensor:
    """To the right, with zeros coming in."""
    return (bits >> count) & ((1 << 64 - count) - 1)
