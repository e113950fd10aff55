"""What is known of a scalar loss or metric on one part of a batch, and when such parts may be added up."""

import math
from dataclasses import dataclass, replace
from typing import Any

from rampup.errors import InputError

_ROUNDING = 1e-5  # Weights may have been added up in float32.
CHANGES_FORM = "has one value per row in other batches"
FOLLOWS_SIZE = "is a mean only by a factor that changes with the batch's size, as in mean * len(y) or sum / 32"


@dataclass(frozen=True)
class Guard:
    """What keeps a division by a count from being one by zero: `count.clamp(min=least) + epsilon`."""

    least: float = 0
    epsilon: float = 0

    def divisor(self, weight: float) -> float:
        return (max(weight, self.least) if self.least else weight) + self.epsilon


@dataclass(frozen=True)
class Form:
    """How a scalar was put together, as far as that must be the same in all parts."""

    proportions: tuple[float, ...] = ()  # the weight of each mean in it, over the largest
    factors: tuple[float, ...] = ()  # the Python numbers in it
    rows: int = 0
    leaked: bool = False  # Values of the rows reached Python, where they may have chosen those numbers or a branch.
    by_rows: bool = False  # Its weight is the same for every row.
    empty: bool = False  # It is a bare zero, as after `if not mask.any()`, and is taken to have no weight.


@dataclass(frozen=True)
class Scalar:
    """A scalar as a total and a weight. With a `flaw`, it is right only while it is the one part."""

    total: Any
    weight: Any
    form: Form = Form()
    guard: Guard = Guard()
    flaw: str | None = None
    value: float = math.nan  # of a metric, as it was returned
    rows: int = 0  # of a metric

    def fetched(self) -> "Scalar":
        return replace(self, total=float(self.total), weight=float(self.weight), value=float(self.value))


class Parts:
    """Compares each part's form with those that came before."""

    def __init__(self) -> None:
        self.first: Form | None = None
        self._empty = False

    def flaw_of(self, part: Scalar) -> str | None:
        """Why this part cannot be added to the others, if it cannot."""
        form = part.form
        if part.flaw:
            return part.flaw
        self._empty |= form.empty
        if form.proportions and self.first is None:
            self.first = form
        if (first := self.first) is None:
            return None
        if self._empty and first.by_rows:
            return "is a bare 0 for some rows and a mean over all rows for others"
        if not form.proportions:
            return None
        if not _among(form.proportions, first.proportions) or not _among(first.proportions, form.proportions):
            return "adds up means over different things, such as all rows and some of them, or rows and tokens"
        if form.rows and first.rows and form.rows != first.rows and _follows_rows(form, first):
            return FOLLOWS_SIZE
        same = len(form.proportions) == len(first.proportions) and same_numbers(form.factors, first.factors)
        if (form.leaked or first.leaked) and not same:
            return "has a term or a Python number that changes with the rows"
        return None


def _follows_rows(one: Form, other: Form) -> bool:
    """Whether a factor has changed just as the rows have. One that is annealed or drawn at random changes otherwise."""
    pairs = zip(one.factors, other.factors, strict=False)
    return any(own and math.isclose(own * other.rows, others * one.rows, rel_tol=1e-12) for own, others in pairs)


def same_numbers(ones: tuple[float, ...], others: tuple[float, ...]) -> bool:
    return len(ones) == len(others) and all(map(_close, ones, others))


def _among(ones: tuple[float, ...], others: tuple[float, ...]) -> bool:
    return all(any(_close(one, other) for other in set(others)) for one in set(ones))


def _close(one: float, other: float) -> bool:
    return math.isclose(one, other, rel_tol=_ROUNDING) or (math.isnan(one) and math.isnan(other))


def loss_refusal(flaw: str) -> InputError:
    return InputError(
        f"The loss is one scalar that {flaw}, so splitting a batch over devices or micro-batches would change it. "
        'Return one value per row (reduction="none"), or for a mean over tokens (totals, weights) per row. '
        "On one device without micro_batch_size, it trains as it is."
    )


def metric_refusal(name: str, flaw: str) -> InputError:
    return InputError(
        f"The metric {name!r} is one scalar that {flaw}, so its values on several batches do not give its value on all "
        "rows. Return one value per row, or (totals, weights) per row. For a metric such as F1 or AUC, return "
        "rampup.Pooled(function, *columns)."
    )
