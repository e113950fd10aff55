"""One text from another: BART (Lewis et al. 2020), the Transformer (Vaswani et al. 2017), GNMT."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
import torch
import torch.nn.functional as F
from pydantic import Field
from torch import Tensor

from rampup.extras import require
from rampup.loader.randomness import RowRandom
from rampup.readers.splits import sizes_text, with_held_out
from rampup.readers.texts import TextPairs, read_pairs, read_rows
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, on_data, on_synthetic, synthetic_rows
from rampup.workloads.language.gnmt import Gnmt
from rampup.workloads.language.masked import perplexity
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

Length = Annotated[int, Field(ge=4, le=1024)]

_TINY_LENGTH = 48
_INPUTS = ("input_ids", "attention_mask", "decoder_input_ids")


def bleu(found: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """Gives sacreBLEU's score, over the whole corpus and from 0 to 100."""
    metric = require("sacrebleu").BLEU(force=True)
    score = Pooled(lambda texts, wanted: metric.corpus_score(list(texts), [list(wanted)]).score, found, references)
    return {"bleu": score}


def rouge(found: Sequence[str], references: Sequence[str]) -> dict[str, Any]:
    """The F-measures of rouge-score with stemming, from 0 to 1."""
    names = ("rougeL", "rouge1", "rouge2")
    scorer = require("rouge_score.rouge_scorer").RougeScorer(names, use_stemmer=True)
    scores = list(map(scorer.score, references, found))
    return {name.lower(): np.array([float(each[name].fmeasure) for each in scores]) for name in names}


@dataclass(frozen=True)
class Family:
    build: Callable[[tuple[int, ...], bool, str | None], Any]  # from a shape, whether that is tiny, and pretrained
    logits: Callable[[Any, Batch], Tensor]
    shapes: dict[str, tuple[int, ...]]  # the vocabulary, the width, the layers of each half, the heads, the MLP's width
    lengths: tuple[int, int]  # the most tokens of a source and a target
    synthetic_lengths: tuple[int, int]
    score: Callable[[Sequence[str], Sequence[str]], dict[str, Any]]
    recipe: Recipe


def _from_transformers(
    name: str, settings: dict[str, Any], shape: tuple[int, ...], tiny: bool, pretrained: str | None
) -> Any:
    vocabulary, width, layers, heads, inner = shape
    half = {"layers": layers, "attention_heads": heads, "ffn_dim": inner}
    halves = {f"{side}_{name}": value for side in ("encoder", "decoder") for name, value in half.items()}
    ids = {"bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 2}
    settings = settings | ({"dropout": 0.0, "init_std": 0.05} if tiny else {})
    config = {"vocab_size": vocabulary, "d_model": width, "forced_eos_token_id": None} | halves | ids | settings
    return new_model(getattr(require("transformers"), name), config, pretrained)


def _transformers_logits(model: Any, batch: Batch) -> Tensor:
    inputs = {name: batch[name] for name in _INPUTS} | {"attention_mask": attention_mask(model, batch)}
    if model.training:  # Transformers would make this one, and wait for the device to look at it.
        length = batch["answers"].shape[1]
        inputs["decoder_attention_mask"] = batch["answers"].new_ones(1, 1, length, length, dtype=torch.bool).tril()
    logits: Tensor = model(**inputs, use_cache=False).logits
    return logits


_BART = Family(
    partial(_from_transformers, "BartForConditionalGeneration", {}),
    _transformers_logits,
    {"base": (50_265, 768, 6, 12, 3072), "large": (50_265, 1024, 12, 16, 4096)},
    (1024, 142),
    (1024, 142),
    rouge,
    Recipe(optimizer="adamw", lr=1e-4, weight_decay=0.01, batch_size=2, epochs=3, clip_norm=1),
)
_TRANSFORMER = Family(
    partial(_from_transformers, "MarianMTModel", {"activation_function": "relu", "scale_embedding": True}),
    _transformers_logits,
    {"base": (37_000, 512, 6, 8, 2048), "large": (37_000, 1024, 6, 16, 4096)},
    (128, 128),
    (32, 32),
    bleu,
    Recipe(optimizer="adam", lr=3e-4, betas=(0.9, 0.98), batch_size=64, epochs=30, clip_norm=1),
)
_GNMT = Family(
    lambda shape, tiny, pretrained: Gnmt(shape[0], shape[1], shape[2], dropout=0 if tiny else 0.2),
    lambda model, batch: model(*(batch[name] for name in _INPUTS)).logits,
    {"published": (32_320, 1024, 4)},
    (50, 50),
    (32, 32),
    bleu,
    Recipe(optimizer="adam", lr=0.002, batch_size=128, epochs=6, clip_norm=5),
)


def bart(
    data: Path | None = None,
    size: Size = "large",
    pretrained: str | None = None,
    source_field: str | None = None,
    target_field: str | None = None,
    encoding: str | None = None,
    max_source_length: Length | None = None,
    max_target_length: Length | None = None,
    label_smoothing: Fraction = 0.1,
    beams: Count = 1,
    rows: Count | None = None,
) -> Workload:
    """BART for summaries, on JSON Lines or parallel files."""
    fields, lengths = (source_field, target_field), (max_source_length, max_target_length)
    return _writer(_BART, data, size, fields, encoding, lengths, label_smoothing, beams, rows, pretrained)


def transformer(
    data: Path | None = None,
    size: Size = "large",
    source_field: str | None = None,
    target_field: str | None = None,
    encoding: str | None = None,
    max_source_length: Length | None = None,
    max_target_length: Length | None = None,
    label_smoothing: Fraction = 0.1,
    beams: Count = 1,
    rows: Count | None = None,
) -> Workload:
    """The Transformer for translation, on parallel files or JSON Lines."""
    fields, lengths = (source_field, target_field), (max_source_length, max_target_length)
    return _writer(_TRANSFORMER, data, size, fields, encoding, lengths, label_smoothing, beams, rows)


def gnmt(
    data: Path | None = None,
    size: Literal["published", "tiny"] = "published",
    source_field: str | None = None,
    target_field: str | None = None,
    encoding: str | None = None,
    max_source_length: Length | None = None,
    max_target_length: Length | None = None,
    label_smoothing: Fraction = 0.1,
    beams: Count = 5,
    rows: Count | None = None,
) -> Workload:
    """GNMT for translation, on parallel files or JSON Lines."""
    fields, lengths = (source_field, target_field), (max_source_length, max_target_length)
    return _writer(_GNMT, data, size, fields, encoding, lengths, label_smoothing, beams, rows)


def _writer(
    family: Family,
    data: Path | None,
    size: str,
    fields: tuple[str | None, str | None],
    encoding: str | None,
    given_lengths: tuple[int | None, int | None],
    label_smoothing: float,
    beams: int,
    rows: int | None,
    pretrained: str | None = None,
) -> Workload:
    tiny = size == "tiny"
    shape = TINY if tiny else family.shapes[size]
    if pretrained:
        require_family(pretrained, "BART", size_given=size != "large")
    usual = (_TINY_LENGTH,) * 2 if tiny else family.lengths
    lengths = given_lengths[0] or usual[0], given_lengths[1] or usual[1]
    recipe = family.recipe.replace(lr=0.003, batch_size=32, epochs=5) if tiny else family.recipe
    recipe = recipe.replace(lr=3e-5 if pretrained else recipe.lr, warmup=0.1, decay="linear")
    count = synthetic_rows(data, rows, size, recipe)
    tokens_of = partial(tokens_for, pretrained, shape[0])
    if data:
        pairs = read_pairs(data, *fields, encoding)
        field = pairs.names[0]
        tokens, members = _real(data, pairs, tokens_of, lengths, recipe)
    else:
        typical = [min(pair) for pair in zip(usual, family.synthetic_lengths, strict=True)]
        field = fields[0] or "source"
        tokens = tokens_of([])
        members = _synthetic(count, given_lengths[0] or typical[0], given_lengths[1] or typical[1], recipe)

    def written(model: Any, batch: Batch) -> list[str]:
        inputs = {name: batch[name] for name in ("input_ids", "attention_mask")}
        return tokens.decode(model.generate(**inputs, num_beams=beams, max_length=lengths[1] + 1).tolist())

    def unanswered(path: Path) -> Batch:
        texts = [text.strip() for text in read_rows(path, field, encoding)]
        return {"source": tokens.framed(tokens.encode(texts), lengths[0])}

    return Workload(
        model=partial(family.build, shape, tiny, pretrained),
        transform=partial(_padded, tokens),
        loss=partial(_loss, family, label_smoothing),
        metrics=lambda model, batch: family.score(written(model, batch), list(batch["reference"])),
        final_metrics=lambda model, batch: {"perplexity": Pooled(perplexity, *_loss(family, 0, model, batch))},
        predict=lambda model, batch: {"text": written(model, batch)},
        open_rows=lambda path: path and unanswered(path),
        export_files=tokens.files,
        eval_batch_size=128 if tiny else None,
        **members,
    )


def _real(
    data: Path, pairs: TextPairs, tokens_of: Callable[[list[str]], Tokens], lengths: tuple[int, int], recipe: Recipe
) -> tuple[Tokens, dict[str, Any]]:
    parts = with_held_out({split: len(texts) for split, texts in pairs.sources.items()}, data)
    texts = {
        split: [[side[origin][row] for row in rows] for side in (pairs.sources, pairs.targets)]
        for split, (origin, rows) in parts.items()
    }
    tokens, cut = tokens_of([text for side in texts["train"] for text in side]), 0
    members: dict[str, Any] = {}
    for split, sides in texts.items():
        members[split] = {} if split == "train" else {"reference": pa.array(sides[1])}
        for name, encoded, length in zip(("source", "target"), map(tokens.encode, sides), lengths, strict=True):
            members[split][name] = tokens.framed(encoded, length)
            cut += int((encoded.lengths > length - 2).sum())
    remarks = [f"{data.name}, {' to '.join(pairs.names)}: {sizes_text(parts)}"]
    if pairs.dropped:
        remarks.append(f"{pairs.dropped:,} pair(s) with an empty side left out")
    if cut:
        remarks.append(f"{cut:,} text(s) cut to {lengths[0]} and {lengths[1]} tokens")
    return tokens, on_data("; ".join(remarks + pairs.remarks), members, recipe)


def _synthetic(count: int, source_length: int, target_length: int, recipe: Recipe) -> dict[str, Any]:
    lengths = {"source": source_length, "target": target_length}
    sides = {side: random_rows(count, length, seed=length, dtype=np.int16) for side, length in lengths.items()}
    return on_synthetic(f"pairs of {source_length} and {target_length} tokens", sides, recipe)


def _padded(tokens: Tokens, rows: Batch, rng: RowRandom, training: bool) -> Batch:
    """Pads the rows to a batch. The decoder starts from the end token, as BART's does."""
    batch = {"input_ids": rows["source"].padded(value=tokens.pad), "attention_mask": rows["source"].mask()}
    if "target" in rows:
        answers = rows["target"].padded(value=tokens.pad)
        batch["decoder_input_ids"] = np.column_stack([np.full(len(answers), tokens.end), answers[:, :-1]])
        batch["answers"] = np.where(rows["target"].mask(), answers, -100)
    batch = {name: column.astype(np.int64) for name, column in batch.items()}
    batch["is_padded"] = not batch["attention_mask"].all()
    return batch | ({"reference": rows["reference"]} if "reference" in rows else {})


def _loss(family: Family, label_smoothing: float, model: Any, batch: Batch) -> tuple[Tensor, Tensor]:
    logits, answers = family.logits(model, batch).flatten(0, 1), batch["answers"]
    losses = F.cross_entropy(logits, answers.flatten(), reduction="none", label_smoothing=label_smoothing)
    return losses.view_as(answers).sum(1), (answers >= 0).sum(1)
