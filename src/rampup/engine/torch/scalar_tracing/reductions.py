"""Sums and means over a batch's rows, and the arithmetic that keeps them addable over parts of the batch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from rampup.engine.scalars import Form, Guard, Scalar
from rampup.engine.torch.scalar_tracing.row_axis import Mixed

_LARGEST_EPSILON = 1e-4  # A guess. More than this, added to a count, is smoothing and no guard against zero.


@dataclass(frozen=True)
class Term:
    """`factor * total / weight` for a mean, and for a sum `factor * total` over the product of `divisors`."""

    source: str  # the operation, for messages
    total: Tensor  # in float64, with its gradient
    weight: Tensor | int | None = None  # None for a sum
    factor: float = 1
    divisors: tuple[float, ...] = ()  # Python numbers, of which one may turn out to be the count of a mean
    guard: Guard = field(default_factory=Guard)
    by_rows: bool = False


@dataclass(frozen=True)
class Reduced:
    """The sum of terms, of a tensor that does not depend on the rows, such as a penalty, and of a Python number."""

    terms: tuple[Term, ...] = ()
    constant: Tensor | None = None
    number: float = 0
    least: float = 0  # after `clamp(min=least)`, when it can only serve as a divisor

    @property
    def is_number(self) -> bool:
        return not self.terms and self.constant is None

    @property
    def is_sum(self) -> bool:
        plain = all(term.weight is None and not term.divisors for term in self.terms)
        return bool(self.terms) and plain and self.constant is None

    def mapped(self, function: Callable[[Tensor], Tensor]) -> "Reduced":
        """After a linear function. The caller sees to `number`."""
        terms = tuple(replace(term, total=function(term.total)) for term in self.terms)
        return replace(self, terms=terms, constant=None if self.constant is None else function(self.constant))


def precise(tensor: Tensor) -> Tensor:
    """A copy, since the user's code may go on to change the tensor in place."""
    return tensor.to(torch.float64, copy=True)


def not_linear(name: str, *values: Reduced) -> Mixed:
    source = next(term.source for value in values for term in value.terms)
    return Mixed(f"applies {name} to what {source} has reduced over the rows")


def added(one: Reduced, other: Reduced) -> Reduced:
    constants = [each.constant for each in (one, other) if each.constant is not None]
    constant = constants[0] + constants[1] if len(constants) == 2 else constants[0] if constants else None
    return Reduced(one.terms + other.terms, constant, one.number + other.number)


def scaled(value: Reduced, factor: float) -> Reduced:
    constant = None if value.constant is None else value.constant * factor
    result = Reduced((), constant, value.number * factor)
    for term in value.terms:
        if term.weight is None and factor == 0:  # `0 * output.sum()`, which only keeps a parameter in the graph
            result = added(result, Reduced(constant=term.total * 0))
        elif term.weight is None and 0 < factor <= 1 and math.isclose(1 / factor, round(1 / factor), rel_tol=1e-12):
            result = added(result, Reduced((replace(term, divisors=(*term.divisors, round(1 / factor))),)))
        else:
            result = added(result, Reduced((replace(term, factor=term.factor * factor),)))
    return result


def multiplied(one: Reduced, other: Reduced) -> Reduced | Mixed:
    if other.terms or one.is_number:
        one, other = other, one
    if other.terms:
        return not_linear("a product", one)
    if other.constant is None:
        return scaled(one, other.number)
    factor = other.constant + other.number
    product = replace(one.mapped(lambda total: total * factor), number=0)
    return added(product, Reduced(constant=factor * one.number)) if one.number else product


def divided(one: Reduced, other: Reduced) -> Reduced | Mixed:
    if other.terms:
        return _ratio(one, other)
    if other.constant is not None:
        divisor = other.constant + other.number
        if one.is_sum and divisor.numel() == 1 and not divisor.requires_grad:  # perhaps a size, held in a tensor
            return divided(one, Reduced(number=float(divisor)))
        return multiplied(one, Reduced(constant=1 / divisor))
    if other.number == 0:  # the length of an empty selection
        return replace(one, terms=tuple(replace(term, divisors=(*term.divisors, 0)) for term in one.terms))
    return scaled(one, 1 / other.number)


def _ratio(above: Reduced, below: Reduced) -> Reduced | Mixed:
    """A sum over a sum is a mean whose weight is the second sum. So is a mean over a mean of as many elements."""
    weights = [term.weight for term in above.terms + below.terms]
    sums = above.is_sum and below.is_sum
    means = all(isinstance(weight, int) and weight == weights[0] for weight in weights)
    bare = above.terms and not above.number and above.constant is None and below.constant is None
    guarded = 0 <= below.number <= (_LARGEST_EPSILON if sums else 0)
    fixed = all(term.total.numel() == 1 and not term.total.requires_grad for term in below.terms)
    unit = below.terms[0].factor
    if not ((sums or means) and bare and guarded and fixed and unit > 0):
        return not_linear("a division", below)
    weight = torch.stack([term.total.reshape(()) * (term.factor / unit) for term in below.terms]).sum()
    guard = Guard(below.least / unit, below.number / unit)
    return Reduced(tuple(replace(term, weight=weight, factor=term.factor / unit, guard=guard) for term in above.terms))


def as_scalar(value: Reduced, rows: int | None, counts: Sequence[float], leaked: bool) -> Scalar | Mixed:
    """The total and the weight of a value with terms.

    `counts` are the sizes of selections and the sums that the code has read. `rows` is None if it has read no size.
    """
    if value.least:
        return not_linear("clamp", value)
    terms = []
    for term in value.terms:
        if (mean := _as_mean(term, rows, counts)) is None:
            return Mixed(f"adds up the rows in {term.source} and does not divide by their number")
        terms.append(mean)
    # One term needs no comparison, and so no wait for the device.
    weights = [float(term.weight or 0) for term in terms] if len(terms) > 1 else [1.0]
    largest = max(weights)
    if largest and not all(weights):
        return Mixed("adds up means over different things, of which one is over nothing in some parts")
    main = terms[weights.index(largest)]
    weight = torch.as_tensor(main.weight, dtype=torch.float64, device=main.total.device)
    total = weight * value.number
    if value.constant is not None:
        total = total + weight * value.constant.reshape(())
    for term, own in zip(terms, weights, strict=True):
        total = total + term.total.reshape(()) * (term.factor * (largest / own if own else 1))
    proportions = tuple(own / largest for own in weights) if largest else ()
    factors = (*(term.factor for term in terms), value.number)
    return Scalar(total, weight, Form(proportions, factors, rows or 0, leaked, main.by_rows), main.guard)


def _as_mean(term: Term, rows: int | None, counts: Sequence[float]) -> Term | None:
    """A sum is a mean if it was divided by a count that the code has read, or by a multiple of the rows."""
    if term.weight is not None:
        return None if 0 in term.divisors else term
    for place, divisor in enumerate(term.divisors):
        # `max(count, 1)` is 1 for a count of 0.
        count = divisor if divisor in counts else 0 if divisor == 1 and 0 in counts else None
        if count is not None and (others := math.prod(term.divisors[:place] + term.divisors[place + 1 :])):
            return replace(term, weight=int(count), factor=term.factor / others)
    if not rows or 0 in term.divisors:
        return None
    factor = term.factor * rows / math.prod(term.divisors)
    is_scaled = bool(term.divisors) or term.factor != 1
    in_percent = is_scaled and math.isclose(factor, 100, rel_tol=1e-12)  # `right.sum() * (100 / len(y))`
    if in_percent or any(divisor % rows == 0 for divisor in term.divisors):
        return replace(term, weight=rows, factor=factor, by_rows=True)
    return None
