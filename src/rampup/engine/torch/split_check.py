"""The loss and the metrics on a few rows, whole and in two parts, so that a mistake shows before training.

Every real call of a scalar that is split is judged anew. What only these calls can show is whether a Python number
follows the batch's size: in a batch of 4 rows, `sum / 4` looks like `sum / len(y)`.
"""

import math
from functools import partial
from typing import Any

import torch

from rampup.engine.context import RunContext
from rampup.engine.evaluation import LossAsMetric, Metrics, named_metrics
from rampup.engine.hardware import HALF_TYPES
from rampup.engine.scalars import FOLLOWS_SIZE, Parts, Scalar, loss_refusal, metric_refusal, same_numbers
from rampup.engine.torch.metrics import on_host
from rampup.engine.torch.objective import Objective, splits_loss
from rampup.engine.torch.reduction import as_number, is_scalar, total_and_weight
from rampup.engine.torch.staging import sample
from rampup.errors import InputError
from rampup.loader.feed import Feed
from rampup.workload import Pooled

_ROWS = 11  # A prime, which few other sizes are a multiple of.
_REPEATS = 12  # Noise gives the very same three values so often in a row only with negligible odds.
_TOLERANCE = 1e-4  # relative; well above the rounding of float32
_HALF_TOLERANCE = 0.02  # A guess: a few roundings of bfloat16, whose epsilon is 2**-7.


def try_loss(run: RunContext, objective: Objective, device: torch.device) -> None:
    """Raises `InputError` for a loss that cannot be trained as the run asks."""
    feed = run.feeds["train"]
    rows = _few_rows(run, feed)
    value = objective.call(run.workload.loss, sample(feed, 0, rows, device))
    total, _ = total_and_weight(value, rows, "The loss")
    scalar = is_scalar(value, rows)
    # A bare zero may stand for rows with nothing to learn from.
    if not total.requires_grad and not (scalar and as_number(value) == 0):
        raise InputError("The loss has no gradient. Compute it from the model, without .item() or .detach().")
    del value, total
    if scalar and splits_loss(run):
        for flaw in _flaws(objective, LossAsMetric(run.workload.loss), feed, rows, device).values():
            raise loss_refusal(flaw)


def try_metrics(run: RunContext, objective: Objective, device: torch.device, metrics: Metrics, split: str) -> None:
    """Raises `InputError` for metrics that cannot be computed over the split."""
    feed = run.feeds[split]
    rows = _few_rows(run, feed)
    values = named_metrics(objective.call(metrics, sample(feed, 0, rows, device)))
    for name, value in values.items():
        if not isinstance(value, Pooled):
            total_and_weight(value, rows, f"The metric {name!r}")
    if metrics_must_add_up(run, split, metrics) and any(is_scalar(each, rows) for each in values.values()):
        for name, flaw in _flaws(objective, metrics, feed, rows, device).items():
            raise metric_refusal(name, flaw)


def metrics_must_add_up(run: RunContext, split: str, metrics: Metrics) -> bool:
    """Whether the split is scored in parts. The loss as a metric is never refused for that."""
    in_parts = run.world.size > 1 or len(run.evaluation_spans(split)) > 1
    return in_parts and not isinstance(metrics, LossAsMetric)


def _few_rows(run: RunContext, feed: Feed) -> int:
    fitting = min(_ROWS, run.recipe.micro_batch_size or _ROWS, run.workload.recipe.batch_size)
    return min(max(2, fitting), len(feed))


def _flaws(objective: Objective, function: Metrics, feed: Feed, rows: int, device: torch.device) -> dict[str, str]:
    """By name, why the function's scalars cannot be split."""
    if rows < 2:
        return {}
    cut = math.ceil(rows / 3)

    def attempt() -> dict[str, list[Scalar]]:
        spans = ((0, rows), (0, cut), (cut, rows))
        whole, *parts = (_parts(objective, function, sample(feed, *span, device), span[1] - span[0]) for span in spans)
        return {name: [whole[name], *(part[name] for part in parts if name in part)] for name in whole}

    half = any(parameter.dtype in HALF_TYPES.values() for parameter in objective.model.parameters())
    flaws = {}
    for name, parts in attempt().items():
        if flaw := next((part.flaw for part in parts if part.flaw), None):
            flaws[name] = flaw
            continue
        # Noise makes the whole differ from its parts too. A difference counts only if it is the same every time.
        if flaw := _difference_in_form(parts):
            repeats = all(_same_forms(attempt()[name], parts) for _ in range(_REPEATS))
        elif flaw := _difference_in_value(parts, half):
            repeats = all(_difference_in_value(attempt()[name], half) == flaw for _ in range(_REPEATS))
        if flaw and repeats:
            flaws[name] = flaw
    return flaws


def _parts(objective: Objective, function: Metrics, batch: Any, rows: int) -> dict[str, Scalar]:
    watch = objective.watch(batch, rows)
    values = objective.call(partial(watch.run, function), batch)
    return {name: on_host(watch.scalar(value), value, rows) for name, value in values.items() if watch.is_scalar(value)}


def _same_forms(ones: list[Scalar], others: list[Scalar]) -> bool:
    return [part.form for part in ones] == [part.form for part in others]


def _difference_in_form(parts: list[Scalar]) -> str | None:
    if flaw := next(filter(None, map(Parts().flaw_of, parts)), None):
        return flaw
    factors = [part.form.factors for part in parts if part.form.proportions]
    return None if all(same_numbers(factors[0], other) for other in factors[1:]) else FOLLOWS_SIZE


def _difference_in_value(parts: list[Scalar], half: bool) -> str | None:
    whole, *pieces = parts
    weight = sum(piece.weight for piece in pieces)
    if len(pieces) < 2 or not weight or not math.isfinite(whole.value):
        return None
    joined = sum(piece.total for piece in pieces) / whole.guard.divisor(weight)
    if math.isclose(whole.value, joined, rel_tol=_HALF_TOLERANCE if half else _TOLERANCE, abs_tol=1e-6):
        return None
    return f"is {whole.value:.6g} on a few rows, and {joined:.6g} on the same rows in two parts"
