"""Which files and members of archives hold a table's rows."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from rampup.errors import InputError
from rampup.loader.parquet.files import is_parquet
from rampup.loader.paths import Found, PathLike, find_files, is_hidden
from rampup.readers.entries import Entry, naming, require_no_copies
from rampup.readers.splits import split_named, split_of

PREPARED = "_prepared.json"  # marks a folder that rampup made

_PACKED = r"(\.\d+)?(\.(gz|bz2|xz|zst))?"  # A rotated log ends with a number.
_ENDINGS = "csv|tsv|tab|psv|txt|dat|data|inter|rating|jsonl?|ndjson|parquet|zip"
_DATA = re.compile(
    rf"(?!(readme|licen[cs]e)(?![a-z]))(.*\.({_ENDINGS})|day_\d+|part-\d+){_PACKED}"
)  # Criteo's, Hadoop's
_MOVIELENS = re.compile(r"(u\.data|ratings\.(dat|csv)|.*\.train\.rating)(\.gz)?")
_BESIDE_MOVIELENS = re.compile(
    r"((movies|users|tags|links|genome-\w+)\.(dat|csv)|checksums\.txt|.*\.test\.rating)(\.gz)?"
)


def find_entries(places: Sequence[PathLike]) -> list[Entry]:
    """Every file with a data file's ending, but for prepared data and for what MovieLens keeps beside its ratings."""

    def wanted(path: Path) -> bool:
        return (_is_data(path.name) or is_parquet(path)) and not path.with_name(PREPARED).exists()

    entries = []
    for place in places:
        here = [entry for found in find_files([place], wanted, "data files") for entry in _members(found)]
        ratings = [entry for entry in here if _MOVIELENS.fullmatch(entry.name)]
        if len(ratings) > 1 and not any("=" in str(entry.found.path) for entry in ratings):
            raise InputError(
                f"{place} may hold several data sets ({', '.join(map(str, ratings))}). Give one, or list all the files."
            )
        entries += [entry for entry in here if not (ratings and _BESIDE_MOVIELENS.fullmatch(entry.name))]
    require_no_copies(entries)
    distinct = {(entry.found.path.resolve(), entry.member) for entry in entries}
    if len(distinct) < len(entries):
        raise InputError("A file is given twice, so its rows would be repeated. Give each once.")
    return entries


def require_one_split(entries: Sequence[Entry], places: Sequence[PathLike]) -> None:
    """For readers that pool all rows. Files that the user lists one by one may be of any splits."""
    firsts = {split_of(entry.inner_path): entry for entry in reversed(entries)}
    firsts |= {split: entry for entry in entries if (split := split_named(entry.name.partition(".")[0]))}
    held_out = firsts.get("test") or firsts.get("valid")
    if held_out and len(firsts) > 1 and len(entries) > len(places):
        raise InputError(
            f"{held_out} is named as held out, but its rows would be pooled with the others and trained on. Give the "
            "training files alone. If they are all one log, to be split anew by time, --set pool_splits=true."
        )


def _is_data(name: str) -> bool:
    return bool(_DATA.fullmatch(name.lower()))


def _members(found: Found) -> list[Entry]:
    with naming(Entry(found)):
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
