"""Embedding tables of which a step updates only the rows that it touched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from rampup.distributed.collectives import Ranks
from rampup.engine.torch.kernels import coalesce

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


def average_over_ranks(weights: Sequence[Tensor], ranks: Ranks) -> None:
    """Gives every rank the mean gradient of each table, coalesced. Only touched rows travel.

    DDP would do this over gloo but not over NCCL. A rank may not have used a table at all, or may have a dense
    gradient for it because the weights are tied to an output layer, so the ranks first compare notes.
    """
    for weight in weights:
        if weight.grad is not None and weight.grad.is_sparse:
            weight.grad = coalesce(weight.grad)
    if ranks.size == 1 or not weights:
        return
    sizes = torch.tensor([_size(weight.grad) for weight in weights], device=ranks.device)
    for weight, by_rank in zip(weights, torch.stack(ranks.gather_tensor(sizes), dim=1).tolist(), strict=True):
        if _DENSE in by_rank:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
            dist.all_reduce(weight.grad.div_(ranks.size))
        elif any(by_rank):
            weight.grad = _exchange(weight, by_rank, ranks)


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
    return coalesce(torch.sparse_coo_tensor(rows[None], values, weight.shape, check_invariants=False))


@contextmanager
def only_touched_rows(weights: Sequence[Tensor], optimizer: Optimizer) -> Iterator[None]:
    """Shows the optimizer each table as a small dense one that holds just the touched rows.

    So any optimizer, fused or the user's own, updates those rows and their state, and leaves all others alone.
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
            weight.grad = gradient._values()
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
