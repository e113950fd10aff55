"""Muon: momentum that is made orthogonal, for the hidden matrices. Tables, the head and all vectors take AdamW.

Jordan et al. 2024, "Muon: An optimizer for hidden layers in neural networks". The update is scaled to the size of
Adam's, so that both share one rate (Liu et al. 2025, "Muon is Scalable for LLM Training"). `torch.optim.Muon` takes
neither convolutions nor sharded weights, and works in bf16, which most CPUs emulate.
"""

import math
import re
from typing import Any

from rampup.recipe import Recipe
from rampup.techniques.technique import OptimizerTechnique

_MOMENTUM = 0.95  # Jordan et al., as are the next two
_NEWTON_SCHULZ = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_ADAMS_RMS = 0.2  # Liu et al.
_TABLE_OR_HEAD = re.compile(r"embed|table|wte|wpe|head\b|logits|classifier", re.IGNORECASE)


def _hidden_in_torch(model: Any) -> list[Any]:
    """The layers' weights of two axes or more, but for the tables and the last, which is taken for the head."""
    from torch import nn

    tables = {id(each.weight) for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    matrices = [
        weight
        for name, weight in model.named_parameters(remove_duplicate=False)
        if re.search(r"(weight|kernel)\w*$", name) and (nn.parameter.is_lazy(weight) or weight.ndim > 1)
    ]
    return [weight for weight in matrices if id(weight) not in tables and weight is not matrices[-1]]


def _orthogonal(matrix: Any) -> Any:
    """Moves all singular values near 1. It works on the shorter side, where the products are cheaper."""
    is_tall = matrix.shape[0] > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x.bfloat16() if x.is_cuda else x
    x = x / x.norm().clamp(min=1e-7)
    a, b, c = _NEWTON_SCHULZ
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=b, alpha=c), x, beta=a)
    return (x.T if is_tall else x).to(matrix.dtype)


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    from torch import Tensor, zeros_like

    from rampup.techniques.tensorwise import adam_direction, on_whole, optimizer_from

    hidden = {id(weight) for group in groups for weight in group.pop("marked")}

    def scaled_orthogonal(direction: Tensor) -> Any:
        matrix = direction.flatten(1)
        return _orthogonal(matrix).mul_(_ADAMS_RMS * math.sqrt(max(matrix.shape))).reshape(direction.shape)

    def muon(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
        if not state:
            state.update(mean=zeros_like(gradient))
        mean = state["mean"].lerp_(gradient, 1 - _MOMENTUM)
        return on_whole(scaled_orthogonal, gradient.lerp(mean, _MOMENTUM))  # Nesterov's look ahead

    def rule(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        update = muon if id(weight) in hidden and weight.ndim > 1 else adam_direction
        weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update(gradient, state, group), alpha=group["lr"])

    return optimizer_from(
        rule, "Muon", groups, lr=recipe.peak_lr, betas=recipe.betas, eps=recipe.eps, weight_decay=recipe.weight_decay
    )


def _labels_in_jax(params: Any) -> Any:
    """A tree has no layers, so tables and heads are known by their names. The last matrix is taken for the head too."""
    import jax

    matrices = [jax.tree_util.keystr(path) for path, leaf in jax.tree.leaves_with_path(params) if leaf.ndim > 1]
    hidden = {name for name in matrices[:-1] if not _TABLE_OR_HEAD.search(name)}
    return jax.tree.map_with_path(lambda path, _: "muon" if jax.tree_util.keystr(path) in hidden else "adam", params)


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import jax
    import optax

    def outputs_last(params: Any) -> Any:
        return jax.tree.map(lambda leaf: optax.contrib.MuonDimensionNumbers(tuple(range(leaf.ndim - 1)), -1), params)

    muon = optax.chain(
        optax.contrib.scale_by_muon(beta=_MOMENTUM, weight_dimension_numbers=outputs_last),
        optax.stateless_with_tree_map(
            lambda update, _: update * _ADAMS_RMS * math.sqrt(max(update.shape[-1], update.size // update.shape[-1]))
        ),
    )
    directions = optax.partition({"muon": muon, "adam": optax.scale_by_adam(*recipe.betas, recipe.eps)}, _labels_in_jax)
    return optax.chain(directions, optax.add_decayed_weights(recipe.weight_decay), optax.scale_by_learning_rate(lr))


muon = OptimizerTechnique(title="Muon", for_torch=_for_torch, marks=_hidden_in_torch, for_jax=_for_jax)
