"""What a step could depend on that lives in Python, where a CUDA graph would not see it change."""

import io
import random
from collections import deque
from collections.abc import Collection, Iterator
from functools import partial
from itertools import islice
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_PLAIN = (bool, int, float, complex, str, bytes, np.generic, torch.dtype, torch.device, type(None))
_DEPTH = 5  # references from a module or from the loss. These three are guesses, which bound the time of a look.
_MOST_ITEMS = 1024
_MOST_ARRAY_BYTES = 4096
# Their own variables are not the workload's.
_LIBRARIES = (
    "torch",
    "numpy",
    "logging",
    "threading",
    "builtins",
    "random",
)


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
        elif (position := _position(value)) is not None:
            found[path] = position
        elif id(value) not in seen and (depth or isinstance(value, nn.Module)):
            seen[id(value)] = value
            for name, member in _members(value):
                visit(f"{path}.{name}", member, _DEPTH if isinstance(value, nn.Module) else depth - 1)

    for name, root in roots.items():
        visit(name, root, _DEPTH)
    return found


def first_change(before: dict[str, Any], after: dict[str, Any]) -> str | None:
    return next((path for path in before | after if before.get(path) != after.get(path)), None)


def _position(value: Any) -> object:
    """Of a generator of random numbers, or of an iterator. One that does not show it always counts as moved."""
    if isinstance(value, np.random.Generator):
        return repr(value.bit_generator.state)
    if isinstance(value, np.random.RandomState):
        _, words, *place = value.get_state()
        return np.asarray(words).tobytes(), place
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, torch.Generator):
        return value.get_state().numpy().tobytes()
    return object() if isinstance(value, Iterator) and not isinstance(value, io.IOBase) else None


def _members(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, nn.Module):
        own = {name: each for name, each in vars(value).items() if not name.endswith("hooks") or each}
        for kind in ("_modules", "_parameters", "_buffers"):
            own |= own.pop(kind, {})
        yield from own.items()
        yield "class", type(value)
    elif isinstance(value, dict | list | tuple | set | deque):
        yield "length", len(value)
        yield from islice(value.items() if isinstance(value, dict) else enumerate(value), _MOST_ITEMS)
    elif isinstance(value, partial):
        yield from {"func": value.func, "args": value.args, **value.keywords}.items()
    elif isinstance(value, MethodType):
        yield from {"self": value.__self__, "func": value.__func__}.items()
    elif isinstance(value, FunctionType):
        yield from _variables(value) if not _is_a_librarys(value) else ()
    elif isinstance(value, type):
        for base in value.__mro__:
            own = {} if _is_a_librarys(base) else dict(vars(base))
            yield from ((name, each) for name, each in own.items() if name == "__call__" or not name.startswith("__"))
    elif isinstance(value, SimpleNamespace) or not (isinstance(value, ModuleType) or _is_a_librarys(type(value))):
        yield from islice(getattr(value, "__dict__", {}).items(), _MOST_ITEMS)
        yield "class", type(value)


def _variables(function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Of a Python module that it names, it takes the variables that it names too, as in `config.step`."""
    names, known = _names_in(function.__code__), function.__globals__
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    variables = {name: known[name] for name in names if name in known}
    variables |= {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    for name, value in variables.items():
        yield name, value
        if isinstance(value, ModuleType) and value.__name__.partition(".")[0] not in _LIBRARIES:
            yield from ((f"{name}.{each}", vars(value)[each]) for each in names if each in vars(value))
    yield "defaults", function.__defaults__


def _names_in(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names_in(each))]


def _is_a_librarys(thing: Any) -> bool:
    return str(getattr(thing, "__module__", "")).partition(".")[0] in _LIBRARIES
