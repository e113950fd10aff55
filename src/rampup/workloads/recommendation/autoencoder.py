"""Mult-VAE (Liang et al. 2018), scored on users that it was not trained on."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.sparse import csr_array
from torch import Tensor, nn

from rampup.loader.ragged import Ragged
from rampup.loader.randomness import RowRandom, hashes, key
from rampup.readers.interactions import Log, read_log
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import LogOptions
from rampup.readers.options import options_of, require_known
from rampup.readers.splits import sizes_text, with_held_out
from rampup.readers.synthetic import synthetic_log
from rampup.recipe import Recipe
from rampup.recipe.recipe import Count, Fraction
from rampup.workload import Workload
from rampup.workloads.catalogue import Batch, Size, on_data, on_synthetic, synthetic_rows
from rampup.workloads.recommendation.top_items import Audience

# The hidden and the latent width; and the items of the synthetic log, which in the paper are MovieLens-20M's.
_SHAPES = {"published": (600, 200, 20_108), "tiny": (64, 32, 500)}
_SYNTHETIC_ITEMS_PER_USER = 20
_HELD_ONE_IN = 5


def vae_cf(
    data: Path | None = None,
    size: Size = "published",
    beta: Fraction = 0.2,
    top_k: Count = 10,
    rows: Count | None = None,
    **reading: Any,
) -> Workload:
    """A variational autoencoder for collaborative filtering, on an interaction log."""
    require_known(reading, LogOptions, workload=vae_cf)
    (hidden, latent, items), options = _SHAPES[size], options_of(LogOptions, reading)
    recipe = Recipe(lr=0.005, batch_size=64, epochs=30) if size == "tiny" else Recipe(batch_size=500, epochs=200)
    count = synthetic_rows(data, rows, size, recipe)
    if data:
        prepared = prepare([data], options)
        log, _, remarks = read_log(prepared)
        histories = _histories(log)
        parts = with_held_out({"train": log.user_count}, data)
        splits = {split: _folded(histories, users) for split, (_, users) in parts.items()}
        splits["train"] = {"seen": histories[parts["train"].rows]}
        label = f"{data.name} ({remarks}), {log.item_count:,} items; users: {sizes_text(parts)}"
        members = on_data(label, splits, recipe)
    else:
        prepared, log = None, synthetic_log(count, items, count * _SYNTHETIC_ITEMS_PER_USER)
        histories = _histories(log)
        members = on_synthetic(f"log of {items:,} items", {"seen": histories}, recipe)
    audience = Audience(prepared, options, log.user_count, log.item_count)
    popularity = np.bincount(members["train"]["seen"].values, minlength=log.item_count).astype(np.float32)

    def open_rows(path: Path | None) -> Batch:
        users = audience.rows(path)
        return users | {"seen": histories[users["user"].clip(min=0)]}

    def predict(model: MultVae, batch: Batch) -> Batch:
        scores = _scores(model, batch).log_softmax(1)
        return audience.top(batch, scores, batch["seen"].tolist(), top_k) if "user" in batch else {"scores": scores}

    def baseline(model: MultVae, batch: Batch) -> Batch:
        scores = torch.as_tensor(popularity, device=batch["seen"].values.device).expand(len(batch["seen"]), -1)
        return ranking_metrics(scores, batch["seen"], batch["held"], "popularity_")

    return Workload(
        model=partial(MultVae, log.item_count, hidden, latent),
        transform=partial(_with_noise, latent),
        loss=partial(_loss, beta),
        metrics=lambda model, batch: ranking_metrics(_scores(model, batch), batch["seen"], batch["held"]),
        final_metrics=baseline,
        predict=predict,
        open_rows=open_rows,
        export_files=audience.files,
        **members,
    )


def _histories(log: Log) -> Ragged:
    ones = np.ones(len(log.users), np.bool_)
    matrix = csr_array((ones, (log.users, log.items)), shape=(log.user_count, log.item_count))
    return Ragged(matrix.indices.astype(np.int64), matrix.indptr.astype(np.int64))


def _folded(histories: Ragged, users: Any) -> dict[str, Ragged]:
    """A fifth of each user's items, rounded down, is held out and is to be found from the rest."""
    items = histories[users]
    row = np.arange(len(items)).repeat(items.lengths)
    shuffled = items.values[np.lexsort((hashes(users[row] << 32 | items.values, key("folds")), row))]
    counts = items.lengths // _HELD_ONE_IN
    held = np.arange(len(row)) - items.offsets[row] < counts[row]
    offsets = np.append(0, counts.cumsum())
    return {"seen": Ragged(shuffled[~held], items.offsets - offsets), "held": Ragged(shuffled[held], offsets)}


def _with_noise(latent: int, rows: Batch, rng: RowRandom, training: bool) -> Batch:
    """Drawn here, the sample from a user's posterior is the same on any number of devices."""
    return rows | {"noise": rng.normal(size=(len(rows["seen"]), latent))} if training else rows


class MultVae(nn.Module):
    def __init__(self, items: int, hidden: int, latent: int) -> None:
        super().__init__()
        self.items = items
        self.encoder = nn.Sequential(
            nn.Dropout(0.5), nn.Linear(items, hidden), nn.Tanh(), nn.Linear(hidden, 2 * latent)
        )
        self.decoder = nn.Sequential(nn.Linear(latent, hidden), nn.Tanh(), nn.Linear(hidden, items))

    def posterior(self, seen: Tensor) -> Any:
        """Its mean and the log of its variance."""
        return self.encoder(F.normalize(seen)).chunk(2, dim=1)

    def forward(self, seen: Tensor) -> Any:
        """The logits of all items, from a row with 1 for each that the user has seen."""
        return self.decoder(self.posterior(seen)[0])


def _bag(items: Ragged, count: int) -> Tensor:
    rows = torch.repeat_interleave(items.lengths, output_size=len(items.values))
    bag = torch.zeros(len(items), count, device=rows.device)
    bag[rows, items.values] = 1
    return bag


def _scores(model: MultVae, batch: Batch) -> Any:
    return model(_bag(batch["seen"], model.items))


def _loss(beta: float, model: MultVae, batch: Batch) -> Any:
    mean, log_variance = model.posterior(bag := _bag(batch["seen"], model.items))
    logits = model.decoder(mean + batch["noise"] * (log_variance / 2).exp())
    divergence = (mean.square() + log_variance.exp() - 1 - log_variance).sum(1) / 2
    return beta * divergence - (logits.float().log_softmax(1) * bag).sum(1)


def ranking_metrics(scores: Tensor, seen: Ragged, held: Ragged, prefix: str = "") -> dict[str, tuple[Tensor, Tensor]]:
    """The paper's: recall is out of as many as would fit. A user with nothing held out does not count."""
    count, wanted = scores.shape[1], held.lengths
    best = scores.masked_fill(_bag(seen, count).bool() | scores.isnan(), -torch.inf).topk(min(100, count))
    hits = (_bag(held, count).gather(1, best.indices) * (best.values > -torch.inf)).double()
    gains = 1 / torch.arange(2, hits.shape[1] + 2, device=hits.device, dtype=hits.dtype).log2()
    found = {f"recall@{k}": hits[:, :k].sum(1) / wanted.clamp(1, k) for k in (20, 50)}
    found["ndcg@100"] = hits @ gains / gains.cumsum(0)[wanted.clamp(1, len(gains)) - 1]
    return {prefix + name: (values, wanted > 0) for name, values in found.items()}
