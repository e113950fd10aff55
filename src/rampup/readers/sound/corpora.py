"""Clips with their transcripts: from LibriSpeech's folders, from manifests, or from a text file beside each sound."""

import json
import math
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from rampup.errors import InputError
from rampup.loader.paths import find_files
from rampup.readers.entries import Entry, passed_over
from rampup.readers.options import TableOptions
from rampup.readers.sound.files import ENDINGS, Clip, clip_of, find_sounds, is_sound
from rampup.readers.splits import by_split, files_by_split, split_of
from rampup.readers.tables.files import find_entries
from rampup.readers.tables.loading import load_table, place_of
from rampup.readers.tables.raw import Column, Head
from rampup.readers.texts import read_lines

_SOUND_NAMES = (
    "audio_filepath",
    "audio_path",
    "wav_filename",
    "path",
    "file_name",
    "filename",
    "file",
    "audio",
    "wav",
    "id",
)
_TEXT_NAMES = ("normalized_text", "text", "transcript", "transcription", "sentence")
_SOUND_FOLDERS = (".", "wavs", "clips", "audio")
_MANIFEST = re.compile(r".*(\.(jsonl?|csv|tsv|parquet)|(train|val|valid|dev|test|filelist)\.txt)(\.gz)?", re.IGNORECASE)
_TRANSCRIPTS = (".txt", ".lab")


class Utterance(NamedTuple):
    clip: Clip
    text: str


class Corpus(NamedTuple):
    utterances: dict[str, list[Utterance]]  # by split
    remarks: list[str]


class _Listed(NamedTuple):
    path: Path
    text: str
    offset: float = 0
    duration: float | None = None


def read_corpus(data: Path, options: TableOptions) -> Corpus:
    root = data.absolute()
    files = [each.path for each in find_files([root], lambda _: True, "files")]
    sounds, present = list(filter(is_sound, files)), set(files)
    pairs = {sound: text for sound in sounds if (text := _beside(sound, present))}
    remarks: list[str] = []
    if chapters := [file for file in files if file.name.endswith(".trans.txt")]:
        splits = files_by_split(chapters, lambda file: _inside(root, file))
        listed = {split: [row for file in each for row in _of_chapter(file, options)] for split, each in splits.items()}
    elif pairs:
        texts = {sound: " ".join(read_lines(file, options.encoding)) for sound, file in pairs.items()}
        splits = by_split(texts, lambda file: _inside(root, file))
        listed = {split: [_Listed(sound, texts[sound]) for sound in each] for split, each in splits.items()}
    else:
        listed, remarks = _of_manifests(root, options, needs_text=True)
    return _corpus(listed, remarks, sounds)


def _corpus(listed: dict[str, list[_Listed]], remarks: list[str], sounds: list[Path]) -> Corpus:
    _require_apart(listed)
    unused = sorted(set(sounds) - {row.path for rows in listed.values() for row in rows})
    return Corpus({split: _opened(rows) for split, rows in listed.items()}, remarks + passed_over(unused))


def read_clips(data: Path, options: TableOptions) -> Corpus:
    """For a model that needs no text: what a manifest lists, or those named for splits; or else all sound files."""
    root = data.absolute()
    files = [each.path for each in find_files([root], lambda _: True, "files")]
    manifests = [file for file in files if _MANIFEST.fullmatch(file.name) and split_of(file.name)]
    if manifests or (data.is_file() and not is_sound(data)):
        return _corpus(*_of_manifests(root, options, needs_text=False), list(filter(is_sound, files)))
    splits = files_by_split(find_sounds(data), lambda file: _inside(root, file))
    return Corpus({split: _opened([_Listed(file, "") for file in files]) for split, files in splits.items()}, [])


def unlabelled_clips(data: Path, options: TableOptions) -> list[Clip]:
    """Lists them in the order of a manifest, or else of the files' names."""
    if data.is_file() and not is_sound(data):
        rows, _ = _of_manifest(Entry.of(data), options, needs_text=False)
    else:
        rows = [_Listed(file, "") for file in find_sounds(data)]
    return [each.clip for each in _opened(rows)]


def _inside(root: Path, file: Path) -> str:
    return str(file.relative_to(root)) if root.is_dir() else file.name


def _beside(sound: Path, present: set[Path]) -> Path | None:
    return next((text for ending in _TRANSCRIPTS if (text := sound.with_suffix(ending)) in present), None)


def _opened(rows: list[_Listed]) -> list[Utterance]:
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda row: Utterance(clip_of(row.path, row.offset, row.duration), row.text), rows))


def _require_apart(listed: dict[str, list[_Listed]]) -> None:
    trained = {(row.path, row.offset) for row in listed.get("train", ())}
    for split in listed.keys() - {"train"}:
        for row in listed[split]:
            if (row.path, row.offset) in trained:
                raise InputError(f"{row.path} is listed for training and for {split}. Keep it in one.")


def _of_chapter(file: Path, options: TableOptions) -> Iterator[_Listed]:
    for line in filter(str.strip, read_lines(file, options.encoding)):
        name, _, text = line.strip().partition(" ")
        yield _Listed(_sound_named(name, file), text)


def _of_manifests(root: Path, options: TableOptions, needs_text: bool) -> tuple[dict[str, list[_Listed]], list[str]]:
    """Beside one for training, lists that name no split are passed over, as Common Voice's `validated.tsv` must be."""
    entries, remarks = find_entries([root]), []
    if any(split_of(entry.inner_path) == "train" for entry in entries):
        remarks += passed_over([entry.found.path for entry in entries if not split_of(entry.inner_path)])
        entries = [entry for entry in entries if split_of(entry.inner_path)]
    listed: dict[str, list[_Listed]] = {}
    for split, some in files_by_split(entries, lambda entry: entry.inner_path).items():
        for entry in some:
            rows, dropped = _of_manifest(entry, options, needs_text)
            listed.setdefault(split, []).extend(rows)
            remarks += dropped
    return listed, remarks


def _of_manifest(entry: Entry, options: TableOptions, needs_text: bool) -> tuple[list[_Listed], list[str]]:
    with entry.text(options.encoding) as file:
        start = file.read(2**12)
    if start.lstrip().startswith("[") and '"fname"' in start:
        return _of_nested_manifest(entry, options), []
    first_line = start.lstrip().partition("\n")[0]
    if "|" in first_line and not first_line.startswith(("{", "[")):  # as LJSpeech's, whose quotes are part of the text
        has_header = first_line.partition("|")[0].casefold() in _SOUND_NAMES and options.header is not False
        options = options.model_copy(update={"separator": "|", "quote": options.quote or "none", "header": has_header})
    elif "\t" in first_line:  # as Common Voice's, likewise
        options = options.model_copy(update={"quote": options.quote or "none"})
    loaded = load_table([entry], options, {*_SOUND_NAMES, *_TEXT_NAMES}, lambda head: _columns(head, needs_text))
    rows = []
    for row in loaded.rows.to_pylist():
        if row["sound"] is None:
            raise InputError(f"{entry} has a row without a sound file, with the text {row.get('text')!r}. Remove it.")
        offset, duration = (row.get(name) if row.get("offset") is not None else None for name in ("offset", "duration"))
        if not all(0 <= (seconds or 0) < math.inf for seconds in (offset, duration)):
            raise InputError(f"{entry} has an offset or a duration for {row['sound']} that is not in seconds. Mend it.")
        rows.append(_Listed(_sound_named(row["sound"], entry.found.path), row.get("text") or "", offset or 0, duration))
    return rows, loaded.remarks


def _columns(head: Head, needs_text: bool) -> dict[str, Column]:
    """Without a header, the first column names the sound, and the text is the last with phrases, or else with words."""
    if not head.has_header:
        words = [place for place, cell in enumerate(head.rows[0]) if place and not cell.strip().isdecimal()]
        phrases = [
            place for row in head.rows for place, cell in enumerate(row) if place in words and " " in cell.strip()
        ]
        places = {"sound": 0, "text": max(phrases or words, default=None)}
    else:
        names = {"sound": _SOUND_NAMES, "text": _TEXT_NAMES, "offset": ("offset",), "duration": ("duration",)}
        places = {role: place_of(head.names, usual) for role, usual in names.items()}
    if places["sound"] is None or (needs_text and places["text"] is None):
        raise InputError(
            f"{head.entry} has the columns {', '.join(head.names)}. Name the sound's audio_filepath and the "
            "transcript's text."
        )
    return {
        role: Column("text" if role in ("sound", "text") else "number", (place,))
        for role, place in places.items()
        if place is not None
    }


def _of_nested_manifest(entry: Entry, options: TableOptions) -> list[_Listed]:
    """NVIDIA's form for Jasper lists each utterance at several speeds, of which the first is taken."""
    entry.require_fits_in_memory()
    try:
        with entry.text(options.encoding) as file:
            named = [(each["files"][0]["fname"], each["transcript"]) for each in json.load(file)]
    except (ValueError, LookupError, TypeError):
        raise InputError(f"{entry} is not a whole list of objects with files and a transcript. Mend it.") from None
    return [_Listed(_sound_named(name, entry.found.path), text) for name, text in named]


def _sound_named(name: str, listing: Path) -> Path:
    """A name may lack its ending, and is looked for beside the list, in the usual folders there, and one folder up."""
    name = name.replace("\\", "/")
    folders = [*(listing.parent / folder for folder in _SOUND_FOLDERS), listing.parent.parent]
    names = [name] if is_sound(Path(name)) else [name + ending for ending in ENDINGS]
    for path in (folder / each for folder in folders for each in names):
        if path.is_file():
            return path
    raise InputError(f"{listing} lists the sound {name!r}, which is not beside it. Put it there, or remove that line.")
