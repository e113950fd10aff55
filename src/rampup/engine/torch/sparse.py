"""Embedding tables of which a step updates only the rows that it touched."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from rampup.distributed.collectives import Ranks
from rampup.engine.torch.kernels import coalesce
from rampup.engine.torch.slices import is_slice

LARGE_TABLE_ROWS = 10_000  # A guess at the size from which a step touches few of a table's rows.
_DENSE = -1  # in place of the number of touched rows, for a dense gradient

Table = nn.Embedding | nn.EmbeddingBag


def large_tables(model: nn.Module) -> list[Table]:
    large = [table for table in trained_tables(model) if table.num_embeddings >= LARGE_TABLE_ROWS]
    return [table for table in large if not table.scale_grad_by_freq and getattr(table, "mode", None) != "max"]


def sparse_weights(model: nn.Module) -> list[Tensor]:
    """The weights of the tables that have sparse gradients, each once."""
    return list({id(table.weight): table.weight for table in trained_tables(model) if table.sparse}.values())


def trained_tables(model: nn.Module) -> list[Table]:
    return [module for module in model.modules() if isinstance(module, Table) and module.weight.requires_grad]


def average_over_ranks(weights: Sequence[Tensor], ranks: Ranks, without_waiting: bool) -> None:
    """Gives every rank the mean gradient of each table, with each row's sum in one place. Only touched rows travel.

    DDP would do this over gloo but not over NCCL. A rank may not have used a table at all, or may have a dense
    gradient for it because the weights are tied to an output layer, so the ranks first compare notes.
    """
    merged = summed_in_place if without_waiting else coalesce
    shared = [weight for weight in weights if not is_slice(weight)] if ranks.size > 1 else []
    if shared:
        if not without_waiting:
            _merge(shared, merged)  # Then fewer rows travel.
        sizes = torch.tensor([_size(weight.grad) for weight in shared])
        for weight, by_rank in zip(shared, torch.stack(ranks.gather_tensor(sizes), dim=1).tolist(), strict=True):
            if _DENSE in by_rank:
                weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                dist.all_reduce(weight.grad.div_(ranks.size))
            elif any(by_rank):
                weight.grad = _exchange(weight, by_rank, ranks)
    _merge(weights, merged)


def _merge(weights: Sequence[Tensor], merged: Callable[[Tensor], Tensor]) -> None:
    for weight in weights:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = merged(weight.grad)


def summed_in_place(gradient: Tensor) -> Tensor:
    """Sorts the rows, and adds up the entries of each in its first, leaving zeros in the others.

    `coalesce` would drop those, and so would have to wait for the device to learn how many remain.
    """
    rows, order = gradient._indices()[0].sort(stable=True)
    values = gradient._values().index_select(0, order)
    summed = torch.zeros_like(values).index_add_(0, _first_places(rows), values)
    return gradient_of_rows(rows, summed, gradient.shape)


def _first_places(sorted_rows: Tensor) -> Tensor:
    return torch.searchsorted(sorted_rows, sorted_rows)


def gradient_of_rows(rows: Tensor, values: Tensor, shape: torch.Size) -> Tensor:
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


def _size(gradient: Tensor | None) -> int:
    return 0 if gradient is None else gradient._nnz() if gradient.is_sparse else _DENSE


def _exchange(weight: Tensor, counts: list[int], ranks: Ranks) -> Tensor:
    rows = torch.zeros(max(counts), dtype=torch.int64, device=weight.device)
    values = weight.new_zeros(max(counts), weight.shape[1])
    if weight.grad is not None:
        rows[: weight.grad._nnz()] = weight.grad._indices()[0]
        values[: weight.grad._nnz()] = weight.grad._values() / ranks.size
    rows, values = (
        torch.cat([part[:count] for part, count in zip(ranks.gather_tensor(padded), counts, strict=True)])
        for padded in (rows, values)
    )
    return gradient_of_rows(rows, values, weight.shape)


@contextmanager
def only_touched_rows(weights: Sequence[Tensor], optimizer: Optimizer) -> Iterator[None]:
    """Shows the optimizer each table as a small dense one that holds just the touched rows.

    So any optimizer, fused or the user's own, updates those rows and their state, and leaves all others alone.
    A row that the gradient lists several times is updated as often, from the same values and to the same.
    """
    shrunk = []
    for weight in weights:
        if (gradient := weight.grad) is not None and gradient.is_sparse:
            rows, state = gradient._indices()[0], optimizer.state[weight]
            whole = {name: value for name, value in state.items() if _is_per_element(value, weight)}
            shrunk.append((weight, weight.data, gradient, rows, whole))
            state.update({name: value.index_select(0, rows) for name, value in whole.items()})
            weight.grad = None
            weight.data = weight.data.index_select(0, rows)
            values = gradient._values()
            weight.grad = values if gradient.is_coalesced() else values.index_select(0, _first_places(rows))
    try:
        yield
    finally:
        for weight, table, gradient, rows, whole in shrunk:
            state = optimizer.state[weight]
            for name, value in state.items():
                if _is_per_element(value, weight):
                    target = whole[name] if name in whole else torch.zeros_like(table, dtype=value.dtype)
                    state[name] = target.index_copy_(0, rows, value)
            weight.grad = None
            weight.data = table.index_copy_(0, rows, weight.data)
            weight.grad = gradient


def _is_per_element(value: object, weight: Tensor) -> bool:
    return isinstance(value, Tensor) and value.shape == weight.shape
