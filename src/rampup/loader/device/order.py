"""An epoch's order of rows, computed on a device."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rampup.loader.order import HASH_FACTORS, Cipher, Span

_LOW_32_BITS = 0xFFFFFFFF


def sent(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies it without waiting for the device's queue."""
    tensor = torch.from_numpy(array)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class DeviceCipher:
    """Gives the rows of a `Cipher`. Its cycle walk would need the host, so the end of every walk is looked up."""

    def __init__(self, cipher: Cipher, device: torch.device) -> None:
        self._cipher, self._device = cipher, device
        self._landings = sent(np.append(cipher.landings(), 0), device)

    def rows(self, spans: Sequence[Span]) -> Tensor:
        """Those of the spans, end to end."""
        lengths = np.array([span.stop - span.start for span in spans])
        shifts = np.array([span.stop for span in spans]) - lengths.cumsum()
        total = int(lengths.sum())
        by_row = sent(shifts, self._device).repeat_interleave(sent(lengths, self._device), output_size=total)
        rows = self._enciphered(torch.arange(total, device=self._device) + by_row)
        beyond = rows - self._cipher.count
        return torch.where(beyond < 0, rows, self._landings[beyond.clamp(min=0)])

    def _enciphered(self, numbers: Tensor) -> Tensor:
        low_bits, highs = self._cipher.low_bits, self._cipher.highs
        high, low = numbers >> low_bits, numbers & (1 << low_bits) - 1
        for round_key in self._cipher.round_keys:
            shift = (_hash32(low, round_key >> 32) >> highs.bit_length()) * highs >> (32 - highs.bit_length())
            high = (high + shift) % highs
            low = low ^ _hash32(high, round_key & _LOW_32_BITS) >> (32 - low_bits)
        return high << low_bits | low


def _hash32(values: Tensor, key: int) -> Tensor:
    bits = (values ^ key) * HASH_FACTORS[0] & _LOW_32_BITS
    return (bits ^ bits >> 15) * HASH_FACTORS[1] & _LOW_32_BITS
