"""What the speech models share about their data: the splits, and the characters of the transcripts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from rampup.digests import digest
from rampup.errors import InputError
from rampup.readers.cache import files_digest
from rampup.readers.sound.corpora import Corpus, Utterance
from rampup.readers.splits import sizes_text, with_held_out
from rampup.recipe import Recipe
from rampup.wording import duration
from rampup.workloads.catalogue import Decoded, on_data

WORKERS = 4


@dataclass(frozen=True)
class Alphabet:
    """Number 0 is no character: it pads, and is CTC's blank."""

    characters: str

    @classmethod
    def of(cls, texts: Iterable[str], usual: str) -> "Alphabet":
        return cls(usual + "".join(sorted(set().union(*texts) - set(usual))))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {character: number for number, character in enumerate(self.characters, 1)}

    def __len__(self) -> int:
        return 1 + len(self.characters)

    def encode(self, text: str) -> Tensor:
        return torch.tensor([self._numbers[character] for character in text], dtype=torch.int64)

    def decode(self, numbers: Iterable[int]) -> str:
        return "".join(self.characters[number - 1] for number in numbers if number)


def usable(corpus: Corpus, flaw_of: Callable[[Utterance], str | None], skips: bool) -> Corpus:
    """Refuses an utterance that has a flaw, or if it `skips` them, counts it."""
    kept: dict[str, list[Utterance]] = {split: [] for split in corpus.utterances}
    for split, utterances in corpus.utterances.items():
        for utterance in utterances:
            if (flaw := flaw_of(utterance)) is None:
                kept[split].append(utterance)
            elif not skips:
                fix = "Mend it, or leave such clips out with --set skip_bad_rows=true."
                raise InputError(f"{utterance.clip.path} {flaw}. {fix}")
    dropped = sum(map(len, corpus.utterances.values())) - sum(map(len, kept.values()))
    return Corpus(kept, corpus.remarks + [f"{dropped:,} clip(s) dropped, whose transcripts do not fit"] * bool(dropped))


def on_corpus(data: Path, corpus: Corpus, read: Callable[[Utterance, bool], Any], recipe: Recipe) -> dict[str, Any]:
    """`read(utterance, training)` gives a row."""
    parts = with_held_out({split: len(each) for split, each in corpus.utterances.items()}, data)

    def row(utterances: list[Utterance], training: bool, number: int) -> Any:
        return read(utterances[number], training)

    sources = {}
    for split, (origin, rows) in parts.items():
        utterances = corpus.utterances[origin]
        files = list(dict.fromkeys(each.clip.path for each in utterances))
        identity = files_digest(files), digest([(each.clip[1:], each.text) for each in utterances])
        sources[split] = Decoded(partial(row, utterances, split == "train"), rows, identity)
    seconds = sum(each.clip.seconds for utterances in corpus.utterances.values() for each in utterances)
    label = f"{data.name}, {duration(seconds)} of sound: {sizes_text(parts)}"
    return on_data("; ".join([label, *corpus.remarks]), sources, recipe)
