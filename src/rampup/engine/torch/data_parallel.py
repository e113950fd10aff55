"""`strategy=dp`: one process copies the model to every device in each step, and runs the copies in threads.

These are the steps of `nn.DataParallel`, which cannot be used itself: it cuts every tensor of a batch along its first
axis, which is wrong for ragged rows. Here each replica has a share of its own.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import replicate
from torch.utils._pytree import tree_leaves, tree_map_only

from rampup.engine.torch.objective import Objective
from rampup.errors import InputError
from rampup.loader.batch import Share, as_tensor, to_batch

_OF_EVERY_MODULE = {*vars(nn.Module()), "_former_parameters"}


class Replicas:
    """On a CPU the threads share the one model."""

    def __init__(self, objective: Objective, count: int, first: torch.device) -> None:
        self._objective, self._on_gpus = objective, first.type == "cuda"
        if self._on_gpus and count > torch.cuda.device_count():
            raise InputError(f"{count} devices need as many GPUs, and {torch.cuda.device_count()} can be seen.")
        if self._on_gpus:
            require_registered(objective.model)
        self.devices = [torch.device("cuda", number) if self._on_gpus else first for number in range(count)]
        self._threads = ThreadPoolExecutor(count, thread_name_prefix="rampup-replica")

    def loss(self, shares: Sequence[Share]) -> tuple[Tensor, Tensor | None]:
        """The total and the weight of all the shares, on the first device, where their gradients are added too."""
        devices = self.devices[: len(shares)]
        copies = replicate(self._objective, devices) if self._on_gpus else [self._objective] * len(shares)
        totals, weights = zip(*self._threads.map(self._one, copies, shares, devices), strict=True)
        return self._added(totals), None if weights[0] is None else self._added(weights)

    def _one(self, copy: Objective, share: Share, device: torch.device) -> tuple[Tensor, Tensor | None]:
        with torch.cuda.device(device) if self._on_gpus else nullcontext():
            if self._on_gpus:
                move_plain_tensors(copy, device)
            batch = to_batch(share, lambda leaf: _moved(leaf, device))
            return copy.loss(batch, len(share.rows))

    def _added(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.stack([part.to(self.devices[0]) for part in parts]).sum()


def move_plain_tensors(copy: nn.Module, device: torch.device) -> None:
    """`replicate` takes parameters and buffers along, and leaves other tensors on the first GPU."""
    for module in copy.modules():
        for name, value in _plain_members(module):
            if any(isinstance(leaf, Tensor) and not leaf.is_cpu for leaf in tree_leaves(value)):
                vars(module)[name] = tree_map_only(Tensor, lambda each: each if each.is_cpu else each.to(device), value)


def require_registered(model: nn.Module) -> None:
    """Refuses a part with weights that is no submodule, since `replicate` would not find it."""
    for path, module in model.named_modules():
        for name, value in _plain_members(module):
            if any(isinstance(leaf, nn.Module) and any(True for _ in leaf.parameters()) for leaf in tree_leaves(value)):
                member = f"{path}.{name}".lstrip(".")
                raise InputError(f"strategy=dp cannot copy {member}, which is no registered module. Use strategy=ddp.")


def _plain_members(module: nn.Module) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in vars(module).items() if name not in _OF_EVERY_MODULE]


def _moved(leaf: object, device: torch.device) -> object:
    leaf = as_tensor(leaf)
    return leaf.to(device) if hasattr(leaf, "to") else leaf
