"""What a step could depend on that lives in Python, where a CUDA graph would not see it change."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, type(None))
_DEPTH = 5  # references from a module or from the loss. These three are guesses, which bound the time of a look.
_MOST_ITEMS = 64
_MOST_ARRAY_BYTES = 4096
_LIBRARIES = ("torch", "numpy", "logging", "threading")  # Their own variables are not the workload's.


def python_state(roots: dict[str, Any], replayed: Collection[int]) -> dict[str, Any]:
    """By path, the plain values that the roots lead to, and where their tensors lie.

    A tensor that is changed in place counts as changed, unless its id is among the `replayed`.
    """
    found: dict[str, Any] = {}
    seen: dict[int, Any] = {}

    def visit(path: str, value: Any, depth: int) -> None:
        if isinstance(value, _PLAIN):
            found[path] = repr(value)
        elif isinstance(value, Tensor):
            version = None if id(value) in replayed or value.is_inference() else value._version
            found[path] = id(value) if value.layout != torch.strided else value.data_ptr(), value.requires_grad, version
        elif isinstance(value, np.ndarray):
            found[path] = value.tobytes() if value.nbytes <= _MOST_ARRAY_BYTES else id(value)
        elif id(value) not in seen and (depth or isinstance(value, nn.Module)):
            seen[id(value)] = value
            for name, member in _members(value):
                visit(f"{path}.{name}", member, _DEPTH if isinstance(value, nn.Module) else depth - 1)

    for name, root in roots.items():
        visit(name, root, _DEPTH)
    return found


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    return next((path for path in before | after if before.get(path) != after.get(path)), None)


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        own = {name: each for name, each in vars(value).items() if not name.endswith("hooks") or each}
        for kind in ("_modules", "_parameters", "_buffers"):
            own |= own.pop(kind, {})
        yield from own.items()
        yield "forward", type(value).forward
    elif isinstance(value, dict | list | tuple | set):
        yield "length", len(value)
        yield from islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ITEMS)
    elif isinstance(value, partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, MethodType):
        yield from {"self": value.__self__, "func": value.__func__}.items()
    elif isinstance(value, FunctionType):
        yield from _variables(value) if not _is_a_librarys(value) else ()
    elif isinstance(value, np.random.Generator):
        yield "state", repr(value.bit_generator.state)
    elif not isinstance(value, ModuleType | type) and not _is_a_librarys(type(value)):
        yield from islice(getattr(value, "__dict__", {}).items(), _MOST_ITEMS)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        yield name, cell.cell_contents if cell != CellType() else None
    yield from ((name, function.__globals__[name]) for name in code.co_names if name in function.__globals__)
    yield "defaults", function.__defaults__


def _is_a_librarys(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES
