"""Watches a loss or a metric being computed, to learn what a scalar result has reduced and by which weight."""

import dataclasses
import inspect
import math
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from rampup.engine.followed_numbers import Followed, followed
from rampup.engine.scalars import Form, Scalar
from rampup.engine.torch.reduction import as_number, is_scalar
from rampup.engine.torch.scalar_tracing import reduced_rules, reductions, row_axis, torch_losses
from rampup.engine.torch.scalar_tracing.reduced_rules import ARITHMETIC, CASTS, MEANS, SUMS, ReducedRules
from rampup.engine.torch.scalar_tracing.reductions import Reduced, Term, precise
from rampup.engine.torch.scalar_tracing.row_axis import Call, Mixed, Operand, Rows


class Drawn:
    """Made without the batch but in its length, as `torch.randn(len(x), 8)` is. Its sum grows with the rows."""


Known = Rows | Reduced | Mixed | Drawn | None  # None does not depend on the rows.
Inputs = list[tuple[Any, Known]]  # those of an operation's arguments that do

_PLAIN_NUMBERS = (int, float, np.float64)
_DIVISIONS = {"div", "divide", "true_divide", "truediv"}
_SIZES = {"len", "size", "shape", "numel", "nelement"}
_NUMBERS = {"item", "float", "int", "index", "bool", "is_nonzero", "equal", "allclose", "contains"}
_ARRAYS = {"numpy", "array", "tolist", "dlpack"}
_FROM_PYTHON = {"tensor", "as_tensor", "asarray", "new_tensor", "scalar_tensor"}
_DRAWS = {"rand", "randn", "randint", "normal", "ones", "new_ones"}
_OF_A_SIZE = {"arange", "zeros", "ones", "empty", "rand", "randn"}
_TO_A_SIZE = {"view", "reshape", "expand", "repeat", "narrow", "pad"}
_SCATTERS = {"index_add", "index_put", "scatter_add", "scatter_reduce", "index_reduce"}
_OUTSIDE = Mixed("was computed outside PyTorch, such as by NumPy or scikit-learn, where its weight cannot be seen")


class _Entry(NamedTuple):
    tensor: weakref.ref[Tensor]
    known: Known
    grad_fn: Any  # of a reduced value, to notice if a custom autograd function has replaced it


class Watch(TorchFunctionMode):
    """Follows one call. The call computes what it would have, and the totals are built beside it."""

    def __init__(self, batch: Any, rows: int, rows_first: bool) -> None:
        super().__init__()
        self._rows = rows
        self._entries: dict[int, _Entry] = {}
        self._lengths = {rows}  # of the batch's tensors
        self._counts: list[Tensor | float] = []  # sizes and sums that the code has read, and may divide by
        self._floats: list[tuple[float, Reduced | Mixed]] = []  # what `float()` and `item()` have returned
        self._arrays: list[tuple[Any, bytes, Reduced]] = []  # what `numpy()` has given for a scalar, and its bytes
        self._counted = False  # A number that depends on the rows has reached Python.
        self._later_numbers: set[float] = set()  # those that it has then used, and what a penalty is divided by
        self._measured = False  # The code has read the size of a tensor of rows.
        self._lost = False  # Values of the rows have gone to NumPy or into lists.
        self._opaque = False  # The batch holds more than tensors.
        for leaf in _leaves(batch, set()):
            if not isinstance(leaf, Tensor):
                self._opaque = True
            elif leaf.is_nested:
                self._note(leaf, Rows(0, uneven=True))
            else:
                self._note(leaf, row_axis.in_batch(leaf, rows, rows_first))
                self._lengths.update(leaf.shape[:1])
        self._leaked = self._opaque

    def run(self, function: Callable[..., Any], *arguments: Any) -> Any:
        may_compile = "torch._dynamo" in sys.modules  # Compiled parts of the model would hide their operations.
        with torch.compiler.set_stance("force_eager") if may_compile else nullcontext(), self:
            return function(*arguments)

    def is_scalar(self, value: Any) -> bool:
        """Whether it is one number for the batch. With one row, only its history tells it from that row's value."""
        if self._rows == 1 and isinstance(value, Tensor) and value.numel() == 1:
            known = self._known(value)
            if isinstance(known, Rows) or (isinstance(known, Reduced) and known.terms):
                return isinstance(known, Reduced)
        return is_scalar(value, self._rows)

    def scalar(self, value: Any) -> Scalar:
        """A scalar that the call has returned, as a total and a weight, or with the reason why it has none."""
        found = self._scalar(value)
        if isinstance(found, Mixed):
            return dataclasses.replace(self._over_rows(value, Form()), flaw=found.flaw)
        factors = (*found.form.factors, *sorted(self._later_numbers))
        return dataclasses.replace(found, form=dataclasses.replace(found.form, factors=factors))

    def _scalar(self, value: Any) -> Scalar | Mixed:
        known = self._known(value)
        if isinstance(value, np.ndarray):  # It may have been changed in place.
            unchanged = (each for array, read, each in self._arrays if array is value and read == value.tobytes())
            known = next(unchanged, None)
        if isinstance(known, Mixed):
            return known
        if isinstance(known, Reduced) and known.terms:
            rows = self._rows if self._measured or self._leaked else None
            return reductions.as_scalar(known, rows, [float(count) for count in self._counts], self._leaked)
        if isinstance(known, Rows):
            return Mixed("is one element of the batch")
        return self._untraced_scalar(value, is_fixed_tensor=isinstance(value, Tensor) and known is None)

    def _untraced_scalar(self, value: Any, is_fixed_tensor: bool) -> Scalar | Mixed:
        """Judges a scalar that no sum or mean was seen to lead to, by its value and by what has left PyTorch."""
        number = as_number(value)
        trained = isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled()
        if not self._leaked or (is_fixed_tensor and number != 0 and not trained):
            # A constant. If the rows have come in unseen, as through TorchScript, it will differ between the parts.
            return self._over_rows(value, Form((1,)) if trained else Form((1,), (number,), leaked=True))
        if self._lost:
            return _OUTSIDE
        if not isinstance(value, Tensor) and self._is_read_sum_over_rows(number):
            return self._over_rows(value, Form((1,), by_rows=True))
        if number == 0:
            nothing = self._over_rows(value, Form(empty=True))
            return dataclasses.replace(nothing, weight=nothing.weight * 0)
        return Mixed("was put together from Python numbers in a way that cannot be followed")

    def _is_read_sum_over_rows(self, number: float) -> bool:
        """Recognises `float(right.sum()) / len(y)`, also in percent, by its value: a plain float keeps no history."""
        sums = [read for read, known in self._floats if isinstance(known, Reduced) and known.is_sum]
        return any(math.isclose(number * self._rows, read * unit, rel_tol=1e-12) for read in sums for unit in (1, 100))

    def _over_rows(self, value: Any, form: Form) -> Scalar:
        total = torch.as_tensor(value, dtype=torch.float64).reshape(()) * self._rows
        return Scalar(total, total.new_full((), self._rows), form)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        full_name = getattr(func, "__name__", "")
        if full_name == "__get__":  # a property, such as `shape`
            full_name = getattr(func.__self__, "__name__", "")  # type: ignore[attr-defined]
        call = Call(func, full_name.strip("_"), args, torch_losses.all_keywords(func, kwargs))
        inputs = self._inputs(call)
        in_place = full_name == "__setitem__" or (full_name.endswith("_") and not full_name.endswith("__"))
        reduced = any(isinstance(known, Reduced) for _, known in inputs)
        # What an operation in place is about to overwrite may be a constant that the result is built on.
        before = args[0].clone() if reduced and in_place and isinstance(args[0], Tensor) else None
        result = func(*args, **call.kwargs)

        changed = args[0] if full_name == "__setitem__" else result
        outputs = [each for each in _unpacked([changed]) if isinstance(each, Tensor)]
        if not outputs:
            return self._read(call, inputs[0], result) if inputs else result
        self._note_numbers(call, inputs, outputs[0])
        if before is not None:
            self._note(before, self._known(args[0]))
            call.args = (before, *args[1:])
        for number, output in enumerate(outputs):
            self._note_output(call, inputs, output, number, in_place)
        return result

    def _inputs(self, call: Call) -> Inputs:
        arguments = _unpacked((*call.args, *call.kwargs.values()))
        traceable = [each for each in arguments if isinstance(each, Tensor | float | Followed)]
        return [(each, known) for each in traceable if (known := self._known(each)) is not None]

    def _note_output(self, call: Call, inputs: Inputs, output: Tensor, number: int, in_place: bool) -> None:
        try:
            known = self._after(call, inputs, output, number) if inputs else self._made(call, output)
        except (TypeError, ValueError, IndexError, AttributeError, KeyError, RuntimeError):
            # A signature or a kind of tensor that the rules do not know must not break the user's call.
            known = Mixed(f"goes through {call.name} in a way that cannot be followed")
        self._note(output, known)
        if in_place and known is not None and output._base is not None and self._known(output._base) is None:
            self._note(output._base, Rows(None) if isinstance(known, Rows) else Mixed("is written into a view"))

    def _note_numbers(self, call: Call, inputs: Inputs, output: Tensor) -> None:
        """Keeps numbers that may have been worked out from the rows, such as a weight for the batch's rare class."""
        if self._counted and output.is_floating_point():
            scales = call.name in ARITHMETIC or call.name == "where"
            scales_rows = scales and any(isinstance(known, Rows) for _, known in inputs)
            if scales_rows or call.name in _FROM_PYTHON:
                self._later_numbers.update(each for each in _unpacked(call.args) if type(each) in _PLAIN_NUMBERS)
        if self._lost and (weights := self._class_weights(call)) is not None:
            places = torch.arange(1, len(weights) + 1, device=weights.device)
            self._later_numbers.add(float((precise(weights) * places).sum()))  # a checksum
        if self._divides_a_penalty(call):
            self._later_numbers.add(call.args[1])

    def _class_weights(self, call: Call) -> Tensor | None:
        """A loss's weights by class, or a table that the rows look theirs up in. NumPy may have counted the classes."""
        if call.name == "getitem":
            weights, index = call.args
            is_look_up = isinstance(self._known(index), Rows) and index.dtype != torch.bool
            if not is_look_up or self._known(weights) not in (None, Rows(None)):
                return None
        else:
            weights = call.kwargs.get("weight" if call.name in ("cross_entropy", "nll_loss") else "pos_weight")
        is_table = isinstance(weights, Tensor) and weights.ndim == 1 and weights.is_floating_point()
        return weights if is_table and not weights.requires_grad else None

    def _divides_a_penalty(self, call: Call) -> bool:
        """Recognises `penalty / len(y)`, which would count once for each part. The parts must agree on that number."""
        if call.name not in _DIVISIONS or len(call.args) < 2 or type(call.args[1]) not in (int, float):
            return False
        known = self._known(call.first)
        penalty = known.constant if isinstance(known, Reduced) else call.first if known is None else None
        return isinstance(penalty, Tensor) and penalty.ndim == 0 and penalty.requires_grad

    def _note(self, tensor: Tensor, known: Known) -> None:
        grad_fn = tensor.grad_fn if isinstance(known, Reduced) else None
        self._entries[id(tensor)] = _Entry(weakref.ref(tensor), known, grad_fn)

    def _known(self, value: Any) -> Known:
        if isinstance(value, Followed):
            value = value.tensor
        if not isinstance(value, Tensor):
            return next((known for number, known in self._floats if number is value), None)
        entry = self._entries.get(id(value))
        if entry is None or entry.tensor() is not value:
            return self._unseen(value)
        if isinstance(entry.known, Reduced) and value.grad_fn is not entry.grad_fn:
            return reduced_rules.with_own_gradient(entry.known, value)
        return entry.known

    def _unseen(self, tensor: Tensor) -> Known:
        """A tensor from before the call, or from code that a mode cannot see, such as TorchScript or `from_numpy`."""
        if isinstance(tensor, nn.Parameter) or tensor.is_nested:
            return None
        # `strategy=dp` broadcasts the parameters to its replicas, so there they have a history.
        if tensor.grad_fn is not None and tensor.grad_fn.name() != "BroadcastBackward":
            return Rows(None) if tensor.ndim else Mixed("comes from TorchScript or an extension, which hide its weight")
        return Rows(None) if (self._lost or self._opaque) and tensor.shape[:1] == (self._rows,) else None

    def _made(self, call: Call, output: Tensor) -> Known:
        """The output of an operation that had nothing of the rows as its input."""
        if call.name in _FROM_PYTHON and not isinstance(data := call.args[-1] if call.args else None, Tensor):
            if isinstance(data, int | float) and not output.requires_grad:
                return Reduced(number=data)
            if self._lost or (self._opaque and output.shape[:1] == (self._rows,)):
                return Rows(None) if output.ndim else _OUTSIDE
        return Drawn() if call.name in _DRAWS and output.shape[:1] == (self._rows,) else None

    def _read(self, call: Call, source: tuple[Any, Known], result: Any) -> Any:
        """Takes note of what leaves PyTorch, and returns what the user's code gets for it."""
        tensor, known = source
        if isinstance(known, Drawn) or (isinstance(known, Reduced) and not known.terms):
            return result
        if call.name in _SIZES:
            self._measured = True
            if isinstance(known, Rows) and known.uneven and not tensor.is_nested:
                self._leaked = self._counted = True
                self._counts += [*tensor.shape[known.axis or 0 :][:1], tensor.numel()]
        elif call.name in _ARRAYS:
            self._leaked = self._counted = self._lost = True
            if isinstance(known, Reduced) and isinstance(result, np.ndarray) and result.size == 1:
                self._arrays.append((result, result.tobytes(), known))
        elif call.name in _NUMBERS:
            return self._read_number(call.name, tensor, known, result)
        return result

    def _read_number(self, name: str, tensor: Any, known: Known, result: Any) -> Any:
        self._leaked = True
        self._counted |= not isinstance(result, bool)
        if isinstance(known, Reduced) and known.is_sum:
            self._counts.append(float(result))
        if isinstance(known, Reduced | Mixed) and name in ("item", "float", "int"):
            # Small whole numbers are shared objects, so only a float can be recognised again.
            self._floats.append((result if isinstance(result, float) else float(result), known))
        if isinstance(known, Reduced) and name == "item":
            twin = precise(tensor.detach()).reshape(())
            self._note(twin, known.mapped(Tensor.detach))
            return followed(result, twin)
        return result

    def _after(self, call: Call, inputs: Inputs, output: Tensor, number: int) -> Known:
        """Finds what the operation's `number`th output is, leaving aside inputs that only lend a size or a type."""
        name = call.name
        if name in _OF_A_SIZE or (name.startswith("new") and name != "new_tensor"):
            self._leaked |= name in _OF_A_SIZE  # as in `torch.arange(lengths.max())`
            return self._made(call, output)
        if name.endswith("_like"):
            return next((known for _, known in inputs if isinstance(known, Rows | Drawn)), None)
        if name in CASTS or name in _TO_A_SIZE:
            inputs = [(each, known) for each, known in inputs if each is call.first]
        mixed = [known for _, known in inputs if isinstance(known, Mixed)]
        return mixed[0] if mixed else self._from_values(call, inputs, output, number)

    def _from_values(self, call: Call, inputs: Inputs, output: Tensor, number: int) -> Known:
        operands = [Operand(each, known) for each, known in inputs if isinstance(known, Rows)]
        reduced = [known for _, known in inputs if isinstance(known, Reduced) and known.terms]
        if call.func is torch.autograd.grad:
            return _gradient(of=reduced, by=self._known(call.args[1][number]))
        if operands and reduced:
            return Mixed(f"uses the whole batch's {reduced[0].terms[0].source} in each row's value")
        if reduced:
            with _apart_from_checkpoints():
                return ReducedRules(self._known, self._counts).after(call, reduced, output)
        if not operands:
            return self._from_draws_and_constants(call, inputs, output)
        found = self._from_rows(call, operands, output, number)
        if isinstance(found, Rows) or not _inside_batch_norm():
            return found
        is_statistic = row_axis.reduced_axes(call, operands[0].tensor.ndim) is not None
        return None if is_statistic else Rows(None)

    def _from_draws_and_constants(self, call: Call, inputs: Inputs, output: Tensor) -> Known:
        if not any(isinstance(known, Drawn) for _, known in inputs):
            return inputs[0][1] if inputs and call.name in CASTS else None
        if call.name == "sum" and output.ndim == 0 and call.first.shape[:1] == (self._rows,):
            return Reduced((Term(call.name, precise(output)),))
        return Drawn() if output.ndim else None

    def _from_rows(self, call: Call, operands: list[Operand], output: Tensor, number: int) -> Rows | Reduced | Mixed:
        name, first = call.name, operands[0]
        if any(each.tensor.is_nested for each in operands) or output.is_nested:
            return Rows(None, uneven=True) if output.ndim else Mixed("reduces a nested tensor")
        if call.func in torch_losses.LOSSES:
            by_class = name in ("cross_entropy", "nll_loss")
            if by_class and self._lost and self._known(call.kwargs.get("weight")) is not None:
                return Mixed("has class weights that were computed from the batch")
            with _apart_from_checkpoints():
                if term := torch_losses.term_of(call, output, first.rows):
                    return Reduced((term,))
        if name in SUMS | MEANS:
            axes = row_axis.reduced_axes(call, first.tensor.ndim) or []
            if row_axis.covers_rows(axes, first):
                with _apart_from_checkpoints():
                    return reduced_rules.summed(name, first, axes, output)
        if name == "setitem" or name in _SCATTERS:
            return self._written_into(call, operands, output)
        return row_axis.after(call, operands, output, number, self._rows)

    def _written_into(self, call: Call, operands: list[Operand], output: Tensor) -> Rows | Mixed:
        if call.name in _SCATTERS and operands[0].tensor is not call.first:
            dim = call.argument(1, "dim")
            if output.shape[dim if isinstance(dim, int) else 0] not in self._lengths:
                return Mixed(f"adds up the rows by group in {call.name}")
        whole = next((each.rows for each in operands if each.tensor is call.first), None)
        return whole or Rows(None, uneven=self._rows not in output.shape)


def _gradient(of: list[Reduced], by: Known) -> Rows | Mixed:
    """The output of `autograd.grad`. Of a sum, each row's gradient is its own. Of a mean it shrinks with the batch."""
    if isinstance(by, Rows) and all(each.is_sum for each in of):
        return by
    return Mixed("uses a gradient that depends on the whole batch")


def _apart_from_checkpoints() -> torch.autograd.graph.saved_tensors_hooks:
    """Hides the watch's tensors from activation checkpointing, whose unwatched second pass must save the same ones."""
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)


def _inside_batch_norm() -> bool:
    """Whether the running module is a batch norm, which mixes rows by design. Keras's has a `moving_mean`."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_call_impl":
            module = frame.f_locals.get("self")
            return isinstance(module, _BatchNorm) or hasattr(module, "moving_mean")
        frame = frame.f_back
    return False


def _unpacked(values: Iterable[Any]) -> Iterator[Any]:
    for value in values:
        yield from value if isinstance(value, list | tuple) else (value,)


def _leaves(data: Any, seen: set[int]) -> Iterator[Any]:
    """All that a batch holds, in containers and in attributes, such as `mask` and `index`."""
    if data is None or id(data) in seen:
        return
    seen.add(id(data))
    if isinstance(data, Tensor | np.ndarray | str | type) or inspect.isroutine(data):
        yield data
        return
    parts = [*getattr(data, "__dict__", {}).values()]
    if isinstance(data, Mapping | list | tuple):
        parts += data.values() if isinstance(data, Mapping) else data
    elif dataclasses.is_dataclass(data):
        parts += [getattr(data, field.name) for field in dataclasses.fields(data)]
    elif not parts:
        yield data
    for part in parts:
        yield from _leaves(part, seen)
