"""The Temporal Fusion Transformer (Lim et al. 2021), which forecasts quantiles."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

QUANTILES = (0.1, 0.5, 0.9)


class Variable(NamedTuple):
    """A number with its mean and spread in training, or else one of so many categories."""

    categories: int = 0
    mean: float = 0
    spread: float = 1


class Variables(NamedTuple):
    static: Sequence[Variable]
    known: Sequence[Variable]  # for the past and the future
    observed: Sequence[Variable]  # for the past alone. The first is the target.


class FusionTransformer(nn.Module):
    def __init__(self, variables: Variables, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.static, self.known, self.observed = (_Embeddings(each, width) for each in variables)
        self.select_static = _Selection(len(variables.static), width, dropout, has_context=False)
        self.contexts = nn.ModuleList(_GatedResidual(width, width, width, dropout) for _ in range(4))
        self.select_past = _Selection(len(variables.known) + len(variables.observed), width, dropout)
        self.select_future = _Selection(len(variables.known), width, dropout)
        self.encoder, self.decoder = (nn.LSTM(width, width, batch_first=True) for _ in range(2))
        self.after_recurrence, self.after_attention, self.last_gate = (_Gate(width, width, dropout) for _ in range(3))
        self.enrich = _GatedResidual(width, width, width, dropout, has_context=True)
        self.attention = _SharedValueAttention(width, heads)
        self.feed_forward = _GatedResidual(width, width, width, dropout)
        self.head = nn.Linear(width, len(QUANTILES))

    def forward(self, static: Tensor, known: Tensor, observed: Tensor, scale: Tensor) -> Tensor:
        """Gives rows x horizon x quantiles in the target's units. `scale` is the spread of each row's series."""
        history, scale = observed.shape[1], scale[:, None, None]
        level = observed[..., :1].mean(1, keepdim=True)
        observed = self.observed(torch.cat([(observed[..., :1] - level) / scale, observed[..., 1:]], dim=2))
        known, summary = self.known(known), self.select_static(self.static(static))
        for_selection, for_enrichment, hidden, cell = (context(summary) for context in self.contexts)

        past = self.select_past(torch.cat([observed, known[:, :history]], dim=2), for_selection[:, None])
        future = self.select_future(known[:, history:], for_selection[:, None])
        encoded, state = self.encoder(past, (hidden[None].to(past.dtype), cell[None].to(past.dtype)))
        recurrent = torch.cat([encoded, self.decoder(future, state)[0]], dim=1)
        temporal = self.after_recurrence(recurrent, torch.cat([past, future], dim=1))

        enriched = self.enrich(temporal, for_enrichment[:, None])
        attended = self.after_attention(self.attention(enriched, history), enriched[:, history:])
        output = self.last_gate(self.feed_forward(attended), temporal[:, history:])
        quantiles: Tensor = self.head(output) * scale + level
        return quantiles


class _Embeddings(nn.Module):
    """From ... x variables to ... x variables x width."""

    def __init__(self, variables: Sequence[Variable], width: int) -> None:
        super().__init__()
        self._variables = variables
        self.layers = nn.ModuleList(
            nn.Embedding(each.categories, width) if each.categories else nn.Linear(1, width) for each in variables
        )

    def forward(self, values: Tensor) -> Tensor:
        embedded = [
            layer(column.long() if each.categories else (column[..., None] - each.mean) / each.spread)
            for each, layer, column in zip(self._variables, self.layers, values.unbind(-1), strict=True)
        ]
        return torch.stack(embedded, dim=-2)


class _Gate(nn.Module):
    """Adds as much of a value to a residual as a gate lets through."""

    def __init__(self, before: int, after: int, dropout: float) -> None:
        super().__init__()
        self.dropout, self.linear, self.norm = nn.Dropout(dropout), nn.Linear(before, 2 * after), nn.LayerNorm(after)

    def forward(self, values: Tensor, residual: Tensor) -> Tensor:
        output: Tensor = self.norm(residual + F.glu(self.linear(self.dropout(values))))
        return output


class _GatedResidual(nn.Module):
    def __init__(self, before: int, width: int, after: int, dropout: float, has_context: bool = False) -> None:
        super().__init__()
        self.first, self.second = nn.Linear(before, width), nn.Linear(width, width)
        self.context = nn.Linear(width, width, bias=False) if has_context else None
        self.skip = nn.Identity() if before == after else nn.Linear(before, after)
        self.gate = _Gate(width, after, dropout)

    def forward(self, values: Tensor, context: Tensor | None = None) -> Tensor:
        hidden = self.first(values) + self.context(context) if self.context else self.first(values)
        output: Tensor = self.gate(self.second(F.elu(hidden)), self.skip(values))
        return output


class _Selection(nn.Module):
    """A weighted mean of the variables, each through a network of its own. A single one needs no weight."""

    def __init__(self, count: int, width: int, dropout: float, has_context: bool = True) -> None:
        super().__init__()
        self.weigh = _GatedResidual(count * width, width, count, dropout, has_context) if count > 1 else None
        self.each = nn.ModuleList(_GatedResidual(width, width, width, dropout) for _ in range(count))

    def forward(self, variables: Tensor, context: Tensor | None = None) -> Tensor:
        values = torch.stack([layer(each) for layer, each in zip(self.each, variables.unbind(-2), strict=True)], dim=-2)
        if self.weigh is None:
            return values[..., 0, :]
        selected: Tensor = (values * self.weigh(variables.flatten(-2), context).softmax(-1)[..., None]).sum(-2)
        return selected


class _SharedValueAttention(nn.Module):
    """The heads share their values, so that the mean of their weights says where the model looks."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.query, self.key = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.value, self.output = nn.Linear(width, width // heads, bias=False), nn.Linear(width // heads, width, False)

    def forward(self, states: Tensor, history: int) -> Tensor:
        """Each time of the horizon looks at itself and at all before it."""
        query = self.query(states[:, history:]).unflatten(2, (self.heads, -1)).transpose(1, 2)
        key = self.key(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
        times = torch.arange(states.shape[1], device=states.device)
        scores = (query @ key.mT / query.shape[3] ** 0.5).masked_fill(times > times[history:, None], -torch.inf)
        output: Tensor = self.output(scores.softmax(3).mean(1) @ self.value(states))
        return output
