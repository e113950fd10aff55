"""The loss, and the ranking of each session's last item by the model and by two baselines."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rampup.readers.logs.ids import Texts
from rampup.workloads.catalogue import Batch
from rampup.workloads.recommendation.top_items import top_items
from rampup.workloads.sessions.batches import Batches
from rampup.workloads.sessions.model import SessionModel

CUTOFFS = (20, 10)
MOST_SCORES = 2**25  # that are held at once

_NEVER = -1e4  # Unlike minus infinity, it leaves the gradient of an empty sum finite.

PerRow = tuple[Tensor, Tensor]


def loss(model: SessionModel, batch: Batch) -> PerRow:
    """Cross-entropy, as a mean over all the clicks that are asked for."""
    (vectors, changes), count = model(batch), len(batch["targets"])

    def full(start: int, stop: int) -> Tensor:
        scores = _all_scores(model, vectors, changes, batch, start, stop)
        return F.cross_entropy(scores, batch["targets"][start:stop], reduction="none")

    if "negatives" in batch:
        losses = _sampled(model, vectors, changes, batch)
    elif count <= (each := max(1, MOST_SCORES // batch["known"])):
        losses = full(0, count)
    else:  # The scores of each part are made again for the backward pass, and not kept.
        losses = torch.cat([checkpoint(full, n, n + each, use_reentrant=False) for n in range(0, count, each)])
    return _per_row(losses, batch)


def _all_scores(model: SessionModel, vectors: Tensor, changes: Tensor, batch: Batch, start: int, stop: int) -> Tensor:
    """Of some questions, against every known item."""
    scores, question = model.scores(vectors[start:stop], batch["known"]), batch["seen"]["question"] - start
    inside = (question >= 0) & (question < len(scores))
    places = question.clamp(0, len(scores) - 1), batch["seen"]["item"]
    return scores.index_put_(places, (changes * inside).to(scores.dtype), accumulate=True)


def _sampled(model: SessionModel, vectors: Tensor, changes: Tensor, batch: Batch) -> Tensor:
    """The target and the session's own items enter the softmax exactly, and all others by importance sampling."""
    targets, negatives, seen = batch["targets"], batch["negatives"], batch["seen"]
    others = model.scores(vectors, negatives) + batch["log_weights"]
    others[batch["seen_negatives"]] = _NEVER
    others.masked_fill_(negatives == targets[:, None], _NEVER)
    is_target = seen["item"] == targets[seen["question"]]
    own = model.own_scores(vectors.index_select(0, seen["question"]), seen["item"]) + changes
    rivals = own.new_full((len(targets), model.widths[1]), _NEVER)
    rivals[seen["question"], seen["age"]] = own.masked_fill(is_target, _NEVER)
    target = model.own_scores(vectors, targets).index_add(0, seen["question"], (changes * is_target).to(own.dtype))
    return torch.stack([target, others.logsumexp(1), rivals.logsumexp(1)]).logsumexp(0) - target


def metrics(model: SessionModel, batch: Batch) -> dict[str, PerRow]:
    """A tie or a NaN counts against the target."""
    vectors, changes = model(batch)
    scores = _all_scores(model, vectors, changes, batch, 0, len(vectors))
    own = scores.gather(1, batch["targets"].clamp(min=0)[:, None])
    ranks = scores.shape[1] - scores.lt_(own).sum(1)  # In place and in floats, which is several times as fast.
    return _from_ranks(ranks.masked_fill(own[:, 0].isnan(), torch.inf), batch)


def next_items(ids: Texts, count: int, model: SessionModel, batch: Batch) -> dict[str, Any]:
    vectors, changes = model(batch)
    asked, rows = _all_scores(model, vectors, changes, batch, 0, len(vectors)), batch["target_rows"]
    scores = asked.new_zeros(len(batch["filled"]), asked.shape[1]).index_copy_(0, rows, asked.log_softmax(1))
    seen = [[item for item in items if item >= 0] for items in batch["had"].tolist()]
    answered = np.isin(np.arange(len(scores)), rows.cpu().numpy())
    return {"session": batch["session"], **top_items(scores, seen, ids, count, answered)}


def baselines(batches: Batches, model: SessionModel, batch: Batch) -> dict[str, PerRow]:
    targets = batch["targets"]
    known = targets.clamp(min=0).cpu().numpy()
    markov = torch.as_tensor(batches.counts.markov_ranks(batch["previous"].cpu().numpy(), known))
    popularity = torch.as_tensor(batches.counts.popularity_ranks[known])
    unseen = {"unseen_share": _per_row((targets < 0).double(), batch)}
    return _from_ranks(markov, batch, "markov_") | _from_ranks(popularity, batch, "popularity_") | unseen


def _from_ranks(ranks: Tensor, batch: Batch, prefix: str = "") -> dict[str, PerRow]:
    """Ranks count from 1. A target that training has not seen is a miss."""
    rank = ranks.to(batch["targets"].device, torch.float64).masked_fill(batch["targets"] < 0, torch.inf)
    gains = {"recall": torch.ones_like(rank), "ndcg": 1 / torch.log2(rank + 1), "mrr": 1 / rank}
    return {
        f"{prefix}{name}@{cutoff}": _per_row(gain * (rank <= cutoff), batch)
        for cutoff in CUTOFFS
        for name, gain in gains.items()
    }


def _per_row(values: Tensor, batch: Batch) -> PerRow:
    zeros, rows = values.new_zeros(len(batch["filled"])), batch["target_rows"]
    return zeros.index_add(0, rows, values), zeros.index_add(0, rows, torch.ones_like(values))
