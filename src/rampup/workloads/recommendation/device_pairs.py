"""Drawing users' unseen items on a device."""

import numpy as np
import torch
from torch import Tensor

from rampup.loader.randomness import RowRandom
from rampup.readers.pairs import Pairs


class DevicePairs:
    """Gives the draws of `Pairs`. It finds the substitutes by a binary search, which needs no word from the host."""

    def __init__(self, pairs: Pairs, item_count: int, device: torch.device) -> None:
        unseen, entries = pairs.as_arrays()
        self._item_count, self._value_bits = item_count, item_count.bit_length()
        self._unseen = torch.as_tensor(unseen, device=device)
        self._entries = torch.as_tensor(np.append(entries, np.iinfo(np.int64).max), device=device).sort().values

    def draw_absent(self, users: Tensor, rng: RowRandom) -> Tensor:
        items = torch.as_tensor(rng.integers(self._unseen[users]))
        keys = users * self._item_count + items
        entries = self._entries[torch.searchsorted(self._entries, keys << self._value_bits)]
        return torch.where(entries >> self._value_bits == keys, entries & (2**self._value_bits - 1), items)
