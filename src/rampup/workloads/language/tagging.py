"""Named entities with BERT, as in BioBERT (Lee et al. 2020): a tag for the first token of each word."""

import json
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.ragged import Ragged
from rampup.loader.randomness import RowRandom
from rampup.readers.conll import Sentence, read_conll, spans_of
from rampup.readers.splits import sizes_text, with_held_out
from rampup.readers.texts import read_rows
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, on_data, on_synthetic, synthetic_rows
from rampup.workloads.language.masked import POSITIONS, bert_config
from rampup.workloads.language.tokens import (
    Size,
    Tokens,
    attention_mask,
    new_model,
    random_rows,
    require_family,
    tokens_for,
)

_NO_TAG = -100  # of a token that begins no word, as `cross_entropy` has it
_WORD = re.compile(r"\w+|[^\w\s]")


def bert_tagger(
    data: Path | None = None,
    size: Size = "base",
    pretrained: str | None = None,
    max_length: Annotated[int, Field(ge=4, le=POSITIONS)] = 128,
    encoding: str | None = None,
    rows: Count | None = None,
) -> Workload:
    """BERT as a tagger of named entities, on CoNLL's columns."""
    kind, config = require("transformers").BertForTokenClassification, bert_config(size)
    if pretrained:
        require_family(pretrained, "BERT", size_given=size != "base")
    recipe = Recipe(
        optimizer="adamw", lr=0.002 if size == "tiny" else 5e-5, weight_decay=0.01, batch_size=32, epochs=10
    )
    recipe = recipe.replace(warmup=0.1, decay="linear", clip_norm=1)
    count = synthetic_rows(data, rows, size, recipe)
    if data:
        tokens, tags, members = _real(
            data, encoding, partial(tokens_for, pretrained, config["vocab_size"]), max_length, recipe
        )
    else:
        tokens, tags = tokens_for(pretrained, config["vocab_size"], []), ["O", "B", "I"]
        ids = random_rows(count, max_length, seed=0, dtype=np.int32)
        train = {"tokens": ids, "tags": Ragged(ids.values % len(tags), ids.offsets)}
        members = on_synthetic(f"sentences of {max_length} tokens", train, recipe)
    return Workload(
        model=partial(new_model, kind, config | {"pad_token_id": tokens.pad}, pretrained, num_labels=len(tags)),
        transform=partial(_padded, tokens),
        loss=loss,
        metrics=partial(_entity_scores, tags),
        predict=partial(_entities, tags),
        open_rows=lambda path: path and _untagged(tokens, path, read_rows(path, "text", encoding)),
        export_files=lambda: tokens.files() | {"tags.json": json.dumps(tags)},
        **members,
    )


def _real(
    data: Path, encoding: str | None, tokens_of: Any, length: int, recipe: Recipe
) -> tuple[Tokens, list[str], dict[str, Any]]:
    found, remarks = read_conll(data, encoding)
    parts = with_held_out({split: len(each) for split, each in found.items()}, data)
    sentences = {split: [found[origin][row] for row in rows] for split, (origin, rows) in parts.items()}
    if not (kinds := sorted({span.kind for each in chain(*sentences.values()) for span in each.spans})):
        raise InputError(
            f"Every word in {data} has the tag O, so there is nothing to learn. Is the tag the last column?"
        )
    tags = ["O", *(f"{position}-{kind}".rstrip("-") for kind in kinds for position in "BI")]
    tokens = tokens_of([" ".join(each.words) for each in sentences["train"]])
    sources = {split: _rows(tokens, some, tags, length) for split, some in sentences.items()}
    if more := sum(len(sources[split]["text"]) - len(sentences[split]) for split in sources):
        remarks = [*remarks, f"{more:,} more row(s) from sentences of over {length} tokens"]
    return (
        tokens,
        tags,
        on_data(
            "; ".join([f"{data.name}, {len(kinds)} kind(s) of entity: {sizes_text(parts)}", *remarks]), sources, recipe
        ),
    )


def _word_pieces(tokens: Tokens, words: Sequence[str], most: int) -> list[list[int]]:
    return [each[:most].tolist() or [tokens.mask] for each in tokens.encode(words)]


def _rows(tokens: Tokens, sentences: list[Sentence], tags: list[str], length: int) -> dict[str, Any]:
    pieces = iter(_word_pieces(tokens, [word for each in sentences for word in each.words], length - 2))
    rows = []
    for sentence in sentences:
        own, numbers = [next(pieces) for _ in sentence.words], [0] * len(sentence.words)
        for kind, start, stop in sentence.spans:
            begins = tags.index(f"B-{kind}".rstrip("-"))
            numbers[start:stop] = [begins] + [begins + 1] * (stop - start - 1)
        for part in _fitting_parts(own, numbers, length - 2):
            text = " ".join(sentence.words[part])
            ends = np.cumsum([len(word) + 1 for word in sentence.words[part]]) - 1
            rows.append((own[part], numbers[part], text, np.column_stack([np.append(0, ends[:-1] + 1), ends]).ravel()))
    return _columns(tokens, rows)


def _fitting_parts(pieces: list[list[int]], numbers: list[int], most: int) -> Iterator[slice]:
    """Cuts a long sentence between words, and if it can not before an I tag, whose number is even and above 0."""
    start = 0
    while start < len(pieces):
        stop = start + int(np.searchsorted(np.cumsum(list(map(len, pieces[start:]))), most, side="right"))
        outside = (cut for cut in range(stop, start, -1) if cut == len(pieces) or numbers[cut] == 0 or numbers[cut] % 2)
        yield slice(start, start := next(outside, stop))


def _untagged(tokens: Tokens, path: Path, texts: list[str]) -> dict[str, Any]:
    words = [list(_WORD.finditer(text)) for text in texts]
    pieces = iter(_word_pieces(tokens, [word[0] for each in words for word in each], POSITIONS - 2))
    rows = []
    for number, (text, own) in enumerate(zip(texts, words, strict=True), 1):
        if sum(map(len, ids := [next(pieces) for _ in own])) > POSITIONS - 2:
            raise InputError(f"{path}, line {number:,} has over {POSITIONS - 2} tokens. Put a sentence on each line.")
        rows.append((ids, [0] * len(own), text, np.array([word.span() for word in own], np.int64).ravel()))
    return _columns(tokens, rows)


def _columns(tokens: Tokens, rows: Sequence[tuple[list[list[int]], list[int], str, Any]]) -> dict[str, Any]:
    """A row is its words' tokens and tags, its text, and where in that each word starts and ends."""

    def ragged(lists: Sequence[Any]) -> Ragged:
        return Ragged(np.fromiter(chain(*lists), np.int32), np.cumsum([0, *map(len, lists)]))

    ids = [[tokens.start, *chain(*pieces), tokens.end] for pieces, *_ in rows]
    by_word = [([tag] + [_NO_TAG] * (len(word) - 1) for word, tag in zip(*row[:2], strict=True)) for row in rows]
    tags = [[_NO_TAG, *chain(*each), _NO_TAG] for each in by_word]
    texts = pa.array([row[2] for row in rows], pa.string())
    return {"tokens": ragged(ids), "tags": ragged(tags), "text": texts, "edges": ragged([row[3] for row in rows])}


def _padded(tokens: Tokens, rows: Batch, rng: RowRandom, training: bool) -> Batch:
    present = rows["tokens"].mask()
    arrays = {
        "input_ids": rows["tokens"].padded(value=tokens.pad),
        "attention_mask": present,
        "tags": rows["tags"].padded(value=_NO_TAG),
    }
    batch = {name: each.astype(np.int64) for name, each in arrays.items()} | {"is_padded": not present.all()}
    return batch if training or "text" not in rows else batch | {"text": rows["text"], "edges": rows["edges"]}


def loss(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    logits, tags = model(batch["input_ids"], attention_mask(model, batch)).logits, batch["tags"]
    return F.cross_entropy(logits.flatten(0, 1), tags.flatten(), reduction="none").view_as(tags).sum(1), (
        tags >= 0
    ).sum(1)


def _spans(tags: list[str], numbers: Tensor, batch: Batch) -> list[list[Any]]:
    rows = zip(numbers.tolist(), batch["tags"].tolist(), strict=True)
    return [spans_of([tags[number] for number, own in zip(*row, strict=True) if own != _NO_TAG]) for row in rows]


def _found(tags: list[str], model: Any, batch: Batch) -> list[list[Any]]:
    return _spans(tags, model(batch["input_ids"], batch["attention_mask"]).logits.argmax(2), batch)


def _entity_scores(tags: list[str], model: Any, batch: Batch) -> dict[str, Pooled]:
    """An entity counts only if its kind and both its ends are right, as in conlleval."""
    found, wanted = _found(tags, model, batch), _spans(tags, batch["tags"], batch)
    right = np.array([len(set(ours) & set(theirs)) for ours, theirs in zip(found, wanted, strict=True)])
    made, true = (np.array(list(map(len, spans))) for spans in (found, wanted))
    shares = {"f1": (2 * right, made + true), "precision": (right, made), "recall": (right, true)}
    return {name: Pooled(lambda part, whole: part.sum() / max(1, whole.sum()), *pair) for name, pair in shares.items()}


def _entities(tags: list[str], model: Any, batch: Batch) -> dict[str, Any]:
    """`start` and `end` count the text's characters."""
    if "text" not in batch:
        return {"entities": [[span._asdict() for span in spans] for spans in _found(tags, model, batch)]}
    entities = []
    for text, edges, spans in zip(batch["text"], batch["edges"].tolist(), _found(tags, model, batch), strict=True):
        places = [(kind, edges[2 * start], edges[2 * stop - 1]) for kind, start, stop in spans]
        entities.append(
            [{"text": text[start:end], "kind": kind, "start": start, "end": end} for kind, start, end in places]
        )
    return {"text": batch["text"], "entities": entities}
