"""The one folder for fetched and prepared data."""

import hashlib
import math
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

from platformdirs import user_cache_path

from rampup.digests import digest
from rampup.disk import expanded, making
from rampup.errors import InputError, RunError

SEAL = ".digest"  # of an entry's other files

_REMEMBERED_FROM_BYTES, _REMEMBERED_FROM_FILES = 2**26, 1000  # Less is read in under a tenth of a second.
_MOST_READ_BYTES = 2**36  # Five minutes at the 200 MB/s of a slow shared disk


def cache_folders() -> list[Path]:
    own = user_cache_path("rampup")
    return [expanded(root).absolute() for root in (os.environ.get("RAMPUP_DATA"), own) if root]


def cached(*parts: str) -> Path:
    """Where an entry is, or is to be made."""
    places = (root.joinpath(*parts) for root in cache_folders())
    return next((place for place in places if os.access(place, os.R_OK)), None) or _writable(parts)


def cache_entry(kind: str, key: object, make: Callable[[Path], None]) -> Path:
    """Gives the folder that `make` fills for `key`, which holds the data's digests and the reader's revision.

    An entry that has lost a file or a byte since is made again. The folder's parent is `make`'s to work in.
    """
    parts = kind, digest(key, 24)
    for root in cache_folders():
        if _is_whole(root.joinpath(*parts)):
            return root.joinpath(*parts)
    with making_folder(target := _writable(parts), _is_whole) as partial:
        if partial:
            make(partial)
            (partial / SEAL).write_text(_folder_digest(partial))
    return target


def _is_whole(folder: Path) -> bool:
    try:
        return (folder / SEAL).read_bytes() == _folder_digest(folder).encode()
    except (OSError, InputError):
        return False


def _folder_digest(folder: Path) -> str:
    paths = sorted(path for path in folder.rglob("[!.]*") if path.is_file())
    return digest(([str(path.relative_to(folder)) for path in paths], files_digest(paths)))


def _writable(parts: Sequence[str]) -> Path:
    """If `RAMPUP_DATA` is read-only, new entries go to the user's own cache."""
    for root in cache_folders():
        if root.is_file():
            raise InputError(f"The cache folder {root} is a file. Set RAMPUP_DATA to a folder.")
        with suppress(OSError):
            (folder := root.joinpath(*parts[:-1])).mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
            return folder / parts[-1]
    raise InputError(f"Cannot write to the cache folder {cache_folders()[0]}. Set RAMPUP_DATA to a folder of your own.")


@contextmanager
def making_folder(target: Path, is_whole: Callable[[Path], bool] = Path.exists) -> Iterator[Path | None]:
    """As `disk.making`, with the folder made and with errors in words."""
    try:
        with making(target, is_whole) as partial:
            if partial:
                partial.mkdir()
            yield partial
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno else error
        raise RunError(f"Cannot write {target}: {reason}. Free some space, or choose another folder.") from None


def content_digest(path: Path) -> str:
    """Of all the file's bytes."""
    return _remembered([path], lambda sizes: _sha256(path))


def files_digest(paths: Sequence[Path]) -> str:
    """Of the files' bytes, in order. Of more than `_MOST_READ_BYTES`, it takes every size and every n-th file."""

    def of_all(sizes: list[int]) -> str:
        stride = max(1, math.ceil(sum(sizes) / _MOST_READ_BYTES))
        with ThreadPoolExecutor() as pool:
            return digest((sizes, list(pool.map(_sha256, paths[::stride]))))

    return of_all([]) if not paths else _remembered(paths, of_all, "set")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remembered(paths: Sequence[Path], compute: Callable[[list[int]], str], kind: str = "file") -> str:
    """Gives `compute(sizes)`. For many or large files it is kept in the cache, for as long as they are untouched."""
    try:
        statuses = [path.stat() for path in paths]
        sizes, note = [status.st_size for status in statuses], None
        if sum(sizes) >= _REMEMBERED_FROM_BYTES or len(paths) >= _REMEMBERED_FROM_FILES:
            stamps = [(each.st_ino, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in statuses]
            with suppress(InputError):  # Without a cache it only takes longer.
                note = cached("digests", digest((kind, stamps)))
        if note and _is_digest(note):
            return note.read_text()
        found = compute(sizes)
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or paths[0]}: {error.strerror}.") from None
    if note:
        with suppress(OSError), making(note, _is_digest) as partial:
            if partial:
                partial.write_text(found)
    return found


def _is_digest(note: Path) -> bool:
    return note.is_file() and bool(re.fullmatch(rb"[0-9a-f]{10,}", note.read_bytes()))
