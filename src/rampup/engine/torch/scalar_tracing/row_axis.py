"""Where the batch's rows are in the result of a torch operation, or that the operation has mixed them.

Where sizes alone leave a doubt, the axis is unknown. A wrong axis would have sound losses refused.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Rows(NamedTuple):
    """A tensor in which each element belongs to one row."""

    axis: int | None
    uneven: bool = False  # Rows have different numbers of elements, as after `x[mask]`.


class Mixed(NamedTuple):
    """A value that depends on several rows in a way that does not add up over parts of a batch."""

    flaw: str  # It completes "The loss is one scalar that ...".


@dataclass
class Call:
    """One torch operation. Its name has no underscores around it, so `add_` and `__add__` are `add`."""

    func: Callable[..., Any]
    name: str
    args: Sequence[Any]
    kwargs: dict[str, Any]

    def argument(self, place: int, *names: str, default: Any = None) -> Any:
        if place < len(self.args):
            return self.args[place]
        return next((self.kwargs[name] for name in names if name in self.kwargs), default)

    @property
    def first(self) -> Any:
        return self.argument(0, "input", "tensors", "data")


class Operand(NamedTuple):
    """An argument that holds rows."""

    tensor: Tensor
    rows: Rows


Found = int | Rows | Mixed | None  # What a rule finds. A number is the row axis, and None leaves it open.

# For operations that combine the elements along `dim`: that argument's place, and its default. None is all axes.
_ALONG: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(("sum", "nansum", "mean", "nanmean", "count_nonzero", "prod", "any", "all"), (1, None)),
    **dict.fromkeys(("max", "min", "amax", "amin", "aminmax", "argmax", "argmin", "median", "nanmedian"), (1, None)),
    **dict.fromkeys(("std", "var", "std_mean", "var_mean", "logsumexp", "logcumsumexp"), (1, None)),
    **dict.fromkeys(("softmax", "log_softmax", "softmin", "cumsum", "cumprod", "cummax", "cummin", "mode"), (1, -1)),
    **dict.fromkeys(("norm", "linalg_norm", "linalg_vector_norm", "quantile", "nanquantile"), (2, None)),
    **dict.fromkeys(("topk", "kthvalue", "diff"), (2, -1)),
    **dict.fromkeys(("normalize", "cosine_similarity"), (2, 1)),
}
_CUTS = {"split": 2, "split_with_sizes": 2, "chunk": 2, "tensor_split": 2, "narrow": 1, "unbind": 1, "select": 1}
_RESHAPES = {"view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "ravel", "squeeze"}
_TRANSPOSES = {"transpose", "swapaxes", "swapdims", "permute", "movedim", "moveaxis", "t", "T", "mT"}
_RESIZES = {"cat", "concat", "concatenate", "repeat", "repeat_interleave", "tile", "index_select", "gather", "pad"}
_PRODUCTS = {"matmul", "mm", "bmm", "mv", "dot", "linear"}
_STATISTICS = {"bincount", "histc", "histogram", "unique", "unique_consecutive", "cov", "corrcoef", "pdist"}
_SELECTIONS = {"masked_select", "nonzero", "argwhere", "pack_padded_sequence"}
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
_BROADCASTS = {"and", "or", "xor", "rdiv", "rpow", "max", "min", "where", "expand", "expand_as", "broadcast_tensors"}
_PAIRS = Mixed("compares each row with the batch's other rows")
_PICKS = Mixed("picks some of the batch's rows by their place")


def in_batch(tensor: Tensor, rows: int, rows_first: bool) -> Rows | Mixed:
    """Finds the rows in a tensor of the batch. Only a user's `collate` can put them on another axis than the first."""
    if tensor.ndim == 0:
        return Mixed("uses a number that the batch holds for all its rows")
    axes = [axis for axis, size in enumerate(tensor.shape) if size == rows]
    if rows_first or tensor.ndim == 1:
        return Rows(0, uneven=0 not in axes)
    return Rows(axes[0] if len(axes) == 1 else None, uneven=not axes)


def reduced_axes(call: Call, ndim: int) -> list[int] | None:
    """The axes along which the operation combines elements, if it is one that does."""
    if call.name not in _ALONG:
        return None
    place, default = _ALONG[call.name]
    dim = call.argument(place, "dim", "axis", default=default)
    if isinstance(dim, Tensor):  # `torch.max(a, b)`
        return None
    if dim is None or isinstance(dim, bool) or ndim == 0:
        return list(range(ndim))
    return sorted({each % ndim for each in ([dim] if isinstance(dim, int) else dim)}) or list(range(ndim))


def covers_rows(axes: list[int], operand: Operand) -> bool:
    return len(axes) == operand.tensor.ndim or operand.rows.axis in axes


def after(call: Call, operands: list[Operand], output: Tensor, number: int, rows: int) -> Rows | Mixed:
    """Where the rows are in the operation's `number`th output, for a batch of `rows`."""
    found = _axis(call, operands, output, number, rows)
    if isinstance(found, Mixed):
        return found
    if output.ndim == 0:
        one_row = rows == 1 and all(each.tensor.numel() == 1 for each in operands)
        return Rows(None) if one_row else Mixed(f"takes {call.name} over the batch's rows")
    if isinstance(found, Rows):
        return found
    if found is None:
        return _guessed(output.shape, rows, uneven=any(each.rows.uneven for each in operands))
    size = output.shape[found]
    alike = [uneven for tensor, (axis, uneven) in operands if axis is not None and tensor.shape[axis] == size]
    if alike:
        return Rows(found, uneven=any(alike))
    return Rows(found, size % rows != 0 or (size != rows and any(each.rows.uneven for each in operands)))


def _guessed(shape: torch.Size, rows: int, uneven: bool) -> Rows:
    """Takes the one axis whose size is a multiple of the rows, where no rule has named the axis."""
    if len(shape) == 1:  # With one row, its axis may have been squeezed away.
        return Rows(0 if rows > 1 else None, uneven)
    fitting = [axis for axis, size in enumerate(shape) if size % rows == 0]
    return Rows(fitting[0] if len(fitting) == 1 and not uneven else None, uneven)


def _axis(call: Call, operands: list[Operand], output: Tensor, number: int, rows: int) -> Found:
    name, (source, (axis, _)) = call.name, operands[0]
    if name in _SELECTIONS or (name == "where" and len(call.args) == 1):
        return Rows(0, uneven=True)
    if name == "pad_packed_sequence":
        return Rows(None if number == 0 else 0)
    if name == "index_select" and source is not call.first:
        return int(call.argument(1, "dim") % output.ndim)
    if name in _STATISTICS:
        return Mixed(f"takes {name} over the batch's rows")
    if name == "getitem":
        return _indexed(call, operands[0], output, rows)
    if name in _PRODUCTS or name == "cdist":
        return _multiplied(call, operands, output)
    if name == "einsum" and isinstance(call.first, str):
        return _by_letters(call, operands)
    if name in _RECURRENT and number > 0:
        return 1  # The states are (layers, rows, features), even with `batch_first`.
    if (axes := reduced_axes(call, source.ndim)) is not None:
        return _reduced(name, operands[0], axes, output)
    if axis is None:
        return _aligned(name, operands, output)
    if name in _CUTS:
        return _cut(call, source, axis, output, rows)
    if name in ("stack", "unsqueeze"):
        return axis + int(call.argument(1, "dim", "axis", default=0) % output.ndim <= axis)
    if name in _TRANSPOSES:
        return _transposed(call, source.ndim, axis)
    if name in _RESHAPES:
        return _reshaped(source.shape, axis, output.shape, rows)
    return _aligned(name, operands, output)


def _reduced(name: str, operand: Operand, axes: list[int], output: Tensor) -> int | Mixed | None:
    source, axis = operand.tensor, operand.rows.axis
    offsets = name in ("cumsum", "diff") and not source.is_floating_point()
    if covers_rows(axes, operand) and source.ndim and not offsets:
        return Mixed(f"takes {name} over the batch's rows")
    return axis if axis is None or output.ndim == source.ndim else axis - sum(each < axis for each in axes)


def _cut(call: Call, source: Tensor, axis: int, output: Tensor, rows: int) -> int | Mixed | None:
    dim = call.argument(_CUTS[call.name], "dim", default=0) % source.ndim
    if output.ndim >= source.ndim:
        return _sliced(source.shape[axis], output, axis, rows)
    if dim == axis:
        return None if rows == 1 else _PICKS
    return axis - 1 if dim < axis else axis


def _aligned(name: str, operands: list[Operand], output: Tensor) -> int | Mixed | None:
    """For any other operation: the axis in the output that all operands point to."""
    axes, broadcast = set(), False
    for tensor, (axis, _) in operands:
        if axis is None:
            continue
        shifted = axis + output.ndim - tensor.ndim
        if _is_pointwise(name):
            axes.add(shifted)
            broadcast |= tensor.numel() < output.numel() and tensor.shape[axis] > 1
        elif name in ("embedding", "one_hot") or (name in _RESIZES and shifted == axis):
            axes.add(axis)
        else:
            axes |= {
                each for each in (axis, shifted) if 0 <= each < output.ndim and output.size(each) == tensor.size(axis)
            }
    if len(axes) > 1 and broadcast:
        return _PAIRS
    return axes.pop() if len(axes) == 1 else None


@cache
def _is_pointwise(name: str) -> bool:
    if name in _BROADCASTS:
        return True
    packet = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else []  # type: ignore[union-attr]
    return any(torch.Tag.pointwise in getattr(packet, each).tags for each in overloads)


def _transposed(call: Call, ndim: int, axis: int) -> int:
    """Does the same to an empty tensor in which only the row axis is longer than 1."""
    marked = torch.empty([2 if each == axis else 1 for each in range(ndim)], device="meta")
    moved = getattr(marked, call.name)
    if callable(moved):
        moved = moved(*call.args[1:], **call.kwargs)
    return int(moved.shape.index(2))


def _reshaped(before: torch.Size, axis: int, shape: torch.Size, rows: int) -> int | None:
    if axis == 0 and shape and (shape[0] == before[0] or (shape[0] % rows == 0 and rows > 1)):
        return 0 if shape[0] >= before[0] or rows not in shape[1:] else None
    outer = math.prod(before[:axis])
    kept = [each for each, size in enumerate(shape) if size == before[axis] and math.prod(shape[:each]) == outer]
    return kept[0] if len(kept) == 1 else None


def _sliced(before: int, output: Tensor, axis: int, rows: int) -> int | Mixed:
    """Refuses a slice that leaves rows out. One may undo a `cat` of several views of each row."""
    size = output.shape[axis]
    return axis if size == before or (size > 0 and size % rows == 0) else _PICKS


def _indexed(call: Call, operand: Operand, output: Tensor, rows: int) -> Found:
    source, index = call.args
    parts = index if isinstance(index, tuple) else (index,)
    axis = operand.rows.axis
    if operand.tensor is not source:  # A look-up in a table
        if _is_mask(operand.tensor):
            return Rows(0 if operand.tensor is parts[0] else None, uneven=True)
        return axis if len(parts) == 1 else None
    if axis is None:
        return Rows(0, uneven=True) if _is_mask(parts[0]) and parts[0].ndim > 1 else None
    return _indexed_rows(source, axis, parts, output, rows)


def _indexed_rows(source: Tensor, axis: int, parts: Sequence[Any], output: Tensor, rows: int) -> Found:
    """Follows the parts of an index up to the one that applies to the row axis."""
    widths = [_axes_taken(part) for part in parts]
    taken = made = 0  # axes of the source and of the output
    for part, width in zip(parts, widths, strict=True):
        width = source.ndim - sum(widths) if part is ... else width
        is_plain = part is None or part is ... or isinstance(part, slice)
        if taken + width > axis:
            if is_plain:
                break
            return _picked(part, made, rows)
        if is_plain:
            made += width if part is ... else 1
        elif not _is_number(part):
            return None
        taken += width
    return _sliced(source.shape[axis], output, made + axis - taken, rows)


def _picked(part: Any, axis: int, rows: int) -> Found:
    """Where the rows are once a number, a mask or a list of places has chosen among them."""
    if _is_number(part):
        return None if rows == 1 else _PICKS
    if _is_mask(part):
        return Rows(axis, uneven=True)
    return axis if getattr(part, "ndim", 1) == 1 else None


def _axes_taken(part: Any) -> int:
    if part is None or part is ...:
        return 0
    return int(part.ndim) if _is_mask(part) else 1


def _is_number(part: Any) -> bool:
    return isinstance(part, int) or (isinstance(part, Tensor) and part.ndim == 0)


def _is_mask(part: Any) -> bool:
    return isinstance(part, Tensor) and part.dtype == torch.bool


def _multiplied(call: Call, operands: list[Operand], output: Tensor) -> int | Mixed | None:
    """A matrix product sums over one axis of each side. With rows on both others, it compares rows."""
    left, right = call.first, call.argument(1, "other", "mat2", "weight", "x2")
    inner = -1 if call.name in ("linear", "cdist") or right.ndim == 1 else -2
    axes: set[int] = set()
    summed = False
    for side, contracted in ((left, -1), (right, inner)):
        axis = next((each.rows.axis for each in operands if each.tensor is side), None)
        if axis is None:
            continue
        place = axis - side.ndim
        if place == contracted:
            summed = True
        elif place < -2 or (side is left and not axes):
            axes.add(output.ndim + place + (min(left.ndim, right.ndim) == 1))
        else:
            axes.add(output.ndim - 1)
    if summed and not axes:
        return Mixed(f"sums over the batch's rows in {call.name}")
    return _PAIRS if len(axes) > 1 else axes.pop() if axes else None


def _by_letters(call: Call, operands: list[Operand]) -> int | Mixed | None:
    inputs, arrow, result = call.first.replace(" ", "").partition("->")
    if "." in inputs or not arrow:
        return None
    tensors = call.args[1] if isinstance(call.args[1], list | tuple) else call.args[1:]
    letters = {
        word[operand.rows.axis]
        for word, tensor in zip(inputs.split(","), tensors, strict=True)
        for operand in operands
        if operand.tensor is tensor and operand.rows.axis is not None
    }
    kept = [result.index(letter) for letter in letters if letter in result]
    if letters and not kept:
        return Mixed("sums over the batch's rows in einsum")
    return _PAIRS if len(kept) > 1 else kept[0] if kept else None
