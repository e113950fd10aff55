"""From files, folders and patterns to a list of files."""

import glob
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.table_formats import refuse_tables

PathLike = str | os.PathLike[str]


class Found(NamedTuple):
    path: Path
    root: Path  # the folder that was given, or the part of a pattern before its first wildcard


def is_hidden(name: str) -> bool:
    """Names that start with a dot or an underscore, which is the custom of Hadoop, Spark and Arrow."""
    return name.startswith((".", "_")) and name != ".." and "=" not in name


def find_files(
    places: Sequence[PathLike], wanted: Callable[[Path], bool], what: str, hidden: Callable[[str], bool] = is_hidden
) -> list[Found]:
    """The files in the order given, and those of one folder or pattern in the order of their paths.

    Folders are searched at any depth for `wanted` files, passing over `hidden` names.
    """
    found = []
    for place in places:
        path = expanded(place)
        if "://" in str(place):
            raise InputError("A URL cannot be read in place. Download or mount the data, and give its path.")
        try:
            if not (files := sorted(_expand(path, wanted, hidden, len(places) > 1), key=lambda each: each.path.parts)):
                problem = f"holds no {what}" if path.is_dir() else "does not exist"
                problem = f"matches no {what}" if glob.has_magic(str(path)) else problem
                raise InputError(f"{str(place)!r} {problem} (looked from {Path.cwd()}). Check the path.")
        except OSError as error:
            raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from None
        found += files
    seen: dict[Path, Path] = {}
    for each in found:
        if (first := seen.setdefault(each.path.resolve(), each.path)) is not each.path:
            raise InputError(f"{first} is given twice, the second time as {each.path}. Its rows would be repeated.")
    return found


def _expand(
    path: Path, wanted: Callable[[Path], bool], hidden: Callable[[str], bool], among_others: bool
) -> set[Found]:
    if path.is_file():
        return {Found(path.absolute(), path.absolute().parent)}
    if path.is_dir():
        root, matches, ending = path, [path], None
    else:
        root = Path(*itertools.takewhile(lambda part: not glob.has_magic(part), path.parts))
        matches = [Path(match) for match in glob.glob(str(path), recursive=True)]  # noqa: PTH207
        # A pattern that spells out an ending has said what it wants.
        ending = path.suffix if path.suffix and not glob.has_magic(path.suffix) else None
    visible = [match for match in matches if not any(map(hidden, match.relative_to(root).parts))]
    files = [file for match in visible for file in walk(match, hidden)]
    refuse_tables(files)
    while among_others and "=" in root.name:  # Of several partitions, each is named by its own folder.
        root = root.parent
    return {Found(file.absolute(), root.absolute()) for file in files if file.suffix == ending or wanted(file)}


def walk(path: Path, hidden: Callable[[str], bool]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in path.iterdir():
        if not hidden(entry.name):
            yield from walk(entry, hidden)
