"""Digests of a Python file and of the local modules that it imports, taken without running them."""

import ast
import hashlib
import importlib.util
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

_NOT_LOCAL = (Path(__file__).parents[1], Path(sysconfig.get_path("stdlib")))

# Members of a workload that take no part in training, and that users add once they have a model.
_AFTER_TRAINING = {"predict", "open_rows", "export_files", "margin", "data_label"}
_MAKERS = ("Workload", "from_keras", "from_lightning", "from_trainer")


def is_local(path: Path) -> bool:
    """Whether a file is the user's own, and not part of Python, rampup or an installed package."""
    installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return not installed and not any(map(path.is_relative_to, _NOT_LOCAL))


def module_digests(file: Path, more: Mapping[str, Path] | None = None) -> dict[str, str]:
    """By module name, and for `file` itself under "". Comments and layout do not count.

    Imports inside functions are followed too. `more` are modules that were loaded by other means.
    """
    digests: dict[str, str] = {}
    waiting = [*(more or {}).items(), ("", file)]
    while waiting:
        name, path = waiting.pop()
        if name in digests or (name and path == file):
            continue
        content = path.read_bytes()
        with suppress(SyntaxError, ValueError):  # Only running it can tell whether that matters.
            tree = _what_training_runs(ast.parse(content))
            content = ast.unparse(tree).encode()
            package = name if path.stem == "__init__" else name.rpartition(".")[0]
            for dots, imported in imports_in(tree):
                with suppress(ImportError):  # It reaches above its package.
                    waiting += _local_files(importlib.util.resolve_name("." * dots + imported, package), file.parent)
        digests[name] = hashlib.sha256(content).hexdigest()[:16]
    return dict(sorted(digests.items()))


def _what_training_runs(tree: ast.Module) -> ast.Module:
    """Takes out the block for `__main__`, the members that training never calls, and the functions only they use."""
    tree.body = [each for each in tree.body if not _is_main_block(each)]
    used_before = _names(tree)
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith(_MAKERS):
            call.keywords = [each for each in call.keywords if each.arg not in _AFTER_TRAINING]
    unused = used_before - _names(tree)
    tree.body = [each for each in tree.body if not (isinstance(each, ast.FunctionDef) and each.name in unused)]
    return tree


def _is_main_block(statement: ast.stmt) -> bool:
    if not isinstance(statement, ast.If) or statement.orelse:
        return False
    return ast.unparse(statement.test) == "__name__ == '__main__'"


def _names(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def imports_in(tree: ast.AST) -> Iterator[tuple[int, str]]:
    """The leading dots and the dotted name of each import, wherever it stands. The last part may be a member."""
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=names):
                yield from ((0, alias.name) for alias in names)
            case ast.ImportFrom(module=module, names=names, level=level):
                yield from ((level, f"{module}.{alias.name}" if module else alias.name) for alias in names)
            case ast.Call(func=function, args=[ast.Constant(value=str(name)), *_]):
                if ast.unparse(function).endswith(("import_module", "__import__")):
                    yield 0, name


def _local_files(dotted: str, beside: Path) -> Iterator[tuple[str, Path]]:
    """The names and files of the modules that importing `dotted` would run."""
    parts = dotted.split(".")
    for root in _roots(parts[0], beside):
        for depth in range(1, len(parts) + 1):
            stem = root.joinpath(*parts[:depth])
            for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
                if path.is_file():
                    yield ".".join(parts[:depth]), path


def _roots(top_level: str, beside: Path) -> list[Path]:
    """The local folders that hold a top-level module or package. A script's own folder comes first, as in Python."""
    if (beside / f"{top_level}.py").is_file() or (beside / top_level / "__init__.py").is_file():
        return [beside]
    try:
        found = importlib.util.find_spec(top_level)
    except (ImportError, ValueError):
        found = None
    if found is None:
        return [beside]
    places = found.submodule_search_locations or ([found.origin] if found.origin and found.has_location else [])
    return [Path(place).parent for place in places if is_local(Path(place))]
