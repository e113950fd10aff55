"""Transformer-XL (Dai et al. 2019): each segment of a text attends to the states that the one before has left."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

Memory = list[Tensor]  # by layer, its latest inputs


class Shape(NamedTuple):
    layers: int
    width: int
    heads: int
    inner: int
    dropout: float
    length: int  # of a segment
    memory: int


class TransformerXl(nn.Module):
    """Words are numbered from the commonest. The softmax has the first cluster of them, and a gate to each other."""

    def __init__(self, shape: Shape, clusters: Sequence[int]) -> None:
        """`clusters` are the words' numbers at which one ends."""
        super().__init__()
        self.shape, self.clusters = shape, list(pairwise([0, *clusters]))
        self.words, self.word_bias = nn.Embedding(clusters[-1], shape.width), nn.Parameter(torch.zeros(clusters[-1]))
        self.gates = nn.Linear(shape.width, len(clusters) - 1) if len(clusters) > 1 else None
        self.layers = nn.ModuleList(_Layer(shape) for _ in range(shape.layers))
        self.content_bias, self.position_bias = (
            nn.Parameter(torch.empty(shape.heads, 1, shape.width // shape.heads)) for _ in range(2)
        )
        self.frequencies = nn.Buffer(10_000 ** -(torch.arange(0, shape.width, 2) / shape.width), persistent=False)
        self.dropout = nn.Dropout(shape.dropout)
        for name, weight in self.named_parameters():
            if weight.ndim > 1:
                nn.init.normal_(weight, std=0.02)
            elif name.endswith("bias"):
                nn.init.zeros_(weight)

    def forward(self, words: Tensor, lengths: Tensor) -> Tensor:
        """Gives the log-probabilities of the word that follows each row's last."""
        states = self.states(words)
        return self.log_probabilities(
            states.gather(1, (lengths - 1)[:, None, None].expand(-1, 1, states.shape[2]))[:, 0]
        )

    def states(self, words: Tensor) -> Tensor:
        memory, states = None, []
        for segment in words.split(self.shape.length, dim=1):
            own, memory = self.segment(segment, memory)
            states.append(own)
        return torch.cat(states, dim=1)

    def segment(self, words: Tensor, memory: Memory | None) -> tuple[Tensor, Memory]:
        """No gradient passes through the memory."""
        states = self.dropout(self.words(words) * self.shape.width**0.5)
        total = words.shape[1] + (memory[0].shape[1] if memory else 0)
        places = torch.arange(total, device=words.device)
        angles = places[:, None] * self.frequencies
        encoded = self.dropout(torch.cat([angles.sin(), angles.cos()], dim=1))
        distances, kept = places[total - words.shape[1] :, None] - places, []
        for number, layer in enumerate(self.layers):
            context = torch.cat([memory[number], states], dim=1) if memory else states
            kept.append(context[:, max(0, total - self.shape.memory) :].detach())
            states = layer(states, context, encoded, distances, self.content_bias, self.position_bias)
        return self.dropout(states), kept

    def losses(self, states: Tensor, answers: Tensor, places: Sequence[Tensor]) -> Tensor:
        """Gives each state's. `places` are those whose answer is in each later cluster, and so need its softmax."""
        first = self.clusters[0][1]
        cluster = sum((answers >= start).long() for start, _ in self.clusters[1:])
        losses = F.cross_entropy(
            self._first_logits(states), torch.where(answers < first, answers, first + cluster - 1), reduction="none"
        )
        for (start, stop), own in zip(self.clusters[1:], places, strict=True):
            within = F.cross_entropy(self._logits(states[own], start, stop), answers[own] - start, reduction="none")
            losses = losses.index_add(0, own, within)
        return losses

    def log_probabilities(self, states: Tensor) -> Tensor:
        first, count = self._first_logits(states).log_softmax(1), self.clusters[0][1]
        later = [
            self._logits(states, *cluster).log_softmax(1) + first[:, count + number, None]
            for number, cluster in enumerate(self.clusters[1:])
        ]
        return torch.cat([first[:, :count], *later], dim=1)

    def _first_logits(self, states: Tensor) -> Tensor:
        logits = self._logits(states, *self.clusters[0])
        return torch.cat([logits, self.gates(states)], dim=1) if self.gates else logits

    def _logits(self, states: Tensor, start: int, stop: int) -> Tensor:
        return F.linear(states, self.words.weight[start:stop], self.word_bias[start:stop])


class _Layer(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.heads, width = shape.heads, shape.width
        self.query, self.key, self.value, self.distance, self.merge = (nn.Linear(width, width, False) for _ in range(5))
        self.mlp = nn.Sequential(
            nn.Linear(width, shape.inner), nn.ReLU(), nn.Dropout(shape.dropout), nn.Linear(shape.inner, width)
        )
        self.attended_norm, self.norm, self.dropout = (
            nn.LayerNorm(width),
            nn.LayerNorm(width),
            nn.Dropout(shape.dropout),
        )

    def forward(
        self,
        states: Tensor,
        context: Tensor,
        encoded: Tensor,
        distances: Tensor,
        content_bias: Tensor,
        position_bias: Tensor,
    ) -> Tensor:
        """A score is a query times a key, plus the query times the encoding of how far back that key lies."""
        query, key, value = (
            self._by_head(self.query(states)),
            self._by_head(self.key(context)),
            self._by_head(self.value(context)),
        )
        by_distance = (query + position_bias) @ self._by_head(self.distance(encoded)[None]).mT
        scores = (query + content_bias) @ key.mT + by_distance.gather(3, distances.clamp(min=0).expand_as(by_distance))
        attended = (scores / query.shape[3] ** 0.5).masked_fill(distances < 0, -torch.inf).softmax(3) @ value
        states = self.attended_norm(states + self.dropout(self.merge(attended.transpose(1, 2).flatten(2))))
        output: Tensor = self.norm(states + self.dropout(self.mlp(states)))
        return output

    def _by_head(self, values: Tensor) -> Tensor:
        return torch.unflatten(values, 2, (self.heads, -1)).transpose(1, 2)
