"""Adam (Kingma and Ba 2015) and AdamW (Loshchilov and Hutter 2019).

The rate grows with the square root of the batch, and the betas shrink with it (Malladi et al. 2022).
"""

import math
from typing import Any

from rampup.recipe import Recipe
from rampup.techniques.technique import OptimizerTechnique, Settings, Technique

_LEAST_BETAS = (0.7, 0.9)  # A guess at where the averages stop smoothing anything.


def _adam_for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    import torch

    return torch.optim.Adam(groups, recipe.peak_lr, recipe.betas, recipe.eps, recipe.weight_decay)


def _adamw_for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    import torch

    return torch.optim.AdamW(groups, recipe.peak_lr, recipe.betas, recipe.eps, recipe.weight_decay)


def _adam_for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    decay = optax.add_decayed_weights(recipe.weight_decay) if recipe.weight_decay else optax.identity()
    return optax.chain(decay, optax.adam(lr, *recipe.betas, recipe.eps))


def _adamw_for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    return optax.adamw(lr, *recipe.betas, recipe.eps, weight_decay=recipe.weight_decay)


def _beta(which: int, recipe: Recipe, prototype: Recipe) -> float:
    """Gives the beta whose average spans as many samples at the recipe's batch size as the prototype's does.

    The power stays in [0, 1) at any growth. The first-order form, 1 - growth * (1 - beta), goes negative.
    """
    beta, growth = prototype.betas[which], recipe.batch_size / prototype.batch_size
    return round(max(math.pow(beta, growth), min(beta, _LEAST_BETAS[which])), 6)


def _follow_batch(recipe: Recipe, prototype: Recipe) -> Settings:
    return {"betas": (_beta(0, recipe, prototype), recipe.betas[1])}


def _with_short_second_beta(recipe: Recipe, prototype: Recipe) -> Recipe | None:
    if recipe.optimizer not in ("adam", "adamw"):
        return None
    return recipe.replace(betas=(recipe.betas[0], _beta(1, recipe, prototype)))


adam = OptimizerTechnique(title="Adam", for_torch=_adam_for_torch, for_jax=_adam_for_jax, follow_batch=_follow_batch)
adamw = OptimizerTechnique(
    title="AdamW", for_torch=_adamw_for_torch, for_jax=_adamw_for_jax, follow_batch=_follow_batch
)
short_second_beta = Technique(title="Short second beta", order=20, start_from=_with_short_second_beta, is_remedy=True)
