"""Cutting off the padding that all rows of a batch share, where the loss is shown not to depend on it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from rampup.engine.torch.staging import stage
from rampup.engine.torch.temporary_changes import replaced
from rampup.loader.batch import map_leaves
from rampup.loader.feed import Feed
from rampup.loader.lengths import holds_ids, lengths_of
from rampup.loader.order import Span
from rampup.loader.sources import Arrays, Items

_SAMPLED_ROWS = 64
_CHECKED_ROWS = 8  # the shortest of those
_ROUNDING = 1e-5  # A guess at how far a float32 loss moves when sums get shorter.
_NEAR_ZERO, _TRAINED_SIZE = 1e-3, 0.1  # of a weight. Both are guesses.


@dataclass(frozen=True)
class Padding:
    width: int  # to which every row was padded
    values: tuple[int, ...]  # that fill each array of ids, in the batch's order

    def trim(self, batch: Any) -> Any:
        ids = _padded_ids(batch, self.width)
        if len(ids) != len(self.values):
            return batch
        in_use = np.any([(each != value).any(axis=0) for each, value in zip(ids, self.values, strict=True)], axis=0)
        length = 1 + int(np.flatnonzero(in_use).max(initial=0))

        def cut(leaf: Any) -> Any:
            if tuple(getattr(leaf, "shape", ()))[1:2] != (self.width,):
                return leaf
            return leaf[:, :length].contiguous() if isinstance(leaf, torch.Tensor) else leaf[:, :length]

        return map_leaves(cut, batch)


@contextmanager
def without_zero_weights(model: torch.nn.Module) -> Iterator[None]:
    """Fills the weights that start near zero with noise for a while, since they hide what goes into them."""
    generator = torch.Generator().manual_seed(0)
    weights = [each for each in model.parameters() if each.is_floating_point() and not torch.nn.parameter.is_lazy(each)]
    hiding = [each for each in weights if bool((each.abs() < _NEAR_ZERO).all())]
    noises = [_TRAINED_SIZE * torch.randn(each.shape, generator=generator).to(each) for each in hiding]
    with replaced((weight, "data", noise) for weight, noise in zip(hiding, noises, strict=True)):
        yield


def ignored_padding(feed: Feed, loss: Callable[[Any], Any], device: torch.device) -> Padding | None:
    """Finds the padding of a few short rows. Gives None unless `loss(batch)` is the same without it."""
    assert isinstance(feed.source, Arrays | Items)
    lengths = lengths_of(feed.source, np.arange(min(len(feed), _SAMPLED_ROWS)))
    spans = [Span(0, row, row + 1) for row in np.argsort(lengths, kind="stable")[:_CHECKED_ROWS].tolist()]
    in_order = replace(feed.alone(), shuffle=False, pad_to=2, workers=0)  # A model may squeeze a single row.
    (shortest,) = in_order.shares(spans[:1])
    width = max((each.shape[1] for each in _padded_ids(shortest.data)), default=0)
    padding = Padding(width, tuple(int(each[0, -1]) for each in _padded_ids(shortest.data, width)))
    if not padding.values or _padded_ids(padding.trim(shortest.data), width):
        return None
    try:
        whole = [loss(share.data) for share in stage(in_order, spans, device)]
        trimmed = [loss(share.data) for share in stage(replace(in_order, trim=padding.trim), spans, device)]
        torch.testing.assert_close(trimmed, whole, rtol=_ROUNDING, atol=0)
    except Exception:  # A model that needs the full width may fail in any way.
        return None
    return padding


def _padded_ids(batch: Any, width: int | None = None) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return [np.asarray(leaf) for leaf in leaves if holds_ids(leaf, axes=2) and width in (None, leaf.shape[1])]
