"""A user's file as a stream of bytes or text, however it is packed, and within the limits."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

import pyarrow as pa

from rampup.errors import InputError
from rampup.loader.paths import Found, PathLike, find_files
from rampup.readers import limits
from rampup.text import as_text

_BLOCK = 2**20
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (EOFError, zipfile.BadZipFile, OSError, zlib.error, lzma.LZMAError, UnicodeError, NotImplementedError)


class Entry(NamedTuple):
    """A file, or a member of a zip archive. Either may be compressed."""

    found: Found
    member: str | None = None

    @classmethod
    def of(cls, path: Path) -> "Entry":
        return cls(Found(path.absolute(), path.absolute().parent))

    def __str__(self) -> str:
        path = self.found.path
        near = path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path
        return f"{near}/{self.member}" if self.member else str(near)

    @property
    def name(self) -> str:
        return PurePosixPath(self.member or self.found.path).name.lower()

    @property
    def inner_path(self) -> str:
        """From the folder that the user named."""
        return str(self.found.path.relative_to(self.found.root) / (self.member or ""))

    @contextmanager
    def binary(self) -> Iterator[io.BufferedReader]:
        """The unpacked bytes, to be read from first to last."""
        with naming(self), self.found.path.open("rb") as packed, ExitStack() as opened:
            file: Any = opened.enter_context(zipfile.ZipFile(packed).open(self.member)) if self.member else packed
            start = packed.tell()
            for magic, unpack in _UNPACKERS.items():
                if file.peek(8).startswith(magic):
                    file = opened.enter_context(unpack(file))
                    break
            yield io.BufferedReader(_Limited(self, file, lambda: packed.tell() - start))

    @contextmanager
    def text(self, encoding: str | None = None, newline: str | None = None) -> Iterator[IO[str]]:
        with self.binary() as file:
            yield as_text(file, encoding, newline)

    def blocks(self, encoding: str | None, newline: str | None = None, any_length: bool = False) -> Iterator[str]:
        """The text in blocks of whole lines. Unless they may have `any_length`, a line past the limit is refused."""
        line = 1
        with self.text(encoding, newline) as source:
            while block := source.read(_BLOCK):
                rest = "" if any_length else source.readline(limits.LINE_BYTES)
                line += block.count("\n")
                if "\0" in block:
                    raise InputError(f"{self} has NUL bytes, so it is not text. Unpack it, or save it as UTF-8.")
                if len((block.rpartition("\n")[2] + rest).encode()) > limits.LINE_BYTES:
                    raise InputError(
                        f"{self}, line {line}: it is over {limits.LINE_BYTES >> 20} MiB, the limit. Break it up."
                    )
                line += 1
                yield block + rest

    def require_fits_in_memory(self) -> None:
        """Measures the unpacked size without keeping the bytes."""
        with self.binary() as file:
            size = 0
            while block := file.read(_BLOCK):
                size += len(block)
                if size > limits.IN_MEMORY_BYTES:
                    raise InputError(f"{self} is over {limits.IN_MEMORY_BYTES >> 30} GiB, the limit. Use a part of it.")

    def beside(self, name: str) -> "Entry | None":
        """The entry of that name in the same folder."""
        if self.member is None:
            path = self.found.path.with_name(name)
            return Entry(self.found._replace(path=path)) if path.is_file() else None
        member = str(PurePosixPath(self.member).with_name(name))
        return self._replace(member=member) if zipfile.Path(self.found.path, member).exists() else None


def require_no_copies(entries: Sequence[Entry]) -> None:
    names = set(map(str, entries))
    for name in sorted(names):
        unpacked = re.sub(r"\.(gz|bz2|xz|zst|zip)$", "", name.partition(".zip/")[0])
        if unpacked != name and unpacked in names:
            raise InputError(f"{name} looks like a packed copy of {unpacked}, whose rows it would repeat. Give one.")


def passed_over(files: Sequence[Path]) -> list[str]:
    """The remark for a data label that counts the files that were not used, if there are any."""
    return [f"{len(files):,} other file(s) passed over, such as {file.parent.name}/{file.name}" for file in files[:1]]


def other_files(places: Sequence[PathLike], used: Iterable[Path]) -> list[Path]:
    everything = {each.path for each in find_files(places, lambda path: True, "files")}
    return sorted(everything.difference(used))


class _Limited(io.RawIOBase):
    """Refuses a file that swells far beyond what real data does."""

    def __init__(self, entry: Entry, file: IO[bytes], packed_bytes: Callable[[], int]) -> None:
        self._entry, self._file, self._packed_bytes = entry, file, packed_bytes
        self._unpacked = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        content = self._file.read(min(len(buffer), _BLOCK))
        self._unpacked += len(content)
        limits.require_usual_ratio(self._entry, self._unpacked, self._packed_bytes())
        buffer[: len(content)] = content
        return len(content)


@contextmanager
def naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise InputError(f"Cannot read {entry}: {error.strerror}.") from None
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # The system's own, such as a full disk
            raise
        raise InputError(f"{entry} cannot be read: {error}. If it was cut short, get it again.") from None
