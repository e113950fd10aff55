"""`strategy=fsdp`: each rank holds a slice of every weight, gradient and optimizer state.

The functions that take a tensor treat a plain one as held whole by every rank, so callers need not tell the two apart.
"""

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rampup.errors import InputError

_LEAST_BLOCK_PARAMETERS = 100_000  # A guess. Fewer are not worth a collective of their own.


def shard(root: nn.Module, device: torch.device) -> None:
    """Moves the model to the devices one block at a time. Whole blocks are gathered only while they compute."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    for name, parameter in root.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.ndim == 0:
            raise InputError(
                f"strategy=fsdp cannot shard the parameter {name.removeprefix('model.')!r}, which is lazy or has no "
                "axis. Give it a shape, such as (1,)."
            )
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for module in [*_blocks(root, _uses(root)), root]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    if reduce_unused := getattr(root, "set_reduce_scatter_unused_params", None):
        reduce_unused(True)  # Or ranks that used different parameters would add one's gradient to another's.


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(parameter) for _, parameter in module.named_parameters(remove_duplicate=False))


def _blocks(module: nn.Module, uses: Counter[int]) -> Iterator[nn.Module]:
    """The members of `ModuleList` and `Sequential`, inner ones first, that share no weight with anything else."""
    for child in module.children():
        inner = list(_blocks(child, uses))
        yield from inner
        is_container = isinstance(child, nn.ModuleList | nn.ModuleDict)
        listed = isinstance(module, nn.ModuleList | nn.Sequential) and not is_container
        taken = {id(parameter) for block in inner for parameter in block.parameters()}
        size = sum(parameter.numel() for parameter in child.parameters() if id(parameter) not in taken)
        if listed and size >= _LEAST_BLOCK_PARAMETERS and all(uses[each] == n for each, n in _uses(child).items()):
            yield child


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


def copied_like(tensor: Tensor, model: Any) -> Tensor:
    """A copy of a whole tensor, laid out as `model` is if they have one shape. Only this rank's slice is read."""
    if is_sharded(tensor) or not is_sharded(model) or tensor.shape != model.shape:
        return tensor.clone()
    from torch.distributed.tensor import DTensor

    rows = -(-len(tensor) // dist.get_world_size())
    own = tensor[dist.get_rank() * rows : (dist.get_rank() + 1) * rows].to(local(model).device, copy=True)
    return DTensor.from_local(own, model.device_mesh, model.placements, shape=model.shape, stride=model.stride())
