"""From files, folders and patterns to a list of files."""

import glob
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rampup.buckets import Address, address_of, in_parallel, objects_at, root_of
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.loader.table_formats import refuse_tables, refuse_tables_in_a_bucket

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
    """As `find_in_place`, for a reader that needs the files on a disk."""
    for address in filter(None, map(address_of, places)):
        raise InputError(f"Only Parquet can be read in place from {address}. Copy the data to a disk.")
    return find_in_place(places, wanted, what, hidden)


def find_in_place(
    places: Sequence[PathLike], wanted: Callable[[Path], bool], what: str, hidden: Callable[[str], bool] = is_hidden
) -> list[Found]:
    """The files or objects in the order given, and those of one folder or pattern in the order of their paths.

    Folders are searched at any depth for `wanted` files, passing over `hidden` names.
    """
    found = []
    for place in places:
        path = address_of(place) or expanded(place)
        if "://" in str(place) and not isinstance(path, Address):
            raise InputError(
                "Of URLs, only s3:// and gs:// can be read. Download or mount the data, and give its path."
            )
        try:
            expand = _expand_in_a_bucket if isinstance(path, Address) else _expand
            if not (files := sorted(expand(path, wanted, hidden, len(places) > 1), key=lambda each: each.path.parts)):
                problem = f"holds no {what}" if path.is_dir() else "does not exist"
                problem = f"matches no {what}" if glob.has_magic(str(path)) else problem
                looked_from = "" if isinstance(path, Address) else f" (looked from {Path.cwd()})"
                raise InputError(f"{str(place)!r} {problem}{looked_from}. Check the path.")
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
        ending = _ending_of(path)
    visible = [match for match in matches if not any(map(hidden, match.relative_to(root).parts))]
    files = [file for match in visible for file in walk(match, hidden)]
    refuse_tables(files)
    root = _naming_root(root, among_others).absolute()
    return {Found(file.absolute(), root) for file in files if file.suffix == ending or wanted(file)}


def _expand_in_a_bucket(
    path: Path, wanted: Callable[[Path], bool], hidden: Callable[[str], bool], among_others: bool
) -> set[Found]:
    root, objects = root_of(Address(path)), [each.address for each in objects_at(Address(path))]
    if objects == [path]:
        return {Found(path, path.parent)}
    files = [file for file in objects if not any(map(hidden, file.parts[len(root.parts) :]))]
    refuse_tables_in_a_bucket(root, objects)
    ending, named_from = None if root == path else _ending_of(path), _naming_root(root, among_others)
    are_wanted = in_parallel(lambda file: file.suffix == ending or wanted(file), files)
    return {Found(file, named_from) for file in itertools.compress(files, are_wanted)}


def _ending_of(pattern: Path) -> str | None:
    """A pattern that spells out an ending has said what it wants."""
    return pattern.suffix if pattern.suffix and not glob.has_magic(pattern.suffix) else None


def _naming_root(root: Path, among_others: bool) -> Path:
    """Of several partitions, each is named by its own folder."""
    while among_others and "=" in root.name:
        root = root.parent
    return root


def walk(path: Path, hidden: Callable[[str], bool]) -> Iterator[Path]:
    if not path.is_dir():
        yield path
        return
    for entry in path.iterdir():
        if not hidden(entry.name):
            yield from walk(entry, hidden)
