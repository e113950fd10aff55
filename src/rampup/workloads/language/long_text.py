"""The next word of a long text, with Transformer-XL.

A row is several segments that follow each other, and the memory is carried within it. So rows can come in any order.
"""

import json
from collections import Counter
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

from rampup.errors import InputError
from rampup.loader.ragged import Ragged
from rampup.loader.randomness import RowRandom
from rampup.readers.texts import read_rows
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, Size, on_data, on_synthetic, synthetic_rows
from rampup.workloads.language.masked import perplexity, split_texts
from rampup.workloads.language.transformer_xl import Shape, TransformerXl

_PUBLISHED, _TINY = Shape(16, 512, 8, 2048, 0.1, 192, 192), Shape(2, 96, 4, 192, 0, 32, 32)
_WIKITEXT_WORDS, _TINY_WORDS = 267_735, 2000
_CLUSTERS = (19_997, 39_997, 199_997)  # NVIDIA's
_END, _UNKNOWN = "<eos>", "<unk>"
_MOST_PROMPT_WORDS = 2**14


class Vocabulary:
    """Words are what lies between spaces, as in WikiText. Each line ends with a word of its own."""

    def __init__(self, lines: Sequence[str], most: int) -> None:
        counts = Counter(word for line in lines for word in line.split())
        common = (word for word, _ in counts.most_common() if word not in (_END, _UNKNOWN))
        self.words = [_END, _UNKNOWN, *common][:most]

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.words)}

    def encode(self, lines: Sequence[str]) -> NDArray[np.int32]:
        """Begins with an end of a line, after which the first word is asked for."""
        words = (word for line in lines for word in (*line.split(), _END))
        return np.insert(np.fromiter((self._numbers.get(word, 1) for word in words), np.int32), 0, 0)

    def decode(self, numbers: Sequence[int]) -> list[str]:
        return [self.words[number] if number < len(self.words) else _UNKNOWN for number in numbers]


def transformer_xl(
    data: Path | None = None,
    size: Size = "published",
    length: Count | None = None,
    memory: Annotated[int, Field(ge=0)] | None = None,
    segments: Count = 4,
    max_words: Annotated[int, Field(ge=3)] | None = None,
    new_words: Count = 20,
    field: str = "text",
    encoding: str | None = None,
    rows: Count | None = None,
) -> Workload:
    """Transformer-XL as a language model of words, on text or JSON Lines."""
    usual, tiny = _TINY if size == "tiny" else _PUBLISHED, size == "tiny"
    shape = usual._replace(length=length or usual.length, memory=usual.memory if memory is None else memory)
    most, width = max_words or (_TINY_WORDS if tiny else _WIKITEXT_WORDS), segments * shape.length
    recipe = Recipe(optimizer="adamw", lr=0.001, batch_size=4, epochs=5, warmup=0.05)
    if not tiny:  # NVIDIA's 256 segments a step
        recipe = Recipe(
            optimizer="lamb",
            lr=0.01,
            batch_size=max(1, 256 // segments),
            micro_batch_size=8,
            steps=40_000,
            warmup=0.025,
        )
    count = synthetic_rows(data, rows, size, recipe := recipe.replace(decay="cosine", clip_norm=0.25))
    texts, remarks = split_texts(data, field, encoding) if data else ({"train": []}, [])
    vocabulary = Vocabulary(texts["train"], most)
    if data:
        encoded = {split: vocabulary.encode(lines) for split, lines in texts.items()}
        sources = {split: {"words": _cut(words, width)} for split, words in encoded.items()}
        sizes = ", ".join(
            f"{len(words) - 1:,} {split} ({(words == 1).mean():.1%} unknown)" for split, words in encoded.items()
        )
        members = on_data(
            "; ".join([f"{data.name}, {len(vocabulary.words):,} words known: {sizes}", *remarks]), sources, recipe
        )
    else:
        drawn = (most ** np.random.default_rng(0).random((count, width + 1))).astype(np.int32)  # by Zipf's law
        members = on_synthetic(
            f"text in rows of {width} words", {"words": _cut(drawn.ravel()[: count * width + 1], width)}, recipe
        )
    known = len(vocabulary.words) if data else most
    clusters = [*(end for end in _CLUSTERS if end < known), known]
    return Workload(
        model=partial(TransformerXl, shape, clusters),
        transform=partial(_shifted, width, clusters),
        loss=loss,
        metrics=lambda model, batch: {"perplexity": Pooled(perplexity, *loss(model, batch))},
        predict=partial(_continued, vocabulary, new_words),
        open_rows=lambda path: path and _prompts(vocabulary, path, read_rows(path, field, encoding)),
        export_files=lambda: {"words.json": json.dumps(vocabulary.words, ensure_ascii=False)},
        eval_batch_size=16,
        **members,
    )


def _cut(words: NDArray[np.int32], width: int) -> Ragged:
    """A row has one word more than it reads, which is the next row's first. So each word is asked for once."""
    starts = np.arange(0, len(words) - 1, width)
    return Ragged(
        np.insert(words, starts[1:], words[starts[1:]]),
        np.append(starts + np.arange(len(starts)), len(words) + len(starts) - 1),
    )


def _prompts(vocabulary: Vocabulary, path: Path, lines: list[str]) -> dict[str, Any]:
    rows = [vocabulary.encode([line])[:-1] for line in lines]
    if longest := next((number for number, row in enumerate(rows, 1) if len(row) > _MOST_PROMPT_WORDS), None):
        raise InputError(f"{path}, line {longest:,} has over {_MOST_PROMPT_WORDS:,} words. Shorten it.")
    return {"prompt": Ragged(np.concatenate([np.zeros(0, np.int32), *rows]), np.cumsum([0, *map(len, rows)]))}


def _shifted(width: int, clusters: Sequence[int], rows: Batch, rng: RowRandom, training: bool) -> Batch:
    if "prompt" in rows:
        return {"words": rows["prompt"].padded().astype(np.int64), "lengths": rows["prompt"].lengths}
    words, lengths = rows["words"].padded(width + 1).astype(np.int64), rows["words"].lengths - 1
    cluster = np.searchsorted(clusters, words[:, 1:].ravel(), side="right")
    places = [np.flatnonzero(cluster == number) for number in range(1, len(clusters))]
    return {"words": words[:, :-1], "lengths": lengths, "answers": words[:, 1:], "places": places}


def loss(model: TransformerXl, batch: Batch) -> tuple[Tensor, Tensor]:
    answers, lengths = batch["answers"], batch["lengths"]
    losses = model.losses(model.states(batch["words"]).flatten(0, 1), answers.flatten(), batch["places"]).view_as(
        answers
    )
    return (losses * (torch.arange(answers.shape[1], device=answers.device) < lengths[:, None])).sum(1), lengths


def _continued(vocabulary: Vocabulary, count: int, model: TransformerXl, batch: Batch) -> dict[str, Any]:
    """Gives the five likeliest next words, and the text that follows if the likeliest known word is always taken."""
    chances, best = model(batch["words"], batch["lengths"]).exp().topk(min(5, model.clusters[-1][1]))
    texts = []
    for words, length in zip(batch["words"], batch["lengths"].tolist(), strict=True):
        memory, written = None, []
        for segment in words[None, :length].split(model.shape.length, dim=1):
            states, memory = model.segment(segment, memory)
        for _ in range(count):
            scores = model.log_probabilities(states[:, -1])
            scores[:, 1] = -torch.inf
            written.append(int(word := scores.argmax(1, keepdim=True)))
            states, memory = model.segment(word, memory)
        texts.append("\n".join(map(str.strip, " ".join(vocabulary.decode(written)).split(_END))))
    return {"continuation": texts, "next_words": list(map(vocabulary.decode, best.tolist())), "probabilities": chances}
