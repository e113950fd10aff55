"""Faster ways to do on a CPU what a model already asks for. The model's code stays as it is."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from rampup.engine.torch import packed_lstm
from rampup.engine.torch.scalar_tracing.torch_losses import all_keywords

# Below these sizes, PyTorch's own kernels are as fast.
_FEW_IDS = 1024
_FEW_ELEMENTS = 4096


class CpuKernels(TorchFunctionMode):
    """While active, dense embedding look-ups get a faster gradient, dropout faster bits, and packed LSTMs oneDNN."""

    def __init__(self, lookups: bool = True, dropout: bool = True, lstm: bool = True) -> None:
        super().__init__()
        self._lookups, self._dropout, self._lstm = lookups, dropout, lstm
        self._groups: dict[tuple[int, int, int], _Groups] = {}

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = all_keywords(func, kwargs)
        if func is F.embedding and self._lookups and not _will_be_recomputed():
            func = self._embedding
        elif func is F.dropout and self._dropout and not _will_be_recomputed():
            func = _dropout
        elif func is torch.lstm and self._lstm and not kwargs and not _will_be_recomputed():
            func = packed_lstm.lstm
        return func(*args, **kwargs)

    def _embedding(self, ids: Tensor, table: Tensor, padding_idx: int | None = None, **options: Any) -> Any:
        plain = options["max_norm"] is None and not options["sparse"] and not options["scale_grad_by_freq"]
        if not plain or not table.requires_grad or ids.is_nested or ids.numel() < _FEW_IDS or table.ndim != 2:
            return F.embedding(ids, table, padding_idx, **options)
        groups = self._groups.setdefault((id(ids), ids._version, len(table)), _Groups(ids, len(table)))
        return _Lookup.apply(table, groups, padding_idx)


def _will_be_recomputed() -> bool:
    """Whether activation checkpointing may repeat this forward pass in the backward one, without these kernels."""
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("in use"):
            return not torch.is_grad_enabled()
    except RuntimeError:
        return True


def _dropout(values: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """PyTorch draws a whole number for each element, on one thread. Here 16 bits decide, so `p` is exact to 1e-5."""
    usual = training and 0 < p < 0.999 and not values.is_nested and values.numel() >= _FEW_ELEMENTS
    if not usual or is_in_torch_dispatch_mode():  # `check` makes torch's draws constant, and would miss these.
        return F.dropout(values, p, training, inplace)
    words = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-values.numel() // 4))
    kept = words.view(np.uint16)[: values.numel()] >= round(p * 2**16)
    mask = torch.from_numpy(kept.view(np.uint8)).view(values.shape).to(values.dtype).div_(1 - p)
    return values.mul_(mask) if inplace else values * mask


@dataclass
class _Groups:
    """Where each of a table's rows occurs among `ids`. Tables that are read by the same ids share one sort."""

    ids: Tensor
    table_rows: int

    @cached_property
    def order_and_offsets(self) -> tuple[Tensor, Tensor]:
        ids = self.ids.numpy().ravel()
        offsets = np.zeros(self.table_rows + 1, dtype=np.int64)
        np.bincount(ids, minlength=self.table_rows).cumsum(out=offsets[1:])
        return torch.from_numpy(_argsort(ids, self.table_rows)), torch.from_numpy(offsets)


class _Lookup(torch.autograd.Function):
    """PyTorch adds the gradient to the table one row at a time. Sorting the ids turns that into one pass."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, groups: _Groups, padding_idx: int | None) -> Tensor:
        ctx.save_for_backward(groups.ids)  # So that autograd objects if they are changed in place.
        ctx.groups, ctx.padding_idx = groups, padding_idx
        return F.embedding(groups.ids, table).detach()  # Not a view, which the model could not change in place.

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        summed = _sum_runs(gradient.reshape(ctx.saved_tensors[0].numel(), -1), *ctx.groups.order_and_offsets)
        if ctx.padding_idx is not None:
            summed[ctx.padding_idx] = 0
        return summed, None, None


def coalesce(gradient: Tensor) -> Tensor:
    """`gradient.coalesce()` for a table's sparse gradient, by the same sort."""
    if not gradient.is_cpu or gradient.is_coalesced() or gradient._nnz() < _FEW_IDS:
        return gradient.coalesce()
    order = _argsort(gradient._indices()[0].numpy(), len(gradient))
    ids = gradient._indices()[0].numpy()[order]
    offsets = np.flatnonzero(np.concatenate([[True], ids[1:] != ids[:-1], [True]]))
    summed = _sum_runs(gradient._values(), torch.from_numpy(order), torch.from_numpy(offsets))
    rows = torch.from_numpy(ids[None, offsets[:-1]])
    return torch.sparse_coo_tensor(rows, summed, gradient.shape, is_coalesced=True, check_invariants=False)


def _argsort(ids: NDArray[Any], limit: int) -> NDArray[np.int64]:
    """A stable argsort. It takes 16 bits of the ids at a time, because for those NumPy has a radix sort."""
    order = ids.astype(np.uint16).argsort(kind="stable")
    for shift in range(16, (limit - 1).bit_length(), 16):
        order = order.take((ids >> shift).astype(np.uint16).take(order).argsort(kind="stable"))
    return order


def _sum_runs(values: Tensor, order: Tensor, offsets: Tensor) -> Tensor:
    """Row k is the sum of `values[order]` from `offsets[k]` up to `offsets[k + 1]`."""
    return F.embedding_bag(order, values.contiguous(), offsets, mode="sum", include_last_offset=True)
