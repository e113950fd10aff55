"""Whether a command's Python code imports a package, found by reading it."""

import ast
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

from rampup.runs.modules import imports_in


def is_imported(package: str, command: Sequence[str]) -> bool:
    """Follows scripts, shell scripts, `-m`, `-c` and the user's own modules, but no library that they import."""
    reader = _Reader(package)
    reader.read_words([shutil.which(command[0]) or command[0], *command[1:]])
    return package in reader.packages


class _Reader:
    def __init__(self, wanted: str) -> None:
        self._wanted = wanted
        self.packages: set[str] = set()
        self._read: set[Path] = set()
        self._programs: set[str] = set()  # packages that the command starts, which may be installed
        given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
        self._folders = [Path(), *map(Path, given), *map(Path, sys.path)]

    def read_words(self, words: Sequence[str]) -> None:
        for before, word in pairwise(["", *words]):
            if before == "-m":
                self._programs.add(word.partition(".")[0])
                self._read_module(f"{word}.__main__")
            elif before == "-c":
                self._read_text(word, Path(), is_program=False)
            elif _is_script(Path(word)):
                self._folders.insert(0, Path(word).resolve().parent)
                self._read_file(Path(word))

    def _read_file(self, path: Path) -> None:
        if path.resolve() not in self._read:
            self._read.add(path.resolve())
            with suppress(OSError):
                # An installed command is a file without a suffix, which imports its package.
                self._read_text(path.read_text(errors="replace"), path.parent, is_program=not path.suffix)

    def _read_text(self, text: str, folder: Path, is_program: bool) -> None:
        try:
            tree = ast.parse(text)
        except (SyntaxError, ValueError):  # A shell's, or a newer Python's.
            self.packages.update(re.findall(r"^\s*(?:import|from) (\w+)", text, re.MULTILINE))
            self.read_words(re.findall(r"[\w./-]+", text))
            return
        for level, name in imports_in(tree):
            if level:
                self._read_below(folder.joinpath(*[".."] * (level - 1)), name)
                continue
            if is_program and name.partition(".")[0] not in sys.stdlib_module_names:
                self._programs.add(name.partition(".")[0])
            self._read_module(name)

    def _read_module(self, name: str) -> None:
        package = name.partition(".")[0]
        self.packages.add(package)
        if package == "rampup":  # If it is installed from a checkout, it would pass for the user's own.
            return
        for folder in list(self._folders):
            # An installed program may be large, so it is read only if what is wanted is installed beside it.
            if not _holds_libraries(folder) or (package in self._programs and (folder / self._wanted).is_dir()):
                self._read_below(folder, name)

    def _read_below(self, folder: Path, name: str) -> None:
        """The files that importing `name` from `folder` would run. Its last part may be a module's member."""
        for part in name.split("."):
            for path in (folder / f"{part}.py", folder / part / "__init__.py"):
                if os.access(path, os.R_OK):
                    self._read_file(path)
            folder /= part


def _is_script(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return path.suffix in (".py", ".sh") or file.read(2) == b"#!"
    return False


def _holds_libraries(folder: Path) -> bool:
    return folder.name in ("site-packages", "dist-packages") or folder.is_relative_to(sysconfig.get_path("stdlib"))
