"""The SE(3)-Transformer (Fuchs et al. 2020): attention between atoms whose features turn as the molecule does.

A feature of degree l has 2l + 1 components. Features are a list by degree, of ... x channels x components.
"""

import math
from collections.abc import Sequence
from itertools import product
from typing import Literal, NamedTuple

import torch
import torch.nn.functional as F
from e3nn import o3
from e3nn.o3._spherical_harmonics import _spherical_harmonics
from torch import Tensor, nn

Features = list[Tensor]
Pooling = Literal["max", "mean", "sum"]

_RADIAL_WIDTH = 32  # the paper's
_NEVER = -1e4
_LEAST_SQUARE = 1e-4  # Symmetry makes some features zero, and their rounding must not be magnified.


class Shape(NamedTuple):
    layers: int
    degrees: int
    channels: int
    heads: int


class Edges(NamedTuple):
    """Each is rows x edges x ..., padded to the molecule with the most."""

    senders: Tensor
    receivers: Tensor
    present: Tensor
    lengths: Tensor
    bases: dict[tuple[int, int], Tensor]  # by the degrees before and after: components x (paths x components)


class Se3Transformer(nn.Module):
    """It learns what a sum over the atoms' elements leaves of the target, in units of `spread`."""

    def __init__(
        self, shape: Shape, elements: Sequence[int], by_element: Sequence[float], spread: float, pooling: Pooling
    ) -> None:
        super().__init__()
        self.elements = nn.Buffer(torch.tensor(elements))
        self.by_element, self.spread = nn.Buffer(torch.tensor(by_element)), nn.Buffer(torch.tensor(spread))
        self._pooling = pooling
        self.bases = _Bases(shape.degrees)
        hidden, width = [shape.channels] * shape.degrees, shape.channels * shape.degrees
        fibers = [[len(elements)], *[hidden] * (shape.layers - 1)]
        self.layers = nn.ModuleList(_Attention(before, hidden, shape.heads) for before in fibers)
        self.last, self.itself = _Convolution(hidden, [width]), nn.Linear(shape.channels, width, bias=False)
        self.head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, elements: Tensor, positions: Tensor, edges: Tensor) -> Tensor:
        """Takes atomic numbers, padded with 0; and each edge's sender and receiver, padded with -1."""
        kinds, is_atom = (elements[..., None] == self.elements).to(positions.dtype), (elements > 0)[..., None]
        senders, receivers = edges.clamp(min=0).unbind(2)
        vectors = _at(positions, receivers) - _at(positions, senders)
        graph = Edges(senders, receivers, edges[..., 0] >= 0, vectors.norm(dim=2, keepdim=True), self.bases(vectors))
        features = [kinds[..., None]]
        for layer in self.layers:
            features = layer(features, graph)
        messages = self.last(features, graph)[0][..., 0] * graph.present[..., None]
        atoms = _summed(messages, receivers, elements.shape[1]) + self.itself(features[0][..., 0])
        if self._pooling == "max":
            pooled = atoms.masked_fill(~is_atom, _NEVER).amax(1)
        else:
            pooled = (atoms * is_atom).sum(1) / (is_atom.sum(1) if self._pooling == "mean" else 1)
        value: Tensor = self.head(pooled)[:, 0] * self.spread + (kinds.sum(1) * self.by_element).sum(1)
        return value


def _at(values: Tensor, atoms: Tensor) -> Tensor:
    """From a value for each atom to one for each edge."""
    flat = values.flatten(2)
    taken = flat.gather(1, atoms[..., None].expand(-1, -1, flat.shape[2]))
    return taken.view(*taken.shape[:2], *values.shape[2:])


def _summed(values: Tensor, atoms: Tensor, count: int) -> Tensor:
    """From a value for each edge to their sum for each atom."""
    flat = values.flatten(2)
    sums = flat.new_zeros(flat.shape[0], count, flat.shape[2]).scatter_add(1, atoms[..., None].expand_as(flat), flat)
    return sums.view(*sums.shape[:2], *values.shape[2:])


def _paths(before: int, after: int) -> range:
    """The degrees of the spherical harmonics that lead from one degree to another."""
    return range(abs(before - after), before + after + 1)


class _Bases(nn.Module):
    """All ways in which a feature can be carried along an edge so that it still turns with the molecule."""

    def __init__(self, degrees: int) -> None:
        super().__init__()
        self._pairs, self._harmonics = list(product(range(degrees), range(degrees))), list(range(2 * degrees - 1))
        for before, after in self._pairs:
            paths = _paths(before, after)
            coupling = torch.zeros(
                len(self._harmonics) ** 2, 2 * before + 1, len(paths), 2 * after + 1, dtype=torch.float64
            )
            for place, degree in enumerate(paths):
                coupling[degree**2 : (degree + 1) ** 2, :, place] = o3.wigner_3j(degree, before, after, torch.float64)
            coupling *= math.sqrt(2 * after + 1)
            self.register_buffer(f"coupling_{before}_{after}", coupling.flatten(2).float(), persistent=False)

    def forward(self, vectors: Tensor) -> dict[tuple[int, int], Tensor]:
        x, y, z = F.normalize(vectors, dim=2).unbind(2)
        harmonics = _spherical_harmonics(self._harmonics[-1], x, y, z)
        return {
            pair: torch.tensordot(harmonics, getattr(self, f"coupling_{pair[0]}_{pair[1]}"), 1) for pair in self._pairs
        }


class _Convolution(nn.Module):
    """A message for each edge. The weight of each path between two channels is a function of the edge's length."""

    def __init__(self, before: Sequence[int], after: Sequence[int]) -> None:
        super().__init__()
        self._after = after
        paths = [
            sum(count * len(_paths(own, degree)) for own, count in enumerate(before)) for degree in range(len(after))
        ]
        self.radial = nn.Sequential(
            *(nn.Linear(1, _RADIAL_WIDTH), nn.LayerNorm(_RADIAL_WIDTH), nn.ReLU()),
            *(nn.Linear(_RADIAL_WIDTH, _RADIAL_WIDTH), nn.LayerNorm(_RADIAL_WIDTH), nn.ReLU()),
        )
        self.weights = nn.ModuleList(
            nn.Linear(_RADIAL_WIDTH, channels * count, bias=False) for channels, count in zip(after, paths, strict=True)
        )

    def forward(self, features: Features, edges: Edges) -> Features:
        sent, radial, messages = [_at(each, edges.senders) for each in features], self.radial(edges.lengths), []
        for degree, (channels, weights) in enumerate(zip(self._after, self.weights, strict=True)):
            carried = [
                (each @ edges.bases[own, degree]).unflatten(3, (-1, 2 * degree + 1)) for own, each in enumerate(sent)
            ]
            by_path = torch.cat([each.flatten(2, 3) for each in carried], dim=2)
            messages.append(weights(radial).unflatten(2, (channels, -1)) @ by_path / by_path.shape[2] ** 0.5)
        return messages


class _Attention(nn.Module):
    """Keys and values are messages, at half the channels. A norm of each feature then is the nonlinearity."""

    def __init__(self, before: Sequence[int], after: Sequence[int], heads: int) -> None:
        super().__init__()
        half, self._heads = [channels // 2 for channels in after], heads
        with_keys = [channels * (2 if degree < len(before) else 1) for degree, channels in enumerate(half)]
        self.messages = _Convolution(before, with_keys)
        self.queries = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in zip(before, half, strict=False))
        joined = [channels + (before[degree] if degree < len(before) else 0) for degree, channels in enumerate(half)]
        self.outputs = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in zip(joined, after, strict=True))
        self.norms = nn.ModuleList(nn.LayerNorm(channels) for channels in after)

    def forward(self, features: Features, edges: Edges) -> Features:
        atoms, values = features[0].shape[1], self.messages(features, edges)
        products = []
        for degree, (query, own) in enumerate(zip(self.queries, features, strict=True)):
            keys, values[degree] = values[degree].chunk(2, dim=2)
            products.append((keys * _at(query(own.mT).mT, edges.receivers)).unflatten(2, (self._heads, -1)).flatten(3))
        joined = torch.cat(products, dim=3)
        weights = _softmax_by_receiver(joined.sum(3) / (joined.shape[3] * self._heads) ** 0.5, edges, atoms)
        outputs = []
        for degree, (value, output, norm) in enumerate(zip(values, self.outputs, self.norms, strict=True)):
            weighted = (value.unflatten(2, (self._heads, -1)) * weights[..., None, None]).flatten(2, 3)
            mixed = output(
                torch.cat([_summed(weighted, edges.receivers, atoms), *features[degree : degree + 1]], 2).mT
            ).mT
            sizes = (mixed.to(norm.weight.dtype).square().sum(3) + _LEAST_SQUARE).sqrt()
            outputs.append(mixed * (norm(sizes).relu() / sizes)[..., None])
        return outputs


def _softmax_by_receiver(scores: Tensor, edges: Edges, atoms: int) -> Tensor:
    present = edges.present[..., None]
    scores = scores.masked_fill(~present, _NEVER)
    places = edges.receivers[..., None].expand_as(scores)
    lowest = scores.new_full((scores.shape[0], atoms, scores.shape[2]), _NEVER)
    powers = (scores - lowest.scatter_reduce(1, places, scores.detach(), "amax").gather(1, places)).exp() * present
    return powers / _at(_summed(powers, edges.receivers, atoms), edges.receivers).clamp(min=1e-6)
