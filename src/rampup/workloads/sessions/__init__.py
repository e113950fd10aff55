"""Next-item recommendation from a session's earlier clicks, on all days at once or day by day."""

from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field
from torch import nn

from rampup.errors import InputError
from rampup.loader.sources import MEMORY_BUDGET
from rampup.readers.logs.ids import read_ids
from rampup.readers.logs.roles import LogOptions
from rampup.readers.options import options_of, require_known
from rampup.readers.sessions import protocols
from rampup.readers.sessions.cutting import SessionOptions
from rampup.readers.sessions.history import History
from rampup.readers.sessions.ongoing import ongoing_sessions
from rampup.readers.sessions.opening import open_days
from rampup.readers.sessions.synthetic import synthetic_days
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Workload
from rampup.workloads.sessions import scoring
from rampup.workloads.sessions.batches import Batches
from rampup.workloads.sessions.model import Recurrent, SessionModel, Transformer

# Sessions, items and days of the synthetic log.
SIZES = {"small": (28_000, 1_000, 28), "rees46": (3_270_000, 156_516, 31)}
_FULL_SOFTMAX_ITEMS = 20_000  # With more, softmax=auto samples. A guess.


def workload(
    data: Path | None = None,
    protocol: Literal["holdout", "incremental"] = "holdout",
    test_days: Count | None = None,
    model: Literal["transformer", "gru"] = "transformer",
    training: Literal["causal", "masked"] = "causal",
    mask_share: Annotated[float, Field(gt=0, lt=1)] = 0.3,
    width: Count = 64,
    layers: Count = 1,
    heads: Count = 2,
    dropout: Fraction = 0.2,
    softmax: Literal["auto", "full", "sampled"] = "auto",
    negatives: Count = 2048,
    min_count: Count = 1,
    top_k: Count = 20,
    schema: str | None = None,
    memory_budget: int | str = MEMORY_BUDGET,
    size: Literal["small", "rees46"] | None = None,
    sessions: Count | None = None,
    items: Count | None = None,
    days: Count | None = None,
    **preparation: Any,
) -> Workload:
    """A transformer or a GRU that predicts a session's next click, on a click log or folders of days."""
    require_known(preparation, LogOptions, SessionOptions, workload=workload)
    reading, cutting = options_of(LogOptions, preparation), options_of(SessionOptions, preparation)
    if model == "gru" and training == "masked":
        raise InputError("A GRU reads in one direction, so it cannot fill in masked clicks. Use model=transformer.")
    if model == "transformer" and width % heads:
        raise InputError(f"width={width} cannot be shared among heads={heads}. Make it a multiple.")
    if test_days and protocol == "incremental":
        raise InputError("The incremental protocol tests on every day after the first. Leave test_days out.")
    found = open_days(_data_or_synthetic(data, size, sessions, items, days), reading, cutting, schema)
    if protocol == "holdout":
        stages, plan = protocols.last_days(found.days, found.sessions, test_days)
    else:
        stages, plan = protocols.day_by_day(found.days, found.sessions)

    history = History(stages, found.columns, cutting.max_length, min_count)
    item_count, *categories = (vocabulary.sizes[-1] for vocabulary in history.vocabularies.values())
    sampled = softmax == "sampled" or (softmax == "auto" and item_count > _FULL_SOFTMAX_ITEMS)

    def members(stage: int) -> dict[str, Any]:
        batches = Batches(history, stage, mask_share if training == "masked" else None, negatives if sampled else None)
        files = {"train": stages[stage].train, "test": stages[stage].test}
        return {**files, "transform": batches, "final_metrics": partial(scoring.baselines, batches)}

    def build() -> SessionModel:
        if model == "gru":
            encoder: nn.Module = Recurrent(width, layers, dropout)
        else:
            encoder = Transformer(width, layers, heads, dropout, cutting.max_length, training == "causal")
        numbers = len(found.columns.continuous)
        return SessionModel(item_count, categories, numbers, encoder, width, dropout, cutting.max_length)

    @cache
    def item_ids(known: int) -> Any:
        ids, own = history.items.decode(-1)[:known], found.folder / "_items.parquet"
        return read_ids(own)[ids] if own.exists() else ids

    def open_rows(path: Path | None) -> dict[str, Any]:
        return ongoing_sessions([path] if path else stages[-1].test, found.folder, found.columns, reading, not path)

    origin = "synthetic sessions" if data is None else Path(data).name
    choice = f"softmax over {negatives:,} sampled items" if sampled else "full softmax"
    prototype = _prototype(protocol, sum(found.sessions[file] for file in stages[0].train))
    return Workload(
        model=build,
        **members(0),
        valid=stages[0].valid,
        periods={stage.name: partial(members, n) for n, stage in enumerate(stages)} if protocol != "holdout" else None,
        loss=scoring.loss,
        metrics=scoring.metrics,
        predict=lambda model, batch: scoring.next_items(item_ids(batch["known"]), top_k, model, batch),
        open_rows=open_rows,
        recipe=prototype,
        fast=_fast(prototype, sampled),
        margin="2%",
        columns=found.columns.names,
        memory_budget=memory_budget,
        eval_batch_size=max(16, min(2048, scoring.MOST_SCORES // item_count)),
        data_label=f"{origin} ({found.remarks}), {plan}; {item_count:,} items, {choice}",
    )


def _data_or_synthetic(
    data: Path | None, size: str | None, sessions: int | None, items: int | None, days: int | None
) -> Path:
    if data is None:
        usual = SIZES[size or "small"]
        return synthetic_days(sessions or usual[0], items or usual[1], days or usual[2])
    if size or sessions or items or days:
        raise InputError("size, sessions, items and days shape the synthetic log. Leave them out with --data.")
    return data


def _prototype(protocol: str, sessions: int) -> Recipe:
    """AdamW with cosine decay, as is usual for these models. Large logs and single days get fewer passes."""
    epochs = 3 if protocol == "incremental" or sessions > 500_000 else 20
    return Recipe(optimizer="adamw", lr=0.003, weight_decay=0.2, batch_size=128, epochs=epochs, decay="cosine")


def _fast(prototype: Recipe, sampled: bool) -> Recipe:
    """Gives the fast recipe, which was tuned on the clickstream data."""
    changes = {"lr": 0.015, "batch_size": 256, "epochs": max(2, prototype.epochs / 2), "warmup": 0.1, "decay": "linear"}
    # In half precision a CPU builds a kernel for each new shape, and every batch here has another.
    precision = "auto" if torch.cuda.device_count() else "fp32"
    return prototype.replace(**changes, precision=precision, fused=True, sparse=sampled)
