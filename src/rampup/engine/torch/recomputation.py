"""`checkpoint_activations=true`: a model's blocks keep only their inputs, and run again in the backward pass."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.utils.checkpoint import checkpoint

from rampup.engine.torch.temporary_changes import replaced
from rampup.errors import InputError

_CONTAINERS = nn.Sequential | nn.ModuleList | nn.ModuleDict


def checkpoint_blocks(model: nn.Module) -> None:
    if not (found := list(blocks(model))):
        raise InputError(
            "checkpoint_activations finds no block: a member of a Sequential or ModuleList that has layers of its own. "
            "Leave it out, or call torch.utils.checkpoint in the model."
        )
    for block in found:
        if _has_its_own(block):
            own: Any = block
            own.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            block.forward = partial(_checkpointed, block, block.forward)


def blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost members of containers that have layers of their own. A single layer would save nothing."""
    if _has_its_own(module):
        yield module
        return
    for child in module.children():
        inner = list(blocks(child))
        has_layers = any(True for _ in child.children()) and any(True for _ in child.parameters())
        is_callable = not isinstance(child, nn.ModuleList | nn.ModuleDict | torch.jit.ScriptModule)
        is_a_stack = isinstance(child, nn.Sequential) and inner
        yield from (
            [child] if isinstance(module, _CONTAINERS) and has_layers and is_callable and not is_a_stack else inner
        )


def _has_its_own(module: nn.Module) -> bool:
    """Hugging Face's models do, and know to turn their caches off for it."""
    return bool(getattr(module, "supports_gradient_checkpointing", False))


def _checkpointed(block: nn.Module, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    options: dict[str, Any] = {} if torch.compiler.is_compiling() else {"context_fn": partial(_contexts, block)}
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False, **options)


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[None], AbstractContextManager[None]]:
    """For the first pass and the second. That one starts from the same buffers and draws, and changes neither."""
    buffers = [
        (module, name, buffer.detach().clone())
        for module in block.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not is_lazy(buffer)
    ]
    return nullcontext(), _as_before(buffers, (random.getstate(), np.random.get_state()))


@contextmanager
def _as_before(buffers: list[tuple[nn.Module, str, Tensor]], generators: tuple[Any, Any]) -> Iterator[None]:
    now = random.getstate(), np.random.get_state()
    _set_generators(*generators)
    try:
        with replaced(buffers):
            yield
    finally:
        _set_generators(*now)


def _set_generators(pythons: Any, numpys: Any) -> None:
    random.setstate(pythons)
    np.random.set_state(numpys)
