"""`strategy=fsdp`: each rank holds a slice of every weight, gradient and optimizer state."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from rampup.engine.torch import slices
from rampup.errors import InputError

_LEAST_BLOCK_PARAMETERS = 100_000  # A guess. Fewer are not worth a collective of their own.


def shard(root: nn.Module, device: torch.device, own_rows: dict[nn.Parameter, Tensor]) -> None:
    """Moves the model to the devices one block at a time. Whole blocks are gathered only while they compute.

    `own_rows` has this rank's values of the weights that are on the meta device, and is emptied.
    """
    from torch.distributed.fsdp import fully_shard

    tables = {parameter for parameter in root.parameters() if _is_table(parameter)}
    for name, parameter in root.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter) or parameter.ndim == 0:
            raise InputError(
                f"strategy=fsdp cannot shard the parameter {name.removeprefix('model.')!r}, which is lazy or has no "
                "axis. Give it a shape, such as (1,)."
            )
    _make_contiguous(root)
    by_name = {name: own_rows.pop(parameter) for name, parameter in root.named_parameters() if parameter.is_meta}
    for module in [*_blocks(root, _uses(root)), root]:
        fully_shard(module, mesh=slices.mesh(device.type), reshard_after_forward=True, ignored_params=tables)
    sharded: Any = root
    sharded.set_reduce_scatter_unused_params(True)  # Or one parameter's gradient could be added to another's.
    if by_name:
        root._apply(lambda tensor: torch.empty_like(tensor, device=device) if tensor.is_meta else tensor)
    for name in list(by_name):
        slices.local(root.get_parameter(name)).detach().copy_(by_name.pop(name))


def _make_contiguous(root: nn.Module) -> None:
    """FSDP takes no other layout. A convolution with its channels last keeps its speed through its input's layout."""
    for module in root.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d) and not module.weight.is_contiguous():
            module.register_forward_pre_hook(_with_channels_last)
    for parameter in root.parameters():
        if not parameter.is_contiguous():
            parameter.data = parameter.data.contiguous()


def _with_channels_last(module: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not inputs or inputs[0].ndim != 4:
        return inputs
    return (inputs[0].contiguous(memory_format=torch.channels_last), *inputs[1:])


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
        size = sum(each.numel() for each in child.parameters() if id(each) not in taken and not _is_table(each))
        if listed and size >= _LEAST_BLOCK_PARAMETERS and all(uses[each] == n for each, n in _uses(child).items()):
            yield child


def _is_table(parameter: Tensor) -> bool:
    return slices.is_slice(parameter) and not slices.is_sharded(parameter)
