"""`shard_tables=true`: each rank holds some rows of the large embedding tables, and fetches the others that it needs.

A look-up is a round in which every rank says what it wants and serves the others. A rank that is done goes on serving
until all are, so the ranks need not make the same look-ups. The gradients go back after the backward pass.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from rampup.engine.torch import slices
from rampup.engine.torch.sparse import LARGE_TABLE_ROWS, Table, gradient_of_rows
from rampup.errors import InputError

_NOTHING = -1  # in place of a table's number, from a rank that only serves

Function = TypeVar("Function")


def shardable_tables(model: nn.Module) -> list[Table]:
    """The large or sparse ones of torch's own classes that look rows up plainly and share their weight with none."""
    uses = Counter(id(each) for module in model.modules() for each in module.parameters(recurse=False))
    tables: list[Any] = [each for each in model.modules() if type(each) in _SHARDED and "weight" in each._parameters]
    plain = [each for each in tables if each.max_norm is None and not each.scale_grad_by_freq]
    return [
        each
        for each in plain
        if (each.sparse or each.num_embeddings >= LARGE_TABLE_ROWS) and uses[id(each.weight)] == 1
    ]


def keep_own_rows(table: Table, device: torch.device, own_rows: dict[nn.Parameter, Tensor]) -> None:
    """Replaces its weight by this rank's slice, which `own_rows` has if the weight is on the meta device."""
    weight: Any = table.weight
    rows = slices.own_rows(len(weight))
    own = (
        own_rows.pop(weight).to(device)
        if weight.is_meta
        else weight.detach()[rows.start : rows.stop].to(device, copy=True)
    )
    table.weight = nn.Parameter(own, weight.requires_grad)
    slices.mark_as_slice(table.weight, len(weight))


@dataclass
class _Served:
    """What a round moved for one table, which its gradients retrace."""

    table: Any
    rows: Tensor  # of this rank's slice, that others asked for
    asked: list[int]  # by this rank, of each
    served: list[int]
    vectors: Tensor  # that this rank got


class _Whole(NamedTuple):
    vectors: Tensor
    checksum: float


class Exchange:
    """From here on, the tables look their rows up through it."""

    def __init__(self, tables: list[Table], device: torch.device) -> None:
        self._tables, self._device = tables, device
        self._group: Any = dist.new_group()  # apart from the collectives of FSDP and of batch norm
        self._size, self._rank = dist.get_world_size(), dist.get_rank()
        self._served: list[_Served] = []
        self._wholes: dict[tuple[int, bool], _Whole] | None = None  # of the current call, if there is one
        for number, table in enumerate(tables):
            vars(table).update(_exchange=self, _number=number)
            table.__class__ = _SHARDED[type(table)]

    @contextmanager
    def serving(self) -> Iterator[None]:
        """For a call of the workload's, with its backward pass if it has one. All ranks must enter this together."""
        before, self._wholes = [_slice_of(table).grad for table in self._tables], {}
        for table in self._tables:
            _slice_of(table).grad = None
        try:
            yield
            self.serve_the_others()
            self._require_only_look_ups()
            for table, gradient in zip(self._tables, before, strict=True):
                _slice_of(table).grad = gradient
            self._return_gradients()
        finally:
            self._served, self._wholes = [], None

    def serve_the_others(self) -> None:
        """Returns once no rank wants any more rows. It must come before any other collective."""
        while self._round(_NOTHING, None) is not None:
            pass

    def serve_before(self, layers: Iterable[nn.Module]) -> None:
        for layer in layers:
            layer.register_forward_pre_hook(_uncompiled(lambda *_: self.serve_the_others()), prepend=True)

    def fetch(self, number: int, ids: Tensor) -> Tensor:
        """Gives the rows of sorted, distinct `ids`."""
        if len(ids) and not 0 <= ids[0] <= ids[-1] < self._tables[number].num_embeddings:
            raise IndexError("index out of range in self")
        vectors = self._round(number, ids.long())
        assert vectors is not None
        return vectors

    def whole(self, number: int) -> Tensor:
        """What `table.weight` is: all rows, fetched; or outside the loss and the metrics, the sharded tensor."""
        table, key = self._tables[number], (number, torch.is_grad_enabled())
        if self._wholes is None:
            return slices.as_sharded(_slice_of(table), table.num_embeddings)
        if key not in self._wholes:
            vectors = self.fetch(number, torch.arange(table.num_embeddings, device=self._device))
            self._wholes[key] = _Whole(vectors, _checksum(vectors))
        return self._wholes[key].vectors

    def _round(self, number: int, ids: Tensor | None) -> Tensor | None:
        """Gives this rank's rows, or None if no rank wanted any."""
        counts = [0] * self._size
        if ids is not None:
            each = len(slices.own_rows(self._tables[number].num_embeddings, rank=0))
            counts = torch.bincount(ids // each, minlength=self._size).tolist()
        trains = ids is not None and torch.is_grad_enabled() and _slice_of(self._tables[number]).requires_grad
        requests = self._gathered([number, trains, *counts])
        nothing = torch.empty(0, dtype=torch.int64, device=self._device)
        answer = None
        for wanted in sorted({request[0] for request in requests} - {_NOTHING}):
            table, is_own = self._tables[wanted], ids is not None and wanted == number
            asked = counts if is_own else [0] * self._size
            served = [request[2 + self._rank] if request[0] == wanted else 0 for request in requests]
            rows = self._swapped(ids if is_own and ids is not None else nothing, asked, served)
            rows -= slices.own_rows(table.num_embeddings).start
            vectors = self._swapped(_slice_of(table).detach().index_select(0, rows), served, asked)
            if any(request[0] == wanted and request[1] for request in requests):
                self._served.append(_Served(table, rows, asked, served, vectors.requires_grad_(is_own and trains)))
            answer = vectors if is_own or answer is None else answer
        return answer

    def _return_gradients(self) -> None:
        """Adds each rank's gradient over the number of ranks, as DDP does. Rows that got none stay untouched."""
        if not self._served:
            return
        by_rank = self._gathered([each.vectors.grad is not None for each in self._served])
        for each, senders in zip(self._served, zip(*by_rank, strict=True), strict=True):
            if not any(senders):
                continue
            own = torch.zeros_like(each.vectors) if each.vectors.grad is None else each.vectors.grad
            values, rows = self._swapped(own / self._size, each.asked, each.served), each.rows
            if not all(senders):
                sent = torch.tensor(senders, dtype=torch.bool).repeat_interleave(torch.tensor(each.served))
                values, rows = values[sent.to(self._device)], rows[sent.to(self._device)]
            _add_gradient(each.table, rows, values)

    def _require_only_look_ups(self) -> None:
        fix = "Leave shard_tables out, and use strategy=ddp."
        if any(_slice_of(table).grad is not None for table in self._tables):
            raise InputError(f"The loss reads a sharded table through parameters(), which gives one rank's rows. {fix}")
        for whole in (self._wholes or {}).values():
            if abs(_checksum(whole.vectors) - whole.checksum) > 0:
                raise InputError(f"The loss or a metric changes a sharded table's weight, which would be lost. {fix}")

    def _gathered(self, numbers: list[int]) -> list[list[int]]:
        everyones = torch.zeros(self._size, len(numbers), dtype=torch.int64)
        everyones[self._rank] = torch.tensor(numbers)
        dist.all_reduce(everyones, group=self._group)
        return everyones.tolist()

    def _swapped(self, rows: Tensor, sent: list[int], received: list[int]) -> Tensor:
        answer = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(answer, rows.contiguous(), received, sent, group=self._group)
        return answer


def _checksum(vectors: Tensor) -> float:
    return float(vectors.detach().sum())


def _slice_of(table: Any) -> Tensor:
    own: Tensor = table._parameters["weight"]
    return own


def _add_gradient(table: Table, rows: Tensor, values: Tensor) -> None:
    weight = _slice_of(table)
    if not table.sparse:
        weight.grad = (torch.zeros_like(weight) if weight.grad is None else weight.grad).index_add_(0, rows, values)
        return
    if table.padding_idx is not None:
        touched = (rows != table.padding_idx - slices.own_rows(table.num_embeddings).start) | values.any(1)
        rows, values = rows[touched], values[touched]
    if weight.grad is not None:
        rows, values = torch.cat([weight.grad._indices()[0], rows]), torch.cat([weight.grad._values(), values])
    weight.grad = gradient_of_rows(rows, values, weight.shape)


def _uncompiled(function: Function) -> Function:
    return cast(Function, torch.compiler.disable(function))


class _Sharded(nn.Module):
    _exchange: Exchange
    _number: int
    padding_idx: int | None
    num_embeddings: int

    @property
    @_uncompiled
    def weight(self) -> Tensor:
        return self._exchange.whole(self._number)

    def _fetched(self, ids: Tensor) -> tuple[Tensor, Tensor, int | None]:
        """Gives the rows of `ids` as a small table, the ids in that, and its padding row."""
        distinct, places = ids.unique(return_inverse=True)
        padding = [] if self.padding_idx is None else (distinct == self.padding_idx).nonzero().flatten().tolist()
        return places.to(ids.dtype), self._exchange.fetch(self._number, distinct), next(iter(padding), None)

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = slices.as_sharded(_slice_of(self), self.num_embeddings)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *rest: Any) -> None:
        if (name := f"{prefix}weight") in state_dict:
            state_dict[name] = slices.local(state_dict[name])
        super()._load_from_state_dict(state_dict, prefix, *rest)


class ShardedEmbedding(_Sharded, nn.Embedding):  # type: ignore[override]
    @_uncompiled
    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(*self._fetched(input))


class ShardedEmbeddingBag(_Sharded, nn.EmbeddingBag):  # type: ignore[override]
    @_uncompiled
    def forward(self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None) -> Tensor:
        places, vectors, padding = self._fetched(input)
        options: dict[str, Any] = {"mode": self.mode, "include_last_offset": self.include_last_offset}
        return F.embedding_bag(
            places, vectors, offsets, per_sample_weights=per_sample_weights, padding_idx=padding, **options
        )


_SHARDED: dict[type, type] = {nn.Embedding: ShardedEmbedding, nn.EmbeddingBag: ShardedEmbeddingBag}
