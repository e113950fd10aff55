"""Tensors of which each rank holds some rows, as FSDP's weights and sharded tables are.

The functions treat a plain tensor as held whole by every rank, so callers need not tell the two apart.
"""

import sys
from functools import lru_cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_WHOLE_ROWS = "_rows_on_all_ranks"


def own_rows(count: int, rank: int | None = None) -> range:
    """Gives a rank's part of so many rows, cut as `torch.chunk` does. The last ranks may have none."""
    rank, each = dist.get_rank() if rank is None else rank, -(-count // dist.get_world_size())
    return range(min(count, rank * each), min(count, (rank + 1) * each))


def mesh(device_type: str) -> Any:
    return _mesh(dist.group.WORLD, device_type)


@lru_cache(maxsize=2)
def _mesh(group: Any, device_type: str) -> Any:
    from torch.distributed.device_mesh import DeviceMesh

    return DeviceMesh.from_group(group, device_type)


def is_sharded(value: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(value, module.DTensor)


def local(tensor: Any) -> Tensor:
    """This rank's slice, on the same memory."""
    own: Tensor = tensor._local_tensor if is_sharded(tensor) else tensor
    return own


def whole(tensor: Any) -> Tensor:
    """Gathers the ranks' slices. All ranks must call this together."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def as_sharded(own: Tensor, rows: int) -> Tensor:
    """The tensor of so many rows of which `own` is this rank's slice, on the same memory."""
    from torch.distributed.tensor import DTensor, Shard

    form = torch.empty((rows, *own.shape[1:]), device="meta")
    return DTensor.from_local(own.detach(), mesh(own.device.type), [Shard(0)], shape=form.shape, stride=form.stride())


def laid_out_like(tensor: Tensor, model: Any) -> Tensor:
    """Shards it if `model` is sharded and has its shape, and otherwise makes it whole. It copies only if it must."""
    if not is_sharded(model) or tensor.shape != model.shape:
        return whole(tensor)
    rows = own_rows(len(tensor))
    own = local(tensor) if is_sharded(tensor) else tensor[rows.start : rows.stop]
    return as_sharded(own.to(local(model).device), len(tensor))


def copied_to_host(tensor: Tensor) -> Tensor:
    """A sharded tensor stays so."""
    own = local(tensor.detach()).to("cpu", copy=True)
    return as_sharded(own, len(tensor)) if is_sharded(tensor) else own


def mark_as_slice(parameter: Tensor, rows: int) -> None:
    """Notes that a plain parameter is a slice of so many rows."""
    setattr(parameter, _WHOLE_ROWS, rows)


def is_slice(parameter: Tensor) -> bool:
    return is_sharded(parameter) or hasattr(parameter, _WHOLE_ROWS)


def revealed(tensor: Any, parameter: Tensor) -> Any:
    """Shows a marked parameter, or optimizer state of its shape, as the sharded tensor that it is."""
    is_alike = isinstance(tensor, Tensor) and tensor.shape == parameter.shape
    return (
        as_sharded(tensor, getattr(parameter, _WHOLE_ROWS)) if is_alike and hasattr(parameter, _WHOLE_ROWS) else tensor
    )
