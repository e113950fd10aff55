"""The configuration files that a workload reads while it is loaded."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from rampup.readers.cache import files_digest
from rampup.runs.modules import is_local

_ENDINGS = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin")

Opened = dict[Path, bool]  # whether each file was only read
_watching: dict[int, Opened] = {}  # by thread, since the watchdog reads files meanwhile


@contextmanager
def watching_files() -> Iterator[Opened]:
    """Gives the configuration files that this thread opens meanwhile."""
    _add_hook()
    try:
        yield _watching.setdefault(threading.get_ident(), {})
    finally:
        del _watching[threading.get_ident()]


def configuration_digests(opened: Opened, workload_file: Path) -> dict[str, str]:
    """By file name, for those in the workload's folder or the working one. What loading writes is its cache or log."""
    roots = (workload_file.parent, Path.cwd())
    read = [path for path, only_read in opened.items() if only_read and is_local(path) and path.is_file()]
    own = [path for path in read if any(_is_visible_in(root, path) for root in roots)]
    return {path.name: files_digest([each for each in own if each.name == path.name])[:16] for path in own}


def _is_visible_in(root: Path, path: Path) -> bool:
    return path.is_relative_to(root) and not any(part.startswith(".") for part in path.relative_to(root).parts)


@cache
def _add_hook() -> None:
    """Python cannot remove a hook, so there is only ever one."""
    sys.addaudithook(_note_opening)


def _note_opening(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and threading.get_ident() in _watching and str(arguments[0]).endswith(_ENDINGS):
        path, opened = Path(os.path.abspath(arguments[0])), _watching[threading.get_ident()]  # noqa: PTH100
        opened[path] = opened.get(path, True) and arguments[2] & os.O_ACCMODE == os.O_RDONLY
