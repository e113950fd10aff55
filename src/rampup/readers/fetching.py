"""Downloading a published data set into the cache."""

import gzip
import hashlib
import json
import os
import shutil
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from urllib.parse import urlsplit
from urllib.request import urlopen

from rampup.errors import InputError, RunError, unknown
from rampup.readers import limits
from rampup.readers.cache import cached, making_folder
from rampup.readers.published import PUBLISHED, Download

Progress = Callable[[str, int, int | None], None]  # a file's name, the bytes so far, and the bytes in all

_LISTING = ".sizes.json"
_TIMEOUT_SECONDS = 15
_CHUNK_BYTES = 2**18


def fetch(name: str, progress: Progress) -> Path:
    """The folder of the unpacked files. They appear only once all of them have passed their checks."""
    if name not in PUBLISHED:
        raise unknown("data set", name, PUBLISHED)
    folder = cached(name)
    if is_fetched(name):
        return folder
    target = folder / ".again" if folder.exists() else folder  # It is mended in place, as it may hold a user's files.
    with making_folder(target) as partial:
        if partial:
            _fill(partial, name, progress)
    if target != folder:
        with suppress(FileNotFoundError):  # Another process is moving them.
            for file in list(target.iterdir()):
                file.replace(folder / file.name)
            target.rmdir()
    return folder


def is_fetched(name: str) -> bool:
    """Whether the cache has every file at its full size. A set that was put there by hand need only have the data."""
    sizes = _sizes(folder := cached(name))
    try:
        return bool(json.loads((folder / _LISTING).read_bytes()).items() <= sizes.items())
    except FileNotFoundError:
        needed = [download for download in PUBLISHED[name].downloads if download.content]
        return bool(sizes) and all(sizes.get(each.content or "") or sizes.get(each.name) for each in needed)
    except (OSError, ValueError):
        return False


def _sizes(folder: Path) -> dict[str, int]:
    return {path.name: path.stat().st_size for path in folder.glob("[!.]*")}


def _fill(folder: Path, name: str, progress: Progress) -> None:
    for download in PUBLISHED[name].downloads:
        packed = folder.with_name(download.name)
        _download(name, packed, progress)
        if download.content is None:
            _verify(packed, download)
        _unpack(packed, folder)
        if download.content is not None:
            _verify(folder / download.content, download)
    (folder / _LISTING).write_text(json.dumps(_sizes(folder)))


def _download(name: str, path: Path, progress: Progress) -> None:
    with path.open("wb") as file:
        for chunk, total in _received(name, path.name):
            file.write(chunk)
            _within_limit(path, max(file.tell(), total or 0))
            progress(path.name, file.tell(), total)


def _received(name: str, file: str) -> Iterator[tuple[bytes, int | None]]:
    """Each chunk, and the bytes in all. Only the network's errors arise here, and not a full disk's."""
    mirror = os.environ.get("RAMPUP_MIRROR")
    if (mirror and not mirror.startswith(("http://", "https://", "file://"))) or "@" in (mirror or ""):
        raise InputError("RAMPUP_MIRROR must start with https://, http:// or file://, and hold no password.")
    address = (f"{mirror.rstrip('/')}/{name}/" if mirror else PUBLISHED[name].address) + file
    try:
        with urlopen(address, timeout=_TIMEOUT_SECONDS) as response:
            received, total = 0, int(response.headers.get("Content-Length") or 0)
            while chunk := response.read(_CHUNK_BYTES):
                received += len(chunk)
                yield chunk, total or None
        if received < total:
            raise ConnectionError("the connection closed early")
    except (OSError, HTTPException) as error:
        raise InputError(
            f"Cannot download {file} from {urlsplit(address).hostname or mirror} "
            f"({getattr(error, 'reason', error)}). On a machine that has a network, run `rampup data fetch "
            f"{name}`, and copy the folder that it names to {cached(name)}, unless the machines share it."
        ) from None


def _unpack(packed: Path, folder: Path) -> None:
    """Only plain files, under their last names, so nothing in an archive can reach outside the folder."""
    try:
        if packed.suffix == ".gz":
            with gzip.open(packed) as source, (folder / packed.stem).open("wb") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    _within_limit(packed, target.tell() + target.write(chunk))
            return
        with zipfile.ZipFile(packed) as archive:
            _within_limit(packed, sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                name = PurePosixPath(member.filename.replace("\\", "/")).name
                if not member.is_dir() and name and not name.startswith("."):
                    with archive.open(member) as inner, (folder / name).open("xb") as target:
                        shutil.copyfileobj(inner, target)
    except (zipfile.BadZipFile, gzip.BadGzipFile, EOFError, zlib.error, FileExistsError):
        raise RunError(f"The download of {packed.name} is damaged, so nothing was kept. Try again.") from None


def _within_limit(path: Path, size: int) -> None:
    if size > limits.IN_MEMORY_BYTES:
        raise RunError(f"{path.name} is over {limits.IN_MEMORY_BYTES >> 30} GiB, so it is not the published file.")


def _verify(path: Path, download: Download) -> None:
    if download.md5 is None:
        return
    found = None
    if path.exists():
        with path.open("rb") as file:
            found = hashlib.file_digest(file, lambda: hashlib.md5(usedforsecurity=False)).hexdigest()
    if found != download.md5:
        raise RunError(
            f"{path.name} does not have the published checksum ({download.md5}), so nothing was kept. Try again, or "
            "get the data by hand and give its path."
        )
