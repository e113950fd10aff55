"""A transformer or a GRU over a session's clicks, whose output is scored against the item embeddings.

A batch's clicks lie end to end. Only attention and the GRU see them padded, and then only to the longest session.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.workloads.catalogue import Batch

_ITEMS_AT_ONCE = 2**17  # that are scored against. A sharded table is then never fetched whole.


class SessionModel(nn.Module):
    def __init__(
        self,
        items: int,
        categories: Sequence[int],
        numbers: int,
        encoder: nn.Module,
        width: int,
        dropout: float,
        max_length: int,
    ) -> None:
        super().__init__()
        self.items, self.item_bias = nn.Embedding(items, width), nn.Embedding(items, 1)
        self.categories = nn.ModuleDict({str(n): nn.Embedding(count, width) for n, count in enumerate(categories)})
        self.numbers = nn.Linear(numbers, width, bias=False) if numbers else None
        self.hidden_click = nn.Parameter(torch.empty(width))
        for weight in self.parameters():
            nn.init.normal_(weight, std=0.02)
        nn.init.zeros_(self.item_bias.weight)
        self.entry = nn.Sequential(nn.LayerNorm(width), nn.Dropout(dropout))
        self.encoder = encoder
        self.widths = width, max_length - 1
        self.head = nn.Linear(width, sum(self.widths))
        nn.init.zeros_(self.head.weight)

    def forward(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """For each question of the batch a vector; and for each item that its session has had, a change to the score.

        People return to an item, or avoid it, depending on how long ago they saw it. A dot product is poor at that.
        """
        clicks = _known(self.items, batch["items"])
        for table, ids in zip(self.categories.values(), batch["categories"], strict=True):
            clicks = clicks + _known(table, ids)
        if self.numbers:
            clicks = clicks + self.numbers(batch["numbers"].to(clicks.dtype))
        clicks = torch.where(batch["hidden"][:, None], self.hidden_click, clicks)
        states = self.encoder(self.entry(clicks), batch).index_select(0, batch["asked"])
        vectors, by_age = self.head(states).split(self.widths, dim=1)
        return states + vectors, by_age[batch["seen"]["question"], batch["seen"]["age"]]

    def scores(self, vectors: Tensor, candidates: Tensor | int) -> Tensor:
        """Against some items, or against the first so many."""
        if isinstance(candidates, Tensor):
            return F.linear(vectors, self.items(candidates), self.item_bias(candidates)[:, 0])
        if candidates > _ITEMS_AT_ONCE and not (torch.is_grad_enabled() or torch.compiler.is_exporting()):
            blocks = torch.arange(candidates, device=vectors.device).split(_ITEMS_AT_ONCE)
            return torch.cat([self.scores(vectors, block) for block in blocks], dim=1)
        return F.linear(vectors, self.items.weight[:candidates], self.item_bias.weight[:candidates, 0])

    def own_scores(self, vectors: Tensor, items: Tensor) -> Tensor:
        """Each vector against one item."""
        scores: Tensor = (vectors * self.items(items)).sum(1) + self.item_bias(items)[:, 0]
        return scores


def _known(table: nn.Module, ids: Tensor) -> Tensor:
    """An id that training has not seen is negative, and adds nothing."""
    vectors: Tensor = table(ids.clamp(min=0)) * (ids >= 0)[:, None]
    return vectors


def _padded(clicks: Tensor, batch: Batch) -> Tensor:
    rows, length = batch["filled"].shape
    flat = clicks.new_zeros(rows * length, clicks.shape[1])
    return flat.index_copy_(0, batch["places"], clicks).view(rows, length, -1)


def _packed(padded: Tensor, batch: Batch) -> Tensor:
    return padded.flatten(0, 1).index_select(0, batch["places"])


class Transformer(nn.Module):
    def __init__(self, width: int, layers: int, heads: int, dropout: float, max_length: int, causal: bool) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(_Block(width, heads, dropout) for _ in range(layers))
        # What each head adds to the attention between two clicks, by their distance. At first, near ones get more.
        distances = torch.arange(1 - max_length, max_length).abs()
        self.nearness = nn.Parameter(-distances * torch.logspace(0, -3, heads, base=2)[:, None])
        self.norm, self.causal = nn.LayerNorm(width), causal

    def forward(self, clicks: Tensor, batch: Batch) -> Tensor:
        places = torch.arange(batch["filled"].shape[1], device=clicks.device)
        ahead = places - places[:, None]
        allowed = ahead <= 0 if self.causal else batch["filled"][:, None, None, :] | (ahead == 0)
        bias = torch.where(allowed, self.nearness[:, ahead + self.nearness.shape[1] // 2], -torch.inf)
        for block in self.blocks:
            clicks = block(clicks, bias, batch)
        normed: Tensor = self.norm(clicks)
        return normed


class _Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.project = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.merge = nn.Sequential(nn.Linear(width, width), nn.Dropout(dropout))
        self.mlp = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, 2 * width),
            nn.GELU(),
            nn.Linear(2 * width, width),
            nn.Dropout(dropout),
        )

    def forward(self, clicks: Tensor, bias: Tensor, batch: Batch) -> Tensor:
        projected = _padded(self.project(clicks), batch)
        query, key, value = projected.unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, bias.to(query.dtype))
        clicks = clicks + self.merge(_packed(attended.transpose(1, 2).flatten(2), batch))
        output: Tensor = clicks + self.mlp(clicks)
        return output


class Recurrent(nn.Module):
    def __init__(self, width: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.gru = nn.GRU(width, width, layers, batch_first=True, dropout=dropout if layers > 1 else 0)
        self.norm = nn.LayerNorm(width)

    def forward(self, clicks: Tensor, batch: Batch) -> Tensor:
        normed: Tensor = self.norm(clicks + _packed(self.gru(_padded(clicks, batch))[0], batch))
        return normed
