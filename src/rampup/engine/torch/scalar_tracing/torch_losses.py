"""What the losses of `torch.nn.functional` divide by when they take a mean. The `nn` modules call the same ones."""

import inspect
import math
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn._reduction import legacy_get_string

from rampup.engine.torch.scalar_tracing.reductions import Term, precise
from rampup.engine.torch.scalar_tracing.row_axis import Call, Rows

_BY_CLASS = {"cross_entropy", "nll_loss", "linear_cross_entropy"}
_REGRESSION = {"gaussian_nll_loss", "huber_loss", "l1_loss", "mse_loss", "poisson_nll_loss", "smooth_l1_loss"}
_PROBABILITIES = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div"}
_MARGINS = {"hinge_embedding_loss", "margin_ranking_loss", "soft_margin_loss"}
_BY_ELEMENT = _REGRESSION | _PROBABILITIES | _MARGINS
_MULTI_CLASS = {"multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss"}
_DISTANCES = {"cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss"}
_BY_VECTOR = _MULTI_CLASS | _DISTANCES
LOSSES = {getattr(F, name) for name in (*_BY_CLASS, *_BY_ELEMENT, *_BY_VECTOR, "ctc_loss") if hasattr(F, name)}
_signature = cache(inspect.signature)


def all_keywords(function: Callable[..., Any], kwargs: dict[str, Any] | None) -> dict[str, Any]:
    """The keywords of a call that a mode has been handed. `F.l1_loss` leaves out its `weight`, as of torch 2.14."""
    frame = inspect.currentframe() if function is F.l1_loss else None
    while frame is not None and frame.f_code is not F.l1_loss.__code__:
        frame = frame.f_back
    weight = frame.f_locals.get("weight") if frame else None
    return (kwargs or {}) if weight is None else {**(kwargs or {}), "weight": weight}


def term_of(call: Call, value: Tensor, rows: Rows) -> Term | None:
    """The sum or the mean that the call has computed as `value`, or None if it has not reduced."""
    bound = _signature(call.func).bind(*call.args, **call.kwargs)
    bound.apply_defaults()
    given, name = bound.arguments, call.name
    reduction = given["reduction"]
    if given.get("size_average") is not None or given.get("reduce") is not None:
        reduction = legacy_get_string(given["size_average"], given["reduce"], emit_warning=False)
    if reduction == "none":
        return None
    if reduction == "sum" or (reduction == "batchmean" and rows.axis not in (0, None)):
        return Term(f'{name}(reduction="{reduction}")', precise(value))

    weight = len(given["input"]) if reduction == "batchmean" else _weight(name, given)
    if isinstance(weight, Tensor) and given.get("weight") is None:
        # Ignored targets get no gradient, so only the value can be NaN. This way needs no wait for the device.
        total = torch.where(weight > 0, precise(value), 0) * weight
    elif weight:
        total = precise(value) * weight
    else:
        legacy = {key: None for key in ("size_average", "reduce") if key in given}
        total = precise(call.func(**given | legacy | {"reduction": "sum"}))
    return Term(name, total, weight, by_rows=isinstance(weight, int) and not rows.uneven)


def _weight(name: str, given: dict[str, Any]) -> Tensor | int:
    if name in _BY_CLASS:
        return _weight_of_targets(given)
    if name == "ctc_loss":
        return given["log_probs"].shape[1] if given["log_probs"].ndim == 3 else 1
    if name in ("mse_loss", "l1_loss") and given.get("weight") is not None:
        return given["weight"].detach().sum(dtype=torch.float64)  # type: ignore[no-any-return]
    if name in _BY_VECTOR:
        return math.prod(next(iter(given.values())).shape[:-1])
    compared = [given[key].shape for key in ("input", "input1", "input2", "target") if key in given]
    return math.prod(torch.broadcast_shapes(*compared))


def _weight_of_targets(given: dict[str, Any]) -> Tensor | int:
    """Class numbers count by their classes' weights, unless ignored. Probabilities count once, whatever the weights."""
    target: Tensor = given["target"]
    if target.is_floating_point():
        return target.numel() // target.shape[min(1, target.ndim - 1)]
    counted = target != (-100 if given["ignore_index"] is None else given["ignore_index"])
    if given["weight"] is None:
        return counted.sum(dtype=torch.float64)
    weights: Tensor = given["weight"].detach()[target.long() * counted]
    return (weights * counted).sum(dtype=torch.float64)
