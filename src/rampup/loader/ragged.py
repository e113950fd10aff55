"""A column of lists, as two flat arrays."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from rampup.errors import InputError, unknown

Side = Literal["left", "right"]
Keep = Literal["first", "last"]


@dataclass(eq=False, slots=True)
class Ragged:
    """Rows of different lengths. Row i is `values[offsets[i]:offsets[i + 1]]`.

    Both are NumPy arrays or both are tensors, and the methods answer in the same kind, on the same device.
    """

    values: Any
    offsets: Any

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self[row] for row in range(len(self)))

    def __getitem__(self, rows: Any) -> Any:
        """One row's values; or for a slice, a mask or row numbers, a `Ragged` of those rows."""
        if isinstance(rows, slice) and rows.step is None:
            chosen = range(len(self))[rows]
            offsets = self.offsets[chosen.start : chosen.start + len(chosen) + 1]
            return Ragged(self.values[int(offsets[0]) : int(offsets[-1])], offsets - offsets[0])
        starts, lengths = self.offsets[:-1][rows], self.lengths[rows]
        return self._runs(starts, lengths) if starts.ndim else self.values[starts : starts + lengths]

    @property
    def lengths(self) -> Any:
        return self.offsets[1:] - self.offsets[:-1]

    def tolist(self) -> list[list[Any]]:
        return [row.tolist() for row in self]

    def to(self, device: Any, non_blocking: bool = False) -> "Ragged":
        """The tensors on another device."""
        parts = (self.values, self.offsets)
        return Ragged(*(part.to(device, non_blocking=non_blocking) if hasattr(part, "to") else part for part in parts))

    def truncated(self, length: int, *, keep: Keep = "first") -> "Ragged":
        """At most `length` values of each row: its first or its last."""
        if keep not in ("first", "last"):
            raise unknown("keep=", keep, ("first", "last"))
        lengths = self.lengths.clip(max=self._width(length))
        return self._runs(self.offsets[:-1] if keep == "first" else self.offsets[1:] - lengths, lengths)

    def padded(self, length: int | None = None, *, side: Side = "right", keep: Keep = "first", value: Any = 0) -> Any:
        """A dense array of `length` values a row, by default the longest row's. `value` is added on `side`."""
        mask, values = self.mask(length, side=side), self.truncated(self._width(length), keep=keep).values
        shape = (*mask.shape, *values.shape[1:])
        if isinstance(values, np.ndarray):
            dense, mask = np.full(shape, value, values.dtype), np.asarray(mask)
            dense = np.ma.asarray(dense) if np.ma.isMaskedArray(values) else dense
        else:
            dense = values.new_full(shape, value)
        dense[mask] = values
        return dense

    def mask(self, length: int | None = None, *, side: Side = "right") -> Any:
        """True where `padded` with the same arguments holds a real value."""
        if side not in ("left", "right"):
            raise unknown("side=", side, ("left", "right"))
        width = self._width(length)
        places, lengths = self._count_to(width), self.lengths[:, None]
        return places < lengths if side == "right" else places >= width - lengths

    def jagged(self) -> Any:
        """A nested tensor with the jagged layout, on the same memory."""
        import torch

        return torch.nested.nested_tensor_from_jagged(torch.as_tensor(self.values), torch.as_tensor(self.offsets))

    def sparse(self, length: int | None = None) -> Any:
        """`padded(length)` as a sparse COO tensor."""
        import torch

        mask = torch.as_tensor(self.mask(length))
        values = torch.as_tensor(self.truncated(mask.shape[1]).values)
        shape = (*mask.shape, *values.shape[1:])
        return torch.sparse_coo_tensor(mask.nonzero().T, values, shape, is_coalesced=True, check_invariants=False)

    def _width(self, length: int | None) -> int:
        if length is not None and length < 0:
            raise InputError(f"A row cannot have a length of {length}. Give 0 or more.")
        return length if length is not None else int(self.lengths.max()) if len(self) else 0

    def _count_to(self, count: int) -> Any:
        if isinstance(self.offsets, np.ndarray):
            return np.arange(count)
        import torch

        return torch.arange(count, device=self.offsets.device)

    def _runs(self, starts: Any, lengths: Any) -> "Ragged":
        offsets = self._count_to(len(lengths) + 1)
        offsets[1:] = lengths.cumsum(0)
        shifts = starts - offsets[:-1]
        places = shifts.repeat(lengths) if isinstance(shifts, np.ndarray) else shifts.repeat_interleave(lengths)
        places += self._count_to(len(places))
        return Ragged(self.values[np.asarray(places) if isinstance(self.values, np.ndarray) else places], offsets)
