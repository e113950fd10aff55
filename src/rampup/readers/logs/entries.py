"""The files of a log, wherever they are packed and however their text is encoded."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from rampup.errors import InputError
from rampup.loader.parquet.files import is_parquet
from rampup.loader.paths import Found, PathLike, find_files, is_hidden
from rampup.readers.logs.prepared import Prepared

_PACKED = r"(\.\d+)?(\.(gz|bz2|xz|zst))?"  # A rotated log ends with a number.
_DATA = re.compile(r"(?!readme|licen[cs]e).*\.(csv|tsv|txt|dat|data|inter|rating|jsonl?|ndjson|parquet|zip)" + _PACKED)
_MOVIELENS = re.compile(r"(u\.data|ratings\.(dat|csv)|.*\.train\.rating)(\.gz)?")
_BESIDE_MOVIELENS = re.compile(
    r"((movies|users|tags|links|genome-\w+)\.(dat|csv)|checksums\.txt|.*\.test\.rating)(\.gz)?"
)
_UNPACKERS: dict[bytes, Callable[[IO[bytes]], Any]] = {
    b"\x1f\x8b": gzip.open,
    **{b"BZh%d" % level: bz2.open for level in range(1, 10)},
    b"\xfd7zXZ": lzma.open,
}
_DAMAGE = (EOFError, zipfile.BadZipFile, OSError, zlib.error, lzma.LZMAError, UnicodeError, NotImplementedError)
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeDecodeError)
    byte = error.object[error.start : error.start + 1]
    return byte.decode("cp1252", errors="ignore") or byte.decode("latin-1"), error.start + 1


codecs.register_error("rampup-windows-1252", _as_windows_1252)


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

    @property
    def is_movielens(self) -> bool:
        return bool(_MOVIELENS.fullmatch(self.name))

    @property
    def is_yoochoose(self) -> bool:
        return self.name.startswith("yoochoose-clicks")

    @contextmanager
    def binary(self) -> Iterator[IO[bytes]]:
        path = self.found.path
        with _naming(self), zipfile.Path(path, self.member).open("rb") if self.member else path.open("rb") as file:
            start = file.read(8)
            file.seek(0)
            yield next((unpack(file) for magic, unpack in _UNPACKERS.items() if start.startswith(magic)), file)

    @contextmanager
    def text(self, newline: str | None = None) -> Iterator[IO[str]]:
        """Without a byte-order mark it is UTF-8, in which any stray byte is Windows-1252. `newline` is `open`'s."""
        with self.binary() as file:
            start = file.read(4)
            file.seek(0)
            encoding = next((name for mark, name in _MARKS.items() if start.startswith(mark)), "utf-8-sig")
            errors = "rampup-windows-1252" if encoding == "utf-8-sig" else "strict"
            yield io.TextIOWrapper(file, encoding, errors, newline)

    def beside(self, name: str) -> "Entry | None":
        """The entry of that name in the same folder."""
        if self.member is None:
            path = self.found.path.with_name(name)
            return Entry(self.found._replace(path=path)) if path.is_file() else None
        member = str(PurePosixPath(self.member).with_name(name))
        return self._replace(member=member) if zipfile.Path(self.found.path, member).exists() else None


def find_entries(places: Sequence[PathLike]) -> list[Entry]:
    """Every file with a data file's ending, but for prepared data and for what MovieLens keeps beside its ratings."""

    def wanted(path: Path) -> bool:
        return (_is_data(path.name) or is_parquet(path)) and not Prepared(path.parent).manifest.exists()

    entries = []
    for place in places:
        here = [entry for found in find_files([place], wanted, "data files") for entry in _members(found)]
        ratings = [entry for entry in here if entry.is_movielens]
        if len(ratings) > 1 and not any("=" in str(entry.found.path) for entry in ratings):
            raise InputError(
                f"{place} may hold several data sets ({', '.join(map(str, ratings))}). Give one, or list all the files."
            )
        entries += [entry for entry in here if not (ratings and _BESIDE_MOVIELENS.fullmatch(entry.name))]
    names = set(map(str, entries))
    for name in sorted(names):
        if (unpacked := re.sub(r"\.(gz|bz2|xz|zip)$", "", name.partition(".zip/")[0])) != name and unpacked in names:
            raise InputError(f"{name} looks like a packed copy of {unpacked}, whose rows it would repeat. Give one.")
    distinct = {(entry.found.path.resolve(), entry.member) for entry in entries}
    if len(distinct) < len(entries):
        raise InputError("A file is given twice, so its rows would be repeated. Give each once.")
    return entries


def _is_data(name: str) -> bool:
    return bool(_DATA.fullmatch(name.lower()))


def _members(found: Found) -> list[Entry]:
    with _naming(Entry(found)):
        with found.path.open("rb") as file:
            if file.read(4) not in (b"PK\x03\x04", b"PK\x05\x06") and found.path.suffix.lower() != ".zip":
                return [Entry(found)]
        with zipfile.ZipFile(found.path) as archive:
            members = [each for each in archive.infolist() if not each.is_dir()]
    if {"[Content_Types].xml", "mimetype"} & {each.filename for each in members}:
        raise InputError(f"{Entry(found)} is a spreadsheet. Save it as CSV.")
    if any(each.flag_bits & 1 for each in members):
        raise InputError(f"{Entry(found)} needs a password. Unpack it, and give the folder.")
    names = sorted(each.filename for each in members if not any(map(is_hidden, each.filename.split("/"))))
    if not (names := [name for name in names if _is_data(PurePosixPath(name).name) or len(names) == 1]):
        raise InputError(f"{Entry(found)} holds no data files. They are known by endings such as .csv and .jsonl.")
    return [Entry(found, name) for name in names]


@contextmanager
def _naming(entry: Entry) -> Iterator[None]:
    try:
        yield
    except PermissionError as error:
        raise InputError(f"Cannot read {entry}: {error.strerror}.") from None
    except _DAMAGE as error:
        if getattr(error, "errno", None):  # The system's own, such as a full disk
            raise
        raise InputError(f"{entry} cannot be read: {error}. If it was cut short, get it again.") from None
