"""Tagged sentences in CoNLL's columns: a word on each line with its tag last, and an empty line after each sentence."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from rampup.errors import InputError
from rampup.loader.paths import find_files
from rampup.readers.entries import Entry, other_files, passed_over, require_no_copies
from rampup.readers.splits import files_by_split
from rampup.readers.texts import read_lines

_COLUMNS = re.compile(
    r"(?!readme|licen[cs]e|labels\.).*\.(conll|iob2?|bio|tsv|txt|train|test[ab]?|dev)(\.(gz|bz2|xz|zst))?",
    re.IGNORECASE,
)
_COMMENT = re.compile(r"# ?[\w.-]+ ?[=:] ")
_TAG = re.compile(r"O|[BIESLU](-.+)?")
_USUAL_NAMES = {".testa": ".valid", ".testb": ".test", "devel.": "dev."}  # of CoNLL-2003's and BioBERT's files


class Span(NamedTuple):
    kind: str
    start: int  # its first word
    stop: int


class Sentence(NamedTuple):
    words: list[str]
    spans: list[Span]


def read_conll(path: Path, encoding: str | None) -> tuple[dict[str, list[Sentence]], list[str]]:
    """Gives the sentences by split, and remarks on files that were not read."""
    entries = [
        Entry(found) for found in find_files([path], lambda file: bool(_COLUMNS.fullmatch(file.name)), "CoNLL files")
    ]
    require_no_copies(entries)
    if len(entries) > 1:  # BioBERT's repeats two of the others.
        entries = [entry for entry in entries if not entry.name.startswith("train_dev.")]

    def name_of(entry: Entry) -> str:
        return re.sub("|".join(map(re.escape, _USUAL_NAMES)), lambda found: _USUAL_NAMES[found[0]], entry.inner_path)

    sentences = {
        split: [sentence for entry in some for sentence in _sentences(entry, encoding)]
        for split, some in files_by_split(entries, name_of).items()
    }
    return sentences, passed_over(other_files([path], (entry.found.path for entry in entries)))


def spans_of(tags: Sequence[str]) -> list[Span]:
    """Reads IOB1, IOB2, BIOES and BILOU alike. As in conlleval, an I that continues nothing begins a span."""
    spans: list[Span] = []
    is_open = False
    for place, tag in enumerate(tags):
        position, _, kind = tag.partition("-")
        if position in "IEL" and is_open and spans[-1].kind == kind:
            spans[-1] = spans[-1]._replace(stop=place + 1)
        elif position != "O":
            spans.append(Span(kind, place, place + 1))
        is_open = position in "BI"
    return spans


def _sentences(entry: Entry, encoding: str | None) -> list[Sentence]:
    """The word is in the first column, unless that numbers the words of every sentence."""
    blocks = list(_blocks(entry, encoding))
    is_numbered = all(len(fields) > 1 and fields[0].isdecimal() for rows, _ in blocks for fields in rows)
    return [Sentence([fields[is_numbered] for fields in rows], spans_of(tags)) for rows, tags in blocks]


def _blocks(entry: Entry, encoding: str | None) -> Iterator[tuple[list[list[str]], list[str]]]:
    """Gives each sentence's tags, and the fields before them."""
    words: list[list[str]] = []
    tags: list[str] = []
    for number, line in enumerate([*read_lines(entry.found.path, encoding), ""], 1):
        fields = [field.strip() for field in line.strip().split("\t")] if "\t" in line.strip() else line.split()
        if not fields or fields[0] == "-DOCSTART-":
            if words:
                yield words, tags
            words, tags = [], []
        elif not words and _COMMENT.match(line):
            continue
        elif len(fields) > 1 and _TAG.fullmatch(fields[-1]):
            words.append(fields[:-1])
            tags.append(fields[-1])
        elif words or not line.startswith("#"):
            raise InputError(
                f"{entry}, line {number}: {line.strip()[:60]!r} is not a word and then a tag such as O, "
                "B-PER or I-PER. Mend it."
            )
