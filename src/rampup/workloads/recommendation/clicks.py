"""The chance of a click from numbers and categories: DLRM (Naumov et al. 2019) and Wide & Deep (Cheng et al. 2016)."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.stats import rankdata
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.loader.randomness import RowRandom
from rampup.readers.clicks.columns import ClickColumns, ClickOptions
from rampup.readers.clicks.preparing import encode_clicks, prepare_clicks
from rampup.readers.options import TableOptions, options_of, require_known
from rampup.readers.tables.raw import dropped_text
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count
from rampup.workload import Pooled, Workload
from rampup.workloads.catalogue import Batch, Size, on_data, on_synthetic, synthetic_rows

# Criteo's Kaggle data has 13 numbers, and so many ids in each of its 26 categories.
_KAGGLE_NUMBERS = 13
_KAGGLE_IDS = (
    *(1460, 583, 10_131_227, 2_202_608, 305, 24, 12_517, 633, 3, 93_145, 5683, 8_351_593, 3194),
    *(27, 14_992, 5_461_306, 10, 5652, 2173, 4, 7_046_547, 18, 15, 286_181, 105, 142_572),
)
_TINY_IDS = 10_000


class Dlrm(nn.Module):
    """The dot products of all pairs among the embeddings and the numbers' vector, through an MLP."""

    def __init__(self, numbers: int, sizes: Sequence[int], tiny: bool) -> None:
        super().__init__()
        self.bottom = nn.Sequential(*_mlp(numbers, *((32,) if tiny else (512, 256, 64)), 16), nn.ReLU())
        self.tables = nn.ModuleList(_table(size, 16, size**-0.5) for size in sizes)
        first, second = torch.tril_indices(len(sizes) + 1, len(sizes) + 1, -1)
        self.pairs = nn.Buffer(first * (len(sizes) + 1) + second, persistent=False)
        self.top = nn.Sequential(*_mlp(16 + len(first), *((32,) if tiny else (512, 256)), 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        dense = self.bottom(numbers)
        vectors = torch.stack([dense, *(table(ids[:, n]) for n, table in enumerate(self.tables))], dim=1)
        products = (vectors @ vectors.mT).flatten(1)[:, self.pairs]
        logits: Tensor = self.top(torch.cat([dense, products], dim=1))
        return logits[:, 0]


class WideAndDeep(nn.Module):
    """A weight for each id and number, beside an MLP over the embeddings. A table's first column is the wide part."""

    def __init__(self, numbers: int, sizes: Sequence[int], tiny: bool) -> None:
        super().__init__()
        width = 8 if tiny else 32
        self.tables = nn.ModuleList(_table(size, 1 + width, 0.01) for size in sizes)
        self.wide = nn.Linear(numbers, 1, bias=False)
        self.deep = nn.Sequential(*_mlp(numbers + width * len(sizes), *((32,) if tiny else (1024, 512, 256)), 1))

    def forward(self, numbers: Tensor, ids: Tensor) -> Tensor:
        rows = torch.stack([table(ids[:, n]) for n, table in enumerate(self.tables)], dim=1)
        deep = self.deep(torch.cat([numbers, rows[:, :, 1:].flatten(1)], dim=1))
        logits: Tensor = (deep + self.wide(numbers))[:, 0] + rows[:, :, 0].sum(1)
        return logits


def _mlp(*widths: int) -> Sequence[nn.Module]:
    return [layer for before, after in pairwise(widths) for layer in (nn.Linear(before, after), nn.ReLU())][:-1]


def _table(size: int, width: int, bound: float) -> nn.Module:
    table: nn.Module = nn.Embedding.from_pretrained(torch.empty(size, width).uniform_(-bound, bound), freeze=False)
    return table


def _clicks(kind: Callable[..., nn.Module], most_ids: int, published: Recipe, about: str) -> Callable[..., Workload]:
    def workload(
        data: Path | None = None,
        size: Size = "published",
        label_column: str | None = None,
        continuous: str | None = None,
        categorical: str | None = None,
        min_count: Count = 2,
        max_ids: Count | None = None,
        rows: Count | None = None,
        **reading: Any,
    ) -> Workload:
        require_known(reading, TableOptions, workload=workload)
        recipe = Recipe(lr=0.003, batch_size=128, epochs=3, sparse=True) if size == "tiny" else published
        most, count = max_ids or (_TINY_IDS if size == "tiny" else most_ids), synthetic_rows(data, rows, size, recipe)
        if data:
            columns = {"label_column": label_column, "continuous": continuous, "categorical": categorical}
            options = options_of(ClickOptions, {**reading, **columns, "min_count": min_count, "max_ids": most})
            clicks = prepare_clicks(data, options)
            layout = clicks.layout
            numbers, sizes = max(1, len(layout.continuous)), layout.sizes
            read = f"label = {layout.label}, {len(layout.continuous)} numbers, {len(sizes)} categories"
            files = {split: clicks.path / f"{split}.parquet" for split in layout.rows}
            members = on_data(f"{data.name} ({read} with {sum(sizes):,} ids): {_counts(layout)}", files, recipe)
            members |= {
                "transform": _stacked,
                "device_transform": lambda device: _stacked_tensors,
                "open_rows": lambda path: path and encode_clicks(path, clicks, options),
                "export_files": lambda: {"ids.parquet": clicks.ids, "columns.json": layout.model_dump_json(indent=2)},
            }
        else:
            numbers, sizes = _KAGGLE_NUMBERS, [min(each, most) for each in _KAGGLE_IDS]
            members = on_synthetic("clicks in the shape of Criteo's", range(count), recipe)
            members |= {
                "transform": partial(_drawn, np.array(sizes)),
                "device_transform": lambda device: partial(_drawn, torch.tensor(sizes, device=device)),
                "open_rows": _no_ids,
            }
        return Workload(
            model=partial(kind, numbers, sizes, size == "tiny"),
            loss=lambda model, batch: _log_loss(model(batch["numbers"], batch["ids"]), batch),
            metrics=_metrics,
            predict=lambda model, batch: {"probability": model(batch["numbers"], batch["ids"]).sigmoid()},
            eval_batch_size=8192,
            **members,
        )

    workload.__doc__ = about
    return workload


dlrm = _clicks(
    Dlrm,
    max(_KAGGLE_IDS),
    Recipe(optimizer="sgd", lr=0.1, batch_size=128, sparse=True),
    "DLRM, on Criteo's files or any table of clicks.",
)
wide_and_deep = _clicks(
    WideAndDeep, 1_000_000, Recipe(lr=0.001, batch_size=1024, sparse=True), "Wide & Deep, on the same data as dlrm."
)


def _counts(layout: ClickColumns) -> str:
    remarks = [", ".join(f"{count:,} {split}" for split, count in layout.rows.items()), *dropped_text(layout.dropped)]
    if layout.held_out:
        remarks.append(f"held-out rows are {layout.held_out}")
    if layout.unlabelled:
        remarks.append(f"{', '.join(layout.unlabelled)} passed over for lack of labels")
    return "; ".join([*remarks, *layout.remarks])


def _stacked(rows: Batch, rng: RowRandom, training: bool) -> Batch:
    ids, numbers = ([column for name, column in rows.items() if name.startswith(kind)] for kind in ("id_", "number_"))
    numbers = numbers or [np.zeros(len(ids[0]), np.float32)]
    labels = {"label": rows["label"]} if "label" in rows else {}
    return {"numbers": np.column_stack(numbers), "ids": np.column_stack(ids).astype(np.int64), **labels}


def _stacked_tensors(rows: Batch, rng: RowRandom, training: bool) -> Batch:
    ids, numbers = ([column for name, column in rows.items() if name.startswith(kind)] for kind in ("id_", "number_"))
    numbers = numbers or [torch.zeros_like(ids[0], dtype=torch.float32)]
    labels = {"label": rows["label"]} if "label" in rows else {}
    return {"numbers": torch.stack(numbers, 1), "ids": torch.stack(ids, 1).long(), **labels}


def _drawn(sizes: Any, rows: Any, rng: RowRandom, training: bool) -> Batch:
    numbers, ids = rng.random((len(rows), _KAGGLE_NUMBERS)), rng.integers(sizes, size=(len(rows), len(sizes)))
    clicked: Any = rng.random() < 0.25
    return {
        "numbers": numbers,
        "ids": ids,
        "label": clicked.float() if torch.is_tensor(clicked) else np.float32(clicked),
    }


def _no_ids(path: Path | None) -> None:
    if path:
        raise InputError("The run was trained on synthetic rows, so it knows none of your ids. Train it with --data.")


def _log_loss(logits: Tensor, batch: Batch) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, batch["label"], reduction="none")


def _metrics(model: nn.Module, batch: Batch) -> dict[str, Any]:
    logits = model(batch["numbers"], batch["ids"])
    return {"auc": Pooled(auc, batch["label"], logits), "log_loss": _log_loss(logits, batch)}


def auc(labels: Any, scores: Any) -> float:
    """The chance that a click outranks a row without one. A tie counts half."""
    clicks = int((clicked := labels > 0).sum())
    pairs = clicks * (len(labels) - clicks)
    if not pairs:
        return math.nan
    return float(rankdata(scores.astype(np.float64))[clicked].sum() - clicks * (clicks + 1) / 2) / pairs
