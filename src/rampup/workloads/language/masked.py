"""BERT (Devlin et al. 2019), trained to fill in masked tokens."""

import math
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.ragged import Ragged
from rampup.loader.randomness import RowRandom
from rampup.readers.splits import with_held_out
from rampup.readers.texts import read_rows, read_texts
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, on_data, on_synthetic, synthetic_rows
from rampup.workloads.language.tokens import (
    TINY,
    Size,
    Tokens,
    attention_mask,
    new_model,
    random_rows,
    require_family,
    tokens_for,
)

_NAMES = ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads", "intermediate_size")
_SHAPES = {"base": (30_522, 768, 12, 12, 3072), "large": (30_522, 1024, 24, 16, 4096), "tiny": TINY}
_TINY_SETTINGS = {"initializer_range": 0.08, "hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MASK_SHARE = 0.15  # the paper's
POSITIONS = 512  # the paper's
_MASK = re.compile(r"\s*(?:\[MASK\]|<mask>)")


def bert(
    data: Path | None = None,
    size: Size = "base",
    pretrained: str | None = None,
    max_length: Annotated[int, Field(ge=4, le=POSITIONS)] | None = None,
    field: str = "text",
    encoding: str | None = None,
    rows: Count | None = None,
) -> Workload:
    """BERT as a masked language model, on text or JSON Lines."""
    kind = require("transformers").BertForMaskedLM
    length = max_length or (32 if size == "tiny" else 128)
    config = bert_config(size)
    if pretrained:
        require_family(pretrained, "BERT", size_given=size != "base")
    recipe = _recipe(size, bool(pretrained))
    count = synthetic_rows(data, rows, size, recipe)
    tokens, members = on_text(
        data, field, encoding, partial(tokens_for, pretrained, config["vocab_size"]), length, count, recipe
    )
    return Workload(
        model=partial(new_model, kind, config | {"pad_token_id": tokens.pad}, pretrained),
        transform=partial(masked, tokens, length),
        loss=loss,
        metrics=lambda model, batch: {"perplexity": Pooled(perplexity, *loss(model, batch))},
        higher_is_better=False,
        predict=partial(_filled, tokens),
        open_rows=lambda path: path and with_blanks(tokens, read_rows(path, field, encoding), POSITIONS),
        export_files=tokens.files,
        **members,
    )


def bert_config(size: Size) -> dict[str, Any]:
    return dict(zip(_NAMES, _SHAPES[size], strict=True)) | (_TINY_SETTINGS if size == "tiny" else {})


def on_text(
    data: Path | None,
    field: str,
    encoding: str | None,
    tokens_of: Callable[[list[str]], Tokens],
    length: int,
    count: int,
    recipe: Recipe,
) -> tuple[Tokens, dict[str, Any]]:
    """Gives the tokenizer, and the members of a workload whose rows have `length` tokens."""
    texts, remarks = split_texts(data, field, encoding) if data else ({"train": []}, [])
    tokens = tokens_of(texts["train"])
    if data:
        sources = {split: {"tokens": _blocks(tokens, each, length)} for split, each in texts.items()}
        sizes = ", ".join(f"{len(each['tokens']):,} {split}" for split, each in sources.items())
        label = f"{data.name}, {tokens.tokenizer.get_vocab_size():,} tokens known, in rows of {length}: {sizes}"
        members = on_data("; ".join([label, *remarks]), sources, recipe)
    else:
        train = {"tokens": random_rows(count, length, seed=0, dtype=np.int32)}
        members = on_synthetic(f"text in rows of {length} tokens", train, recipe)
    return tokens, members


def _recipe(size: Size, pretrained: bool) -> Recipe:
    recipe = Recipe(optimizer="adamw", lr=1e-4, weight_decay=0.01, batch_size=32, epochs=40, clip_norm=1)
    recipe = recipe.replace(warmup=0.1, decay="linear")
    if pretrained:
        return recipe.replace(lr=5e-5, epochs=3)
    return recipe.replace(lr=0.002, epochs=10) if size == "tiny" else recipe


def split_texts(data: Path, field: str, encoding: str | None) -> tuple[dict[str, list[str]], list[str]]:
    texts, remarks = read_texts(data, field, encoding)
    parts = with_held_out({split: len(lines) for split, lines in texts.items()}, data, in_order=True)
    return {split: [texts[origin][row] for row in rows] for split, (origin, rows) in parts.items()}, remarks


def _blocks(tokens: Tokens, texts: list[str], length: int) -> Ragged:
    """All the texts end to end, cut into full rows and a last one."""
    values = tokens.encode(texts).values
    return tokens.framed(Ragged(values, np.append(np.arange(0, len(values), length - 2), len(values))), length)


def with_blanks(tokens: Tokens, texts: list[str], length: int) -> dict[str, Any]:
    pieces = [_MASK.split(text) for text in texts]
    encoded = iter(tokens.encode([piece for each in pieces for piece in each]))
    rows = [np.concatenate([np.append(next(encoded), tokens.mask) for _ in each])[:-1] for each in pieces]
    if longest := next((number for number, row in enumerate(rows, 1) if len(row) > length - 2), None):
        raise InputError(f"Row {longest:,} has over {length - 2} tokens. Split it.")
    joined = Ragged(np.concatenate([np.zeros(0, np.int64), *rows]), np.cumsum([0, *map(len, rows)]))
    return {"given": tokens.framed(joined, length)}


def masked(tokens: Tokens, length: int, rows: Batch, rng: RowRandom, training: bool) -> Batch:
    """Chooses the tokens to ask for. Of those, 80% are masked, 10% are swapped for any other, and 10% stay."""
    (ragged,) = rows.values()
    ids, present = ragged.padded(value=tokens.pad).astype(np.int64), ragged.mask()
    if "given" in rows:
        return {"input_ids": ids, "attention_mask": present.astype(np.int64)}
    shape, width = (len(ids), length), ids.shape[1]
    lots = rng.random(shape)[:, :width] / MASK_SHARE
    chosen = (lots < 1) & present & (ids != tokens.start) & (ids != tokens.end)
    others = rng.integers(tokens.tokenizer.get_vocab_size(), size=shape)[:, :width]
    shown = np.where(chosen & (lots < 0.9), np.where(lots < 0.8, tokens.mask, others), ids)
    asked = np.flatnonzero(chosen)
    batch = {"input_ids": shown, "attention_mask": present.astype(np.int64), "is_padded": not present.all()}
    return batch | {"asked": asked, "answers": ids[chosen]}


def loss(model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    """Gives each row's summed loss and count. Only chosen places go through the head, else a fifth of the work."""
    states = model.bert(batch["input_ids"], attention_mask(model, batch)).last_hidden_state
    losses = F.cross_entropy(model.cls(states.flatten(0, 1)[batch["asked"]]), batch["answers"], reduction="none")
    zeros, rows = losses.new_zeros(len(states)), batch["asked"] // states.shape[1]
    return zeros.index_add(0, rows, losses), zeros.index_add(0, rows, torch.ones_like(losses))


def perplexity(totals: Any, counts: Any) -> float:
    mean = totals.sum(dtype=np.float64) / counts.sum() if counts.any() else math.nan
    return math.exp(min(mean, 700))


def _filled(tokens: Tokens, model: Any, batch: Batch) -> dict[str, list[str]]:
    ids = batch["input_ids"]
    best = model(input_ids=ids, attention_mask=batch["attention_mask"]).logits.argmax(2)
    fillers = [row[blanks].tolist() for row, blanks in zip(best, ids == tokens.mask, strict=True)]
    texts = tokens.decode(torch.where(ids == tokens.mask, best, ids).tolist())
    return {"text": texts, "fillers": [tokens.decode([[each] for each in row]) for row in fillers]}  # type: ignore[misc]
