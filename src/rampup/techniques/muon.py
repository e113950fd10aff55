"""Muon: momentum that is made orthogonal, for the hidden matrices. Tables, the head and all vectors take AdamW.

Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks". The update is scaled to the size of
Adam's, so that both share one rate (Liu et al. 2025, "Muon is Scalable for LLM Training"). `torch.optim.Muon` takes
neither convolutions nor sharded weights, and works in bf16, which most CPUs emulate.
"""

import math
from typing import Any

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.adam import as_adamw, shorter_first_beta
from rampup.techniques.hidden_matrices import beside_adamw_in_jax, hidden_in_torch
from rampup.techniques.technique import OptimizerTechnique

_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)  # Jordan et al., as is the next
_ITERATIONS = 5
_WIDE = 2  # times as wide as high. From 1.5 up, `_whole_factor` saves multiplications.
_ADAMS_RMS = 0.2  # Liu et al.
_RATE_OVER_ADAMS = 6  # In short runs of the benchmark suite, the best was mostly 6 to 12.


def _orthogonal(matrix: Any) -> Any:
    """Moves all singular values near 1. It works on the shorter side, where the products are cheaper."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x.bfloat16() if x.is_cuda else x
    x = x / x.norm().clamp(min=1e-7)
    if x.shape[1] >= _WIDE * x.shape[0] and x.element_size() >= 4:
        x = _whole_factor(x @ x.T) @ x
    else:
        for _ in range(_ITERATIONS):
            x = _factor(x @ x.T) @ x
    return (x.T if is_tall else x).to(matrix.dtype)


def _factor(gram: Any) -> Any:
    """Gives what one Newton-Schulz iteration multiplies a matrix by."""
    a, b, c = _NEWTON_SCHULZ
    factor = gram.addmm(gram, gram, beta=b, alpha=c)
    factor.diagonal().add_(a)
    return factor


def _whole_factor(gram: Any) -> Any:
    """Gives the product of all iterations' factors, from square products alone. That needs float32's precision."""
    whole = factor = _factor(gram)
    for _ in range(_ITERATIONS - 1):
        gram = factor @ gram @ factor
        factor = _factor(gram)
        whole = factor @ whole
    return whole


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    from torch import Tensor, zeros_like

    from rampup.techniques.tensorwise import beside_adamw, on_whole

    def scaled_orthogonal(direction: Tensor) -> Any:
        matrix = direction.flatten(1)
        return _orthogonal(matrix).mul_(_ADAMS_RMS * math.sqrt(max(matrix.shape))).reshape(direction.shape)

    def direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if not state:
            state.update(mean=zeros_like(gradient))
        momentum = group["betas"][0]
        mean = state["mean"].lerp_(gradient, 1 - momentum)
        return on_whole(scaled_orthogonal, gradient.lerp(mean, momentum))  # Nesterov's look ahead

    return beside_adamw(direction, "Muon", groups, recipe)


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import jax
    import optax

    def outputs_last(params: Any) -> Any:
        return jax.tree.map(lambda leaf: optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1), params)

    def like_adams(update: Any, _: Any) -> Any:
        return update * _ADAMS_RMS * math.sqrt(max(update.shape[-1], update.size // update.shape[-1]))

    orthogonal = optax.contrib.scale_by_muon(beta=recipe.betas[0], weight_dimension_numbers=outputs_last)
    return beside_adamw_in_jax(optax.chain(orthogonal, optax.stateless_with_tree_map(like_adams)), recipe, lr)


def _in_place_of_adam(recipe: Recipe, workload: Description) -> Recipe | None:
    adamw = as_adamw(recipe)
    return adamw and adamw.replace(optimizer="muon", lr=_RATE_OVER_ADAMS * adamw.lr)


muon = OptimizerTechnique(
    row_by_row=True,
    title="Muon",
    order=21,
    for_torch=_for_torch,
    marks=hidden_in_torch,
    for_jax=_for_jax,
    follow_batch=shorter_first_beta,
    start_from=_in_place_of_adam,
    expected_gain=1.5,
)
