"""The best unseen items, under the ids that the user's own files give them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rampup.readers.logs.ids import Texts, numbers_of, read_ids, read_users
from rampup.readers.logs.prepared import Prepared
from rampup.readers.logs.roles import LogOptions


def top_items(scores: Tensor, seen: Sequence[Any], ids: Texts, count: int, answered: Any) -> dict[str, Any]:
    """Best first. A row gets fewer if it has seen nearly all, and none unless it is `answered`."""
    out = np.zeros(scores.shape, np.bool_)
    for row, items in enumerate(seen):
        out[row, items] = True
    out[~answered] = True
    unseen = scores.float().masked_fill(torch.as_tensor(out, device=scores.device) | scores.isnan(), -torch.inf)
    values, items = (each.cpu().numpy() for each in unseen.topk(min(count, scores.shape[1])))
    kept = values > -np.inf
    return {
        "items": [ids[row[chosen]].tolist() for row, chosen in zip(items, kept, strict=True)],
        "scores": [row[chosen].tolist() for row, chosen in zip(values, kept, strict=True)],
    }


@dataclass(frozen=True)
class Audience:
    """The users of a log. Those of a synthetic one, and its items, have their numbers as their ids."""

    prepared: Prepared | None
    options: LogOptions
    user_count: int
    item_count: int

    @cached_property
    def item_ids(self) -> Texts:
        return self._ids("items.parquet", self.item_count)

    def rows(self, path: Path | None) -> dict[str, Any]:
        """All users, or those that a file lists. The number of one that the log lacks is negative."""
        known = self._ids("users.parquet", self.user_count)
        ids = read_users(path, self.options) if path else known
        return {"user": numbers_of(ids, known), "user_id": ids}

    def top(self, batch: dict[str, Any], scores: Tensor, seen: Sequence[Any], count: int) -> dict[str, Any]:
        known = (batch["user"] >= 0).cpu().numpy()
        return {"user": batch["user_id"], "known": known, **top_items(scores, seen, self.item_ids, count, known)}

    def files(self) -> dict[str, Path]:
        if self.prepared is None:
            return {}
        who = "user" if self.prepared.id_map("user").exists() else "session"
        return {"users.parquet": self.prepared.id_map(who), "items.parquet": self.prepared.id_map("item")}

    def _ids(self, name: str, count: int) -> Texts:
        return read_ids(self.files()[name]) if self.prepared else np.arange(count).astype(str).astype(object)
