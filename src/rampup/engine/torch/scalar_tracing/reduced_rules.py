"""What torch's operations make of a sum or a mean over the rows, and whether that still adds up over parts."""

import dataclasses
import math
from collections.abc import Callable
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from rampup.engine.torch.scalar_tracing import reductions
from rampup.engine.torch.scalar_tracing.reductions import Reduced, Term, precise
from rampup.engine.torch.scalar_tracing.row_axis import Call, Mixed, Operand

SUMS = {"sum", "nansum", "count_nonzero"}
MEANS = {"mean", "nanmean"}
ARITHMETIC = {"add", "sub", "subtract", "rsub", "mul", "multiply", "div", "divide", "true_divide", "rdiv", "neg"}
CASTS = {"to", "type", "type_as", "float", "double", "half", "bfloat16", "long", "int", "cpu", "cuda"}
_COPIES = {"clone", "contiguous", "requires_grad", "as_tensor", "nan_to_num"}
_DETACHED = {"detach", "data", "tensor"}
_LINEAR = {"sum", "mean", "view", "reshape", "flatten", "squeeze", "unsqueeze", "getitem"}
_CLAMPS = {"clamp", "clip", "clamp_min", "maximum", "max"}
_COMPARISONS = {"lt", "le", "gt", "ge", "eq", "ne"}


class ReducedRules:
    """`known` says what a value is. A sum that the code compares, and so may divide by, is added to `counts`."""

    def __init__(self, known: Callable[[Any], object], counts: list[Tensor | float]) -> None:
        self._known, self._counts = known, counts

    def after(self, call: Call, reduced: list[Reduced], output: Tensor) -> Reduced | Mixed:
        """The output of an operation whose inputs of the rows are all `reduced`."""
        name = call.name
        refusal = reductions.not_linear(name, *reduced)
        if name in ("stack", "cat"):
            return refusal if any(each.least for each in reduced) else self._joined(call)
        if name == "where" and self._known(call.first) is None and call.first.numel() == 1 and len(call.args) == 3:
            return self._operand(call.args[1 if call.first else 2])  # as in Keras's `divide_no_nan`
        value = self._operand(call.first)
        if name in ARITHMETIC:
            return self._calculated(call, value) or refusal
        if not value.terms or (name in _LINEAR and len(reduced) > 1):
            return refusal
        return self._applied_to(value, call, output) or refusal

    def _applied_to(self, value: Reduced, call: Call, output: Tensor) -> Reduced | None:
        """The output of an operation on `value`, its first argument, or None if that does not add up."""
        name = call.name
        rounds = name in CASTS and not output.is_floating_point() and call.first.is_floating_point()
        if name in CASTS | _COPIES:
            return None if rounds else value
        if name in _DETACHED:
            return value.mapped(Tensor.detach)
        if name in _CLAMPS:
            return self._clamped(value, call) if value.is_sum and not value.number else None
        if name in _LINEAR and not value.least:
            method = getattr(Tensor, "__getitem__" if name == "getitem" else name)
            return _linear(value, call.first, lambda total: method(total, *call.args[1:], **call.kwargs))
        if name in _COMPARISONS and value.is_sum and output.numel() == 1:
            self._counts.append(precise(call.first.detach()))  # Python's `max(count, 1)`
        return None

    def _clamped(self, count: Reduced, call: Call) -> Reduced | None:
        least = self._operand(call.argument(1, "min", "other", default=0))
        only_avoids_zero = least.is_number and 0 < least.number <= 1 and call.argument(2, "max") is None
        return dataclasses.replace(count, least=least.number) if only_avoids_zero else None

    def _calculated(self, call: Call, one: Reduced) -> Reduced | Mixed | None:
        name = call.name
        other = self._operand(-1 if name == "neg" else call.argument(1, "other"))
        if name in ("rsub", "rdiv"):
            one, other = other, one
        divides = "div" in name
        if one.least or (other.least and not divides) or call.kwargs.get("rounding_mode"):
            return None
        if divides:
            return reductions.divided(one, other)
        if name in ("mul", "multiply", "neg"):
            return reductions.multiplied(one, other)
        factor = call.kwargs.get("alpha", 1) * (1 if name == "add" else -1)
        return reductions.added(one, other if factor == 1 else reductions.scaled(other, factor))

    def _joined(self, call: Call) -> Reduced:
        """`stack` or `cat`, as the sum of each part with zeros in the place of the others."""
        parts, join = call.first, getattr(torch, call.name)
        zeros = [torch.zeros_like(part, dtype=torch.float64) for part in parts]

        def placed(place: int) -> Callable[[Tensor], Tensor]:
            return lambda total: join([*zeros[:place], total, *zeros[place + 1 :]], *call.args[1:], **call.kwargs)

        return reduce(reductions.added, (_linear(self._operand(each), each, placed(n)) for n, each in enumerate(parts)))

    def _operand(self, value: Any) -> Reduced:
        known = self._known(value)
        if isinstance(known, Reduced):
            return known if torch.is_grad_enabled() else known.mapped(Tensor.detach)
        return Reduced(constant=precise(value)) if isinstance(value, Tensor) else Reduced(number=float(value))


def summed(name: str, operand: Operand, axes: list[int], output: Tensor) -> Reduced | Mixed:
    """The output of a sum or a mean over `axes`, which include the rows."""
    values = operand.tensor
    if name in SUMS:
        return Reduced((Term(name, precise(output)),))
    if name == "nanmean":
        if output.numel() > 1:
            return Mixed("takes several nanmeans over the rows at once")
        total = values.nansum(dtype=torch.float64).reshape(output.shape)
        return Reduced((Term(name, total, (~values.isnan()).sum(dtype=torch.float64)),))
    count = math.prod(values.shape[axis] for axis in axes)
    total = precise(output) * count if count else precise(values.sum(axes)).reshape(output.shape)
    return Reduced((Term(name, total, count, by_rows=not operand.rows.uneven),))


def _linear(value: Reduced, tensor: Tensor, function: Callable[[Tensor], Tensor]) -> Reduced:
    """`function(tensor)`, for a linear function and the tensor that `value` describes."""
    if value.number:
        number = Reduced(constant=torch.full_like(tensor, value.number, dtype=torch.float64))
        value = reductions.added(dataclasses.replace(value, number=0), number)
    return value.mapped(lambda total: function(total.to(tensor.device).expand(tensor.shape).contiguous()))


def with_own_gradient(value: Reduced, tensor: Tensor) -> Reduced | Mixed:
    """The output of a custom autograd function, whose gradient the totals from inside it do not have."""
    if len(value.terms) == 1 and value.constant is None and not value.number:
        (term,) = value.terms
        if isinstance(term.weight, int) and term.weight:
            return Reduced((dataclasses.replace(term, total=precise(tensor) * term.weight, factor=1),))
        if term.weight is None and all(term.divisors):
            total = precise(tensor) * math.prod(term.divisors)
            return Reduced((dataclasses.replace(term, total=total, factor=1),))
    return Mixed("is reduced inside a custom autograd function")
