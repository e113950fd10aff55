"""Objects in S3 and Google Cloud Storage, through `pyarrow.fs`, which finds the credentials and retries."""

import glob
import io
import os
import re
import shutil
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache
from itertools import takewhile
from pathlib import Path, PosixPath
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from rampup.errors import InputError, RunError

REQUESTS_AT_ONCE = 32

_ADDRESS = re.compile(r"(s3|gs)://?([^/]+)(.*)", re.DOTALL)  # A `Path` drops one of the two slashes.
_BUCKET_NAME = re.compile(r"[\w.-]+")
_ATTEMPTS, _GOOGLE_PATIENCE = 7, timedelta(minutes=1)  # AWS's waits between so many add up to about a minute too.
_VARIABLES = {
    "s3:": "AWS_PROFILE, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
    "gs:": "GOOGLE_APPLICATION_CREDENTIALS",
}
_DENIED = re.compile(r"ACCESS_DENIED|INVALID_ACCESS_KEY|SIGNATURE_DOES|ExpiredToken|PERMISSION_DENIED|UNAUTHENTICATED")
_COPIED_BYTES = 2**24  # at a time

Item = TypeVar("Item")
Answer = TypeVar("Answer")


class MissingError(InputError):
    pass


class DeniedError(InputError):
    pass


class Listed(NamedTuple):
    address: "Address"
    size: int
    changed_ns: int


class Address(PosixPath):
    """`s3://bucket/key` or `gs://bucket/key` as a `Path`, which can be joined, listed and read."""

    def __str__(self) -> str:
        return (
            super().__str__().replace(":/", "://", 1) if self.parts[:1] in (("s3:",), ("gs:",)) else super().__str__()
        )

    def absolute(self) -> "Address":
        return self

    def resolve(self, strict: bool = False) -> "Address":
        return self

    def is_file(self, **_: Any) -> bool:
        return len(self.parts) > 2 and bool(_info(self).is_file)

    def is_dir(self, **_: Any) -> bool:
        return bool(_info(self).type.name == "Directory")

    def exists(self, **_: Any) -> bool:
        return bool(_info(self).type.name != "NotFound")

    def stat(self, **_: Any) -> Any:
        raise InputError(f"{self} lies in a bucket, so it has no stat(). Open it, or use exists().")

    def iterdir(self) -> Any:
        if not self.is_dir():
            raise MissingError(f"There is no folder at {self}. Check the address.")
        return (each.address for each in listing(self, recursive=False, folders=True))

    def glob(self, pattern: Any, **_: Any) -> Any:
        found = listing(self, recursive="/" in pattern, folders=True)
        return (each.address for each in found if matches(each.address.parts, (self / pattern).parts, len(self.parts)))

    def rglob(self, pattern: Any, **_: Any) -> Any:
        return self.glob(f"**/{pattern}")

    def open(self, mode: str = "r", buffering: int = -1, encoding: str | None = None, *more: Any, **_: Any) -> Any:
        if set(mode) - set("rbt"):
            raise InputError(f"{self} can only be read. Write to a disk.")
        file = io.BufferedReader(ObjectReader(Object(self)))
        return file if "b" in mode else io.TextIOWrapper(file, encoding)


def address_of(place: object) -> Address | None:
    """Gives None for whatever does not lie in a bucket."""
    if not (parts := _ADDRESS.fullmatch(str(place))):
        return None
    if not _BUCKET_NAME.fullmatch(parts[2]) or re.search(r"\?\w+=", parts[3]):
        raise InputError(
            f"After {parts[1]}:// give only a bucket and a key. Credentials go in {_VARIABLES[f'{parts[1]}:']}."
        )
    return Address(str(place))


def in_parallel(function: Callable[[Item], Answer], items: Iterable[Item]) -> Iterator[Answer]:
    """Gives the answers in order. After an error, what has not begun is dropped."""
    pool = ThreadPoolExecutor(REQUESTS_AT_ONCE, thread_name_prefix="rampup-bucket")
    try:
        yield from pool.map(function, items)
    finally:
        pool.shutdown(cancel_futures=True)


# Listing


def listing(folder: Address, recursive: bool = True, folders: bool = False) -> list[Listed]:
    from pyarrow.fs import FileSelector

    with _asking(folder) as (store, key):
        found = store.get_file_info(FileSelector(key, allow_not_found=True, recursive=recursive))
    for key in (each.path for each in found if each.is_file and re.search(r"/\.?/", each.path)):
        raise InputError(f"{folder.parts[0]}//{key} has a folder without a name, so it cannot be read. Rename it.")
    return sorted(
        Listed(Address(folder.parts[0], each.path), each.size or 0, each.mtime_ns or 0)
        for each in found
        if each.is_file or folders
    )


def root_of(place: Address) -> Address:
    """Gives the part of a pattern before its first wildcard. As on a disk, a name that exists is no pattern."""
    if glob.has_magic(str(place)) and place.exists():
        return place
    return Address(*takewhile(lambda part: not glob.has_magic(part), place.parts))


def objects_at(place: Address) -> list[Listed]:
    """Lists the one object, or all below the folder, or all that the pattern or a folder that matches it holds."""
    root = root_of(place)
    if root == place and len(place.parts) > 2 and (info := _info(place)).is_file:
        return [Listed(place, info.size, info.mtime_ns or 0)]
    pattern = (*place.parts, "**")
    if found := [each for each in listing(root) if matches(each.address.parts, pattern, len(root.parts))]:
        return found
    if not (bucket := Address(*place.parts[:2])).exists():
        raise MissingError(f"There is no bucket {bucket}. Check its name, and the endpoint.")
    raise MissingError(f"There is no object at {place}. Check the address.")


def matches(parts: Sequence[str], pattern: Sequence[str], skipped: int = 0) -> bool:
    """As a shell does, where `**` stands for any number of folders."""
    parts, pattern = parts[skipped:], pattern[skipped:]
    if not pattern:
        return not parts
    if pattern[0] == "**":
        return any(matches(parts[start:], pattern[1:]) for start in range(len(parts) + 1))
    return bool(parts) and fnmatchcase(parts[0], pattern[0]) and matches(parts, pattern, 1)


def _info(address: Address) -> Any:
    with _asking(address) as (store, key):
        return store.get_file_info(key)


# Reading and writing


class Object:
    """The version of an object that is there now. Reading it fails once another has taken its place."""

    def __init__(self, address: Address) -> None:
        self.address, self._process, self._file = address, os.getpid(), _opened(address)
        self.size: int = self._file.size()
        self.version = _version_of(self._file)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_process": None, "_file": None}

    def read(self, spans: Sequence[range]) -> list[bytes]:
        """Asks for the version afterwards, since a read does not say which one it got."""
        try:
            contents = self.read_any_version(spans)
            if _version_of(_opened(self.address)) != self.version:
                raise _changed(self.address)
        except MissingError:
            raise InputError(f"{self.address} is gone since it was opened. Put it back, or start again.") from None
        return contents

    def read_any_version(self, spans: Sequence[range]) -> list[bytes]:
        file = self._file if self._process == os.getpid() else _opened(self.address)
        with _asking(self.address):
            return [file.read_at(len(span), span.start) for span in spans]


def _opened(address: Address) -> Any:
    with _asking(address) as (store, key):
        return store.open_input_file(key)


def _changed(address: Address) -> InputError:
    return InputError(f"{address} has changed since it was opened. Start again once it is complete.")


def _version_of(file: Any) -> str:
    about = file.metadata()
    return bytes(about.get("ETag") or about.get("generation") or b"").decode()


class ObjectReader(io.RawIOBase):
    """An object as a file. `held` has stretches of it that need no request, by where they start."""

    def __init__(self, source: Object, held: dict[int, bytes] | None = None) -> None:
        self._source, self._held, self._position = source, held or {}, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)

    def read(self, size: int = -1) -> bytes:
        start, end = self._position, self._source.size
        self._position = stop = max(start, end if size < 0 else min(start + size, end))
        for first, content in self._held.items():
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        return self._source.read([range(start, stop)])[0] if stop > start else b""


def download(address: Address, path: Path) -> None:
    source = Object(address)
    with path.open("wb") as file:
        for start in range(0, source.size, _COPIED_BYTES):
            file.writelines(source.read([range(start, min(start + _COPIED_BYTES, source.size))]))


def upload(path: Path, address: Address) -> None:
    """The object appears once it is whole."""
    with path.open("rb") as file, _asking(address) as (store, key), store.open_output_stream(key, None) as stream:
        shutil.copyfileobj(file, stream, _COPIED_BYTES)


def remove(address: Address) -> None:
    with _asking(address) as (store, key):
        store.delete_file(key)


# The connection


@contextmanager
def _asking(address: Address) -> Iterator[tuple[Any, str]]:
    """Gives the file system and the name within it, and puts its errors into words."""
    scheme, bucket, *rest = address.parts
    variables = tuple(
        sorted(each for each in os.environ.items() if each[0].startswith(("AWS_", "GOOGLE_", "STORAGE_")))
    )
    try:
        yield _store(scheme, bucket, variables, os.getpid()), "/".join([bucket, *rest])
    except OSError as error:
        if "NO_SUCH_BUCKET" in str(error) or re.search(r"Bucket '.*' not found", str(error)):
            raise MissingError(f"There is no bucket {scheme}//{bucket}. Check its name, and the endpoint.") from None
        if isinstance(error, FileNotFoundError):
            raise MissingError(f"There is no object at {address}. Check the address.") from None
        if re.search("InvalidRange|OUT_OF_RANGE", str(error)):
            raise _changed(address) from None
        if isinstance(error, PermissionError) or _DENIED.search(str(error)):
            raise DeniedError(f"Access to {address} is denied. Check {_VARIABLES[scheme]}, and their rights.") from None
        reason = str(error).rpartition("operation: ")[2].strip().rstrip(".")[:200]
        raise RunError(
            f"Cannot reach {address}: {reason}. Check the network and the endpoint, and try again."
        ) from None


@cache
def _store(scheme: str, bucket: str, variables: tuple[tuple[str, str], ...], process: int) -> Any:
    """A forked process must not share its parent's connections."""
    from pyarrow import fs

    given = dict(variables)
    if scheme == "gs:":
        if emulator := given.get("STORAGE_EMULATOR_HOST"):
            parts = urlsplit(emulator if "://" in emulator else f"http://{emulator}")
            local = {"anonymous": True, "scheme": parts.scheme, "endpoint_override": parts.netloc}
            return fs.GcsFileSystem(retry_time_limit=_GOOGLE_PATIENCE, **local)
        return fs.GcsFileSystem(retry_time_limit=_GOOGLE_PATIENCE)
    endpoint = given.get("AWS_ENDPOINT_URL_S3") or given.get("AWS_ENDPOINT_URL")
    region = given.get("AWS_REGION") or given.get("AWS_DEFAULT_REGION")
    if not (attempts := given.get("AWS_MAX_ATTEMPTS") or str(_ATTEMPTS)).isdecimal():
        raise InputError(f"AWS_MAX_ATTEMPTS={attempts} is not a whole number. Correct it, or unset it.")
    return fs.S3FileSystem(
        endpoint_override=endpoint,
        region=region or ("us-east-1" if endpoint else fs.resolve_s3_region(bucket)),
        retry_strategy=fs.AwsStandardS3RetryStrategy(int(attempts)),
    )
