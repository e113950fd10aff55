"""An LSTM over packed sequences, as one dense call for each length.

On a CPU, PyTorch gives dense sequences to oneDNN, but takes packed ones a time step and an operator at a time.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

_LEAST_ROWS_A_CALL = 6  # on average. With fewer, the calls cost more than they save.


def lstm(*arguments: Any) -> tuple[Tensor, ...]:
    """Takes the place of `torch.lstm`, in either of its forms."""
    is_packed = isinstance(arguments[1], Tensor)
    if is_packed and arguments[0].dtype == torch.float32 and not torch.is_autocast_enabled("cpu"):
        batch_sizes = arguments[1]
        if len(batch_sizes.unique_consecutive()) * _LEAST_ROWS_A_CALL <= batch_sizes[0]:
            return _by_length(*arguments)
    return torch.lstm(*arguments)


def _by_length(data: Tensor, batch_sizes: Tensor, states: Sequence[Tensor], *settings: Any) -> tuple[Tensor, ...]:
    """The rows of a packed batch are sorted by length, so those of one length are neighbours."""
    starts = batch_sizes.cumsum(0) - batch_sizes  # of each time step in `data`
    sizes = [*batch_sizes.tolist(), 0]
    groups = [(length, sizes[length], sizes[length - 1]) for length in range(len(batch_sizes), 0, -1)]
    groups = [(length, first, stop) for length, first, stop in groups if first < stop]
    places = [starts[:length, None] + torch.arange(first, stop) for length, first, stop in groups]
    order = torch.cat([each.flatten() for each in places])
    pieces = data.index_select(0, order).split([each.numel() for each in places])

    outputs, hidden, cells = [], [], []
    for piece, (length, first, stop) in zip(pieces, groups, strict=True):
        initial = [state[:, first:stop].contiguous() for state in states]
        dense: Any = (piece.unflatten(0, (length, -1)), initial, *settings, False)  # The last is `batch_first`.
        output, last_hidden, last_cell = torch.lstm(*dense)
        outputs.append(output.flatten(0, 1))
        hidden.append(last_hidden)
        cells.append(last_cell)
    return torch.cat(outputs).index_select(0, order.argsort()), torch.cat(hidden, 1), torch.cat(cells, 1)
