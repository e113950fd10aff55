"""Neural collaborative filtering (He et al. 2017): NeuMF, trained on implicit feedback with sampled negatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.errors import InputError
from rampup.loader.feed import Transform
from rampup.loader.randomness import RowRandom
from rampup.readers.interactions import Split, leave_last_out, read_log
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import LogOptions
from rampup.readers.options import options_of, require_known
from rampup.readers.pairs import Pairs
from rampup.readers.synthetic import synthetic_log
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Workload
from rampup.workloads.recommendation.device_pairs import DevicePairs
from rampup.workloads.recommendation.top_items import Audience

# Users, items and interactions of the synthetic log.
SIZES = {
    "small": (2_500, 1_600, 60_000),
    "ml-1m": (6_040, 3_706, 1_000_209),
    "ml-20m": (138_493, 26_744, 20_000_263),
}
K = 10
_FULL_RANKING_MULTIPLICATIONS = 1e11  # Past this, ranking all items is done for a sample of the users.
_PAIRS_AT_ONCE = 2**15


def workload(
    data: Path | None = None,
    model: Literal["paper", "nvidia"] = "paper",
    factors: Count | None = None,
    dropout: Fraction | None = None,
    negatives: Count = 4,
    eval_negatives: Count = 99,
    top_k: Count = 10,
    size: Literal["small", "ml-1m", "ml-20m"] | None = None,
    users: Count | None = None,
    items: Count | None = None,
    interactions: Count | None = None,
    **reading: Any,
) -> Workload:
    """Neural collaborative filtering with NeuMF, on an interaction log."""
    require_known(reading, LogOptions, workload=workload)
    options, prepared = options_of(LogOptions, reading), None
    if data is None:
        usual = SIZES[size or "small"]
        log = synthetic_log(users or usual[0], items or usual[1], interactions or usual[2])
        split, origin = leave_last_out(log, eval_negatives), "synthetic log"
    elif size or users or items or interactions:
        raise InputError("size, users, items and interactions shape the synthetic log. Leave them out with --data.")
    else:
        log, test, remarks = read_log(prepared := prepare([data], options))
        split, origin = leave_last_out(log, eval_negatives, test), f"{Path(data).name} ({remarks})"
    del log

    audience = Audience(prepared, options, split.user_count, split.item_count)
    shape = _shape(model, factors, dropout)
    seen = Pairs(split.users, split.items, split.item_count)
    stride = math.ceil(split.user_count * split.item_count * shape.multiplications / _FULL_RANKING_MULTIPLICATIONS)
    label = f"{origin}, {split.user_count:,} users, {split.item_count:,} items, {len(split.users):,} training pairs"
    label += f", {split.repeats:,} repeats of a pair counted once" if split.repeats else ""
    samples = len(split.users) * (1 + negatives)
    return Workload(
        model=partial(NeuMF, split.user_count, split.item_count, shape),
        train=range(samples),
        valid={"user": split.valid.users, "candidates": split.valid.candidates},
        test={"user": split.test.users, "candidates": split.test.candidates, "previous": _valid_items(split)},
        transform=partial(_samples, split, seen),
        device_transform=cache(partial(_samples_on, split, seen)),
        loss=_loss,
        metrics=_sampled_metrics,
        final_metrics=partial(_final_metrics, seen, np.bincount(split.items, minlength=split.item_count), stride),
        predict=partial(_recommended, audience, cache(partial(_all_pairs, split)), top_k),
        open_rows=audience.rows,
        export_files=audience.files,
        recipe=Recipe(optimizer="adam", lr=0.001, batch_size=256 if model == "paper" else 4096, epochs=8),
        fast=_fast_recipe(model, split, samples),
        eval_batch_size=512 if model == "paper" else 64,
        data_label=label + (f"; the full_ metrics are estimates from every {stride}th user" if stride > 1 else ""),
    )


# Data


def _samples(split: Split, seen: Pairs, batch: Any, rng: RowRandom, training: bool) -> Any:
    """The first samples are the training pairs. Each later one is the user of a pair with a fresh unseen item."""
    if not training:
        return batch
    lap = batch // len(split.users)
    pair, label = batch - lap * len(split.users), lap == 0
    user, positive = split.users.take(pair).astype(np.int64), label.nonzero()[0]
    item = seen.draw_absent(user, rng)
    item[positive] = split.items.take(pair[positive])
    return {"user": user, "item": item, "label": label.astype(np.float32)}


def _samples_on(split: Split, seen: Pairs, device: torch.device) -> Transform:
    users, items = (torch.as_tensor(each.astype(np.int32), device=device) for each in (split.users, split.items))
    seen_there = DevicePairs(seen, split.item_count, device)

    def samples(batch: Any, rng: RowRandom, training: bool) -> Any:
        if not training:
            return batch
        pair, label = batch % len(users), batch < len(users)
        user = users[pair].long()
        item = torch.where(label, items[pair].long(), seen_there.draw_absent(user, rng))
        return {"user": user, "item": item, "label": label.float()}

    return samples


def _valid_items(split: Split) -> Any:
    """For each test user, the validation item, which by then is seen; or the test item again, if there is none."""
    by_user = np.full(split.user_count, -1)
    by_user[split.valid.users] = split.valid.candidates[:, 0]
    items = by_user[split.test.users]
    return np.where(items < 0, split.test.candidates[:, 0], items)


def _all_pairs(split: Split) -> Pairs:
    users = np.concatenate([split.users, split.valid.users, split.test.users])
    items = np.concatenate([split.items, split.valid.candidates[:, 0], split.test.candidates[:, 0]])
    return Pairs(users, items, split.item_count)


# Model


@dataclass(frozen=True)
class Shape:
    dot_width: int
    layers: tuple[int, ...]  # The first is the width of the two MLP embeddings together.
    dropout: float

    @property
    def multiplications(self) -> int:
        """For one more pair, once the first layer is done for its user and its item."""
        return self.dot_width + sum(before * after for before, after in pairwise(self.layers[1:]))


def _shape(model: str, factors: int | None, dropout: float | None) -> Shape:
    if model == "paper":
        factors = factors or 16
        return Shape(factors, (4 * factors, 2 * factors, factors), dropout or 0)
    if factors:
        raise InputError("factors sizes the paper's model, and NVIDIA's has fixed sizes. Leave one of the two out.")
    return Shape(64, (256, 256, 128, 64), 0.5 if dropout is None else dropout)


class NeuMF(nn.Module):
    """A weighted dot product of a user and an item, plus an MLP over a second pair of embeddings."""

    def __init__(self, users: int, items: int, shape: Shape) -> None:
        super().__init__()
        self.dot_user, self.dot_item = nn.Embedding(users, shape.dot_width), nn.Embedding(items, shape.dot_width)
        self.mlp_user, self.mlp_item = (nn.Embedding(count, shape.layers[0] // 2) for count in (users, items))
        self.first = nn.Linear(shape.layers[0], shape.layers[1])
        self.later = nn.ModuleList(nn.Linear(before, after) for before, after in pairwise(shape.layers[1:]))
        self.dropout = shape.dropout
        self.output = nn.Linear(shape.dot_width + shape.layers[-1], 1)
        for table in (self.dot_user, self.dot_item, self.mlp_user, self.mlp_item):
            nn.init.normal_(table.weight, std=0.01)

    def forward(self, user: Tensor, item: Tensor) -> Tensor:
        """The logit of each pair. The shapes of `user` and `item` need only broadcast."""
        if user.shape != item.shape or _outnumbers(item, self.mlp_item):
            return self._tables_first(user, item)
        hidden = self._mlp(self.first(torch.cat([self.mlp_user(user), self.mlp_item(item)], dim=-1)))
        logit: Tensor = self.output(torch.cat([self.dot_user(user) * self.dot_item(item), hidden], dim=-1))
        return logit.squeeze(-1)

    def _tables_first(self, user: Tensor, item: Tensor) -> Tensor:
        """The same function for many pairs: the first layer is linear, so it can be applied to each side alone."""
        for_user, for_item = self.first.weight.chunk(2, dim=1)
        hidden = self._mlp(
            _mapped(self.mlp_user, user, lambda rows: F.linear(rows, for_user, self.first.bias))
            + _mapped(self.mlp_item, item, lambda rows: F.linear(rows, for_item))
        )
        narrowed = partial(Tensor.to, dtype=hidden.dtype)  # Under mixed precision, half the bytes to move.
        product = _mapped(self.dot_user, user, narrowed) * _mapped(self.dot_item, item, narrowed)
        for_product, for_hidden = self.output.weight.split([product.shape[-1], hidden.shape[-1]], dim=1)
        return (F.linear(product, for_product, self.output.bias) + F.linear(hidden, for_hidden)).squeeze(-1)

    def _mlp(self, first_output: Tensor) -> Tensor:
        hidden = self._activate(first_output)
        for layer in self.later:
            hidden = self._activate(layer(hidden))
        return hidden

    def _activate(self, values: Tensor) -> Tensor:
        return F.dropout(values.relu_(), self.dropout, self.training) if self.dropout else values.relu_()


def _mapped(table: nn.Embedding, ids: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """`function(table(ids))` for a function of single rows, applied to the table itself if that has fewer."""
    return F.embedding(ids, function(table.weight)) if _outnumbers(ids, table) else function(table(ids))


def _outnumbers(ids: Tensor, table: nn.Embedding) -> bool:
    return (
        not torch.compiler.is_exporting()
        and ids.numel() > table.num_embeddings
        and not (table.sparse and table.training)
    )


# Loss and metrics


def _loss(model: NeuMF, batch: dict[str, Tensor]) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(batch["user"], batch["item"]), batch["label"], reduction="none")


def ranking_metrics(held_out: Tensor, others: Tensor, prefix: str = "") -> dict[str, Tensor]:
    """HR and NDCG of each row. A tie or a NaN counts against the held-out item, so a broken model scores 0."""
    rank = (~(others < held_out[:, None])).sum(dim=1)
    hit = (rank < K) & ~held_out.isnan()
    return {f"{prefix}hr@{K}": hit, f"{prefix}ndcg@{K}": hit / torch.log2(rank + 2.0)}


def _sampled_metrics(model: NeuMF, batch: dict[str, Tensor]) -> dict[str, Tensor]:
    scores = model(batch["user"][:, None], batch["candidates"])
    return ranking_metrics(scores[:, 0], scores[:, 1:])


def _final_metrics(seen: Pairs, counts: Any, stride: int, model: NeuMF, batch: dict[str, Tensor]) -> dict[str, Any]:
    """The model against all unseen items, and the popularity ranking under both protocols."""
    user, candidates = batch["user"], batch["candidates"]
    popularity = torch.as_tensor(counts, dtype=torch.float32, device=user.device)
    sampled = ranking_metrics(popularity[candidates[:, 0]], popularity[candidates[:, 1:]], "popularity_")
    ranked = user % stride == 0
    rows = ranked.nonzero()[:, 0]
    scores = _all_scores(model, user[rows]) if len(rows) else popularity.expand(0, -1)

    excluded = np.zeros(scores.shape, dtype=np.bool_)
    for row, each in enumerate(user[rows].tolist()):
        excluded[row, seen.items_of(each)] = True
    held_out = candidates[rows, :1]
    out = torch.as_tensor(excluded, device=user.device).scatter(1, held_out, True)
    if "previous" in batch:
        out.scatter_(1, batch["previous"][rows, None], True)

    def against_all(scores: Tensor, prefix: str) -> dict[str, Any]:
        metrics = ranking_metrics(scores.gather(1, held_out)[:, 0], scores.masked_fill(out, -math.inf), prefix)
        zeros = torch.zeros(len(user), device=user.device)
        return {name: (zeros.index_copy(0, rows, values.float()), ranked) for name, values in metrics.items()}

    return against_all(scores, "full_") | sampled | against_all(popularity.expand_as(scores), "popularity_full_")


def _all_scores(model: NeuMF, users: Tensor) -> Tensor:
    items = torch.arange(model.dot_item.num_embeddings, device=users.device)
    return torch.cat([model(some, items) for some in users[:, None].split(math.ceil(_PAIRS_AT_ONCE / len(items)))])


def _recommended(audience: Audience, pairs: Callable[[], Pairs], count: int, model: NeuMF, batch: Any) -> Any:
    users = batch["user"].clamp(min=0)
    return audience.top(batch, _all_scores(model, users), list(map(pairs().items_of, users.tolist())), count)


# Recipes


def _fast_recipe(model: str, split: Split, samples: int) -> Recipe:
    """Tuned on MovieLens-1M's validation rows, at batch 16,384.

    The batch follows the data, to keep a few hundred steps in an epoch. Below that, the rate follows its root.
    """
    batch_size = min(65_536, max(1024, 2 ** round(math.log2(samples / 300))))
    return Recipe(
        optimizer="adamw",
        lr=round(0.028 * math.sqrt(min(1, batch_size / 16_384)), 4) if model == "paper" else 0.005,
        betas=(0.7, 0.999),
        weight_decay=0.07,
        batch_size=batch_size,
        epochs=5,
        warmup=0.3,
        decay="linear",
        precision="fp32" if model == "paper" else "auto",
        fused=True,
        resident=True,
        cuda_graphs=True,
        sparse=split.user_count > batch_size,
    )
