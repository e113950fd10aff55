"""Changes to a model, or to torch, that last only for a while."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def replaced(changes: Iterable[tuple[object, str, object]]) -> Iterator[None]:
    """Sets each owner's attribute of that name to that value, and puts the old ones back afterwards."""
    before = []
    try:
        for owner, name, value in changes:
            before.append((owner, name, getattr(owner, name)))
            setattr(owner, name, value)
        yield
    finally:
        for owner, name, value in reversed(before):
            setattr(owner, name, value)


@contextmanager
def untouched(model: nn.Module) -> Iterator[None]:
    """Afterwards each module has the attributes, buffers and weights that it had."""
    attributes = [(module, type(module), dict(vars(module))) for module in model.modules()]
    values = [value for _, _, each in attributes for value in each.values()]
    contents = [(value, copy.copy(value)) for value in values if isinstance(value, dict | list | set)]
    tensors = [*model.parameters(), *model.buffers(), *(value for value in values if isinstance(value, Tensor))]
    numbers = [(tensor, tensor.detach().to("cpu", copy=True)) for tensor in tensors if _is_plain(tensor)]
    try:
        yield
    finally:
        for module, kind, before in attributes:
            module.__class__ = kind  # A lazy module changes it in its first call.
            _refill(vars(module), before)
        for container, content in contents:
            _refill(container, content)
        for tensor, saved in numbers:
            if not torch.equal(tensor.detach().cpu(), saved):
                tensor.data = saved.to(tensor.device)


def _is_plain(tensor: Tensor) -> bool:
    """Whether its numbers can be copied and compared: not if it is lazy, sparse or quantized."""
    return type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided and not tensor.is_meta


def _refill(container: Any, content: Any) -> None:
    if isinstance(container, list):
        container[:] = content
    elif type(container).__module__ in ("builtins", "collections"):  # Others may refuse changes.
        container.clear()
        container.update(content)
