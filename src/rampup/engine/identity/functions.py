"""A digest of the code that a workload's members reach, for a workload that is an object and has no file of its own.

The script or notebook around it also holds the calls of rampup, which differ between a run and its resume.
"""

import ast
import dis
import inspect
import os
import textwrap
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from functools import cached_property, partial
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from rampup.digests import digest
from rampup.loader.data_loaders import is_data_loader
from rampup.runs.modules import is_local
from rampup.secrets import is_secret
from rampup.workload import Workload

_TRAINED_WITH = (
    *("model", "loss", "metrics", "optimizer", "schedule", "collate", "transform", "train", "valid", "test"),
    *("evaluate", "before_step", "after_step", "after_validation"),
)
_NAMESPACES = (Namespace, SimpleNamespace)
_CHANGING_METHODS = {"append", "extend", "add", "update", "setdefault", "pop", "insert", "clear", "remove", "fill"}
_WRITING_CALLS = {"write", "write_text", "write_bytes", "touch", "save", "savez", "savez_compressed", "dump", "imwrite"}


def functions_digest(workload: Workload) -> str:
    seen: dict[int, object] = {}
    parts = [part for member in _TRAINED_WITH for part in _described(getattr(workload, member), seen)]
    return digest(parts, 16)


def captured(function: FunctionType) -> dict[str, Any]:
    """By name, the globals and the closure's variables that a function reads and does not change."""
    read = [each.argval for each in _instructions(function) if each.opname == "LOAD_GLOBAL"]
    found = {name: function.__globals__[name] for name in read if name in function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable is not set yet.
            found[name] = cell.cell_contents
    changed = changed_by(function)
    return {name: value for name, value in found.items() if name not in changed}


def names_in(code: CodeType) -> list[str]:
    """The globals and attributes that some code names, with those of the functions inside it."""
    return list(dict.fromkeys(name for each in _with_inner(code) for name in each.co_names))


def changed_by(function: FunctionType) -> set[str]:
    """What a function assigns or fills, such as counters and caches: variables as "name", and attributes as ".name"."""
    prefixes = {"STORE_GLOBAL": "", "STORE_DEREF": "", "STORE_ATTR": "."}
    changed = {prefixes[each.opname] + each.argval for each in _instructions(function) if each.opname in prefixes}
    with suppress(OSError, SyntaxError):  # Code that was typed at a prompt has no source.
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        for node in nodes:
            is_filled = isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)
            if isinstance(node, ast.Subscript | ast.Attribute) and (is_filled or _changes_its_object(node)):
                changed.add(_name_of(node.value))
        for node in nodes:  # as in `cache = self.cache`
            if isinstance(node, ast.Assign) and _name_of(node.targets[0]) in changed - {""}:
                changed.add(_name_of(node.value))
    return changed


def writes_files(function: FunctionType) -> bool:
    return is_users(function) and not _WRITING_CALLS.isdisjoint(names_in(function.__code__))


def function_of(member: object) -> FunctionType | None:
    """The Python function behind a class's method or property, if there is one."""
    if isinstance(member, staticmethod | classmethod):
        member = member.__func__
    elif isinstance(member, property):
        member = member.fget
    elif isinstance(member, cached_property):
        member = member.func
    elif hasattr(type(member), "cache_info"):  # `functools.cache`
        member = getattr(member, "__wrapped__", None)
    return member if isinstance(member, FunctionType) else None


def is_users(function: FunctionType) -> bool:
    filename = function.__code__.co_filename
    return not filename.startswith("<frozen") and is_local(Path(filename))


def _changes_its_object(node: ast.expr) -> bool:
    if not isinstance(node, ast.Attribute):
        return False
    return node.attr in _CHANGING_METHODS or (node.attr.endswith("_") and not node.attr.endswith("__"))


def _name_of(node: ast.expr) -> str:
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _instructions(function: FunctionType) -> list[dis.Instruction]:
    return [each for code in _with_inner(function.__code__) for each in dis.get_instructions(code)]


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


def _described(thing: Any, seen: dict[int, object]) -> Iterator[object]:
    if id(thing) in seen:
        return
    seen[id(thing)] = thing
    if isinstance(thing, FunctionType):
        yield from _function(thing, seen)
    elif isinstance(thing, partial):
        yield from _described(thing.func, seen)
        yield from _arguments([*thing.args, *thing.keywords.values()], seen)
    elif is_data_loader(thing):
        yield from _arguments([getattr(thing, name) for name in ("dataset", "sampler", "collate_fn")], seen)
    elif isinstance(thing, MethodType):
        yield from _described(thing.__func__, seen)
        yield from _described(thing.__self__, seen)
    elif isinstance(thing, type):
        for member in [member for kind in thing.__mro__ for member in vars(kind).values()]:
            function = function_of(member)
            if function and is_users(function_of(inspect.unwrap(function)) or function):
                yield from _described(function, seen)
    else:
        yield from _described(type(thing), seen)


def _function(function: FunctionType, seen: dict[int, object]) -> Iterator[object]:
    if not is_users(function):  # A library's wrapper, such as a decorator, may hold the user's function.
        for cell in function.__closure__ or ():
            with suppress(ValueError):
                if isinstance(cell.cell_contents, FunctionType | partial):
                    yield from _described(cell.cell_contents, seen)
        return
    for code in _with_inner(function.__code__):
        yield code.co_code, code.co_names, [each for each in code.co_consts if _is_plain(each)]
    yield from _arguments([*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()], seen)
    for name, value in _with_settings(captured(function), function):
        # Whole numbers and switches are left out: scripts count and flip those between two calls.
        if isinstance(value, float | str) and _is_plain(value) and not is_secret(name, value) and name != "__name__":
            yield name, value
        elif isinstance(value, ModuleType):
            yield from _members(value, names_in(function.__code__), seen)
        else:
            yield from _described(value, seen)


def _with_settings(variables: dict[str, Any], function: FunctionType) -> Iterator[tuple[str, Any]]:
    """Each variable, and of a dict or a namespace among them the entries that the function names."""
    texts = [each for code in _with_inner(function.__code__) for each in code.co_consts if isinstance(each, str)]
    changed = changed_by(function)
    named = [name for name in (*texts, *names_in(function.__code__)) if f".{name}" not in changed]
    for name, value in variables.items():
        yield name, value
        entries = getattr(value, "__dict__", {}) if is_dataclass(value) or isinstance(value, _NAMESPACES) else value
        if isinstance(entries, dict):
            yield from ((key, entries[key]) for key in named if key in entries)


def _members(module: ModuleType, names: list[str], seen: dict[int, object]) -> Iterator[object]:
    file = vars(module).get("__file__")
    if file and is_local(Path(file)):
        yield from _arguments([vars(module)[name] for name in names if name in vars(module)], seen)


def _arguments(values: list[Any], seen: dict[int, object]) -> Iterator[object]:
    for value in values:
        if _is_plain(value):
            yield value
        else:
            yield from _described(value, seen)


def _is_plain(value: object) -> bool:
    """Whether it is a number, text that is no path, or a tuple of those."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return os.sep not in value if isinstance(value, str) else isinstance(value, bool | int | float)
