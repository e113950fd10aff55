"""Lines of text, and pairs of them, from plain files, parallel files and JSON Lines."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rampup.errors import InputError
from rampup.loader.paths import find_files
from rampup.readers import limits
from rampup.readers.entries import Entry, other_files, passed_over, require_no_copies
from rampup.readers.splits import files_by_split
from rampup.text import UNDECODED, encoding_problem

_PACKED = re.compile(r"\.(gz|bz2|xz|zst)$", re.IGNORECASE)
_JSON = ("jsonl", "ndjson", "json")
_NOTES = re.compile(
    r"readme\b.*|(licen[cs]e|changelog|notice)(\.\w+)?|(dataset_infos?|state)\.json|.*\.(md|py|sh|zip|tar|pdf|png|jpg|db|ini)",
    re.IGNORECASE,
)
_SOURCES = ("source", "src", "article", "document", "dialogue", "text", "input", "en")
_TARGETS = ("target", "tgt", "trg", "highlights", "summary", "abstract", "output")


class TextPairs(NamedTuple):
    sources: dict[str, list[str]]  # by split
    targets: dict[str, list[str]]
    names: tuple[str, str]  # the files' endings, or the fields
    dropped: int  # for an empty side
    remarks: list[str]  # on files that were not read


def read_texts(path: Path, field: str, encoding: str | None = None) -> tuple[dict[str, list[str]], list[str]]:
    """By split, the lines that are not blank, or of JSON Lines a field; and remarks on files that were not read."""
    files = _files(path, ("txt", "text", "tokens", "raw", *_JSON))
    texts = {
        split: [text for file in each for text in read_rows(file, field, encoding) if text.strip()]
        for split, each in _by_split(path, files).items()
    }
    return texts, passed_over(other_files([path], files))


def read_rows(file: Path, field: str, encoding: str | None) -> list[str]:
    """Reads one text for each line, blank or not."""
    if not file.is_file():
        raise InputError(f"{file} is not a file. Give one of text or JSON Lines.")
    if _ending(file) in _JSON:
        return [_field(*record, field) for record in _records(file, encoding)]
    return read_lines(file, encoding)


def read_pairs(path: Path, source: str | None, target: str | None, encoding: str | None = None) -> TextPairs:
    """Reads two fields of JSON Lines if there are any such files, and otherwise parallel files."""
    files = _files(path, None)
    if parts := [file for file in files if _ending(file) in _JSON]:
        first = next(_records(parts[0], encoding), None)
        names = _sides(list(first[1]) if first else [], source, target, f"The fields of {parts[0]}")
        read = partial(_json_pairs, names=names, encoding=encoding)
    else:
        if path.is_file():  # One of the two stands for both.
            files = [file for file in _files(path.parent, None) if _stem(file) == _stem(path.absolute())]
        names = _sides(sorted(set(map(_ending, files))), source, target, f"The endings of the files in {path}")
        parts = sorted({_stem(file) for file in files if _ending(file) in names})
        read = partial(_parallel, files=files, names=names, encoding=encoding)
    sources, targets, dropped = {}, {}, 0
    for split, each in _by_split(path, parts).items():
        pairs = [(left.strip(), right.strip()) for part in each for left, right in read(part)]
        kept = list(filter(all, pairs))
        sources[split], targets[split] = [left for left, _ in kept], [right for _, right in kept]
        dropped += len(pairs) - len(kept)
    used = [file for file in files if file in parts or _ending(file) in names]
    return TextPairs(sources, targets, names, dropped, passed_over(other_files([path], used)))


def _files(path: Path, endings: Sequence[str] | None) -> list[Path]:
    def wanted(file: Path) -> bool:
        last_ending = Path(_PACKED.sub("", file.name)).suffix[1:].lower()
        return not _NOTES.fullmatch(file.name) and (last_ending in endings if endings else bool(_ending(file)))

    files = [each.path for each in find_files([path], wanted, "text files")]
    require_no_copies(list(map(Entry.of, files)))
    return files


def _by_split(root: Path, files: list[Path]) -> dict[str, list[Path]]:
    return files_by_split(files, lambda file: str(file.relative_to(root.absolute())) if root.is_dir() else file.name)


def _bare(file: Path) -> str:
    """`train.en.txt.gz` is `train.en`."""
    return re.sub(r"(\.([a-z]{2}|src|tgt|source|target))\.txt$", r"\1", _PACKED.sub("", file.name))


def _ending(file: Path) -> str:
    return Path(_bare(file)).suffix[1:].lower()


def _stem(file: Path) -> Path:
    return file.with_name(_bare(file)).with_suffix("")


def _sides(names: list[str], source: str | None, target: str | None, what: str) -> tuple[str, str]:
    """Picks the source and the target: as given, else by their usual names, else as the other one of two."""
    source = source or _usual(names, _SOURCES, taken=target)
    target = target or _usual(names, _TARGETS, taken=source)
    others = [name for name in names if name not in (source, target)]
    if len(names) == 2 and len(others) == 1:
        source, target = source or others[0], target or others[0]
    if source is None or target is None or source == target or not {source, target} <= set(names):
        raise InputError(
            f"{what} are: {', '.join(names) or 'none'}. Say which two to use with --set source_field=NAME "
            "--set target_field=NAME."
        )
    return source, target


def _usual(names: list[str], usual: Sequence[str], taken: str | None) -> str | None:
    return next((name for each in usual if each != taken for name in names if name.lower() == each), None)


def _json_pairs(file: Path, names: tuple[str, str], encoding: str | None) -> Iterator[tuple[str, str]]:
    return ((_field(*record, names[0]), _field(*record, names[1])) for record in _records(file, encoding))


def _parallel(stem: Path, files: list[Path], names: tuple[str, str], encoding: str | None) -> Iterator[tuple[str, str]]:
    sides = []
    for name in names:
        if len(found := [file for file in files if (_stem(file), _ending(file)) == (stem, name)]) != 1:
            raise InputError(f"There must be one {stem}.{name}, packed or not, and there are {len(found)}. Mend that.")
        sides.append((found[0], read_lines(found[0], encoding)))
    (first, sources), (second, targets) = sides
    count = min(len(sources), len(targets))
    if "".join(sources[count:] + targets[count:]).strip():
        raise InputError(
            f"{first} has {len(sources):,} lines and {second} has {len(targets):,}, so they cannot be paired line by "
            "line. Align them."
        )
    while count and not (sources[count - 1] + targets[count - 1]).strip():
        count -= 1
    return zip(sources[:count], targets[:count], strict=True)


def read_lines(file: Path, encoding: str | None) -> list[str]:
    """Reads the lines. Only a newline ends one: no stray carriage return, nor Unicode's other separators."""
    entry = Entry.of(file)
    entry.require_fits_in_memory()
    content = "".join(entry.blocks(encoding, newline=""))
    if content.count("\n") > limits.LINES:
        raise InputError(f"{file} has over {limits.LINES:,} lines, the limit. Use a part of it.")
    lines = re.split(r"\r?\n", content) if "\n" in content else content.split("\r")
    if UNDECODED in content:
        number = next(number for number, line in enumerate(lines, 1) if UNDECODED in line)
        raise InputError(f"{file}, line {number} {encoding_problem(encoding)}")
    return lines if lines[-1] else lines[:-1]


def _records(file: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each JSON object with its file and line. Hugging Face's `translation` is opened up."""
    for number, line in enumerate(read_lines(file, encoding), 1):
        if not line.strip():
            continue
        try:
            record = json.loads(line)
            record |= record.pop("translation") if isinstance(record.get("translation"), dict) else {}
        except (ValueError, AttributeError, RecursionError):
            raise InputError(f"{file}, line {number}: this is not a JSON object. Write one on each line.") from None
        yield f"{file}, line {number}", record


def _field(where: str, record: dict[str, Any], name: str) -> str:
    if name not in record or not isinstance(record[name], str | None):
        raise InputError(f"{where}: there is no text in {name!r}. The fields are: {', '.join(record)}.")
    return str(record[name] or "").encode(errors="replace").decode()  # JSON can hold half of an emoji.
