"""Adam (Kingma and Ba 2015) and AdamW (Loshchilov and Hutter 2019).

The rate grows with the square root of the batch, and the first beta shrinks with it (Malladi et al. 2022).
"""

import math
from typing import Any

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.results import Description
from rampup.techniques.technique import OptimizerTechnique, Settings, Technique

LIKE_ADAM = ("adam", "adamw", "muon", "soap")  # the optimizers that share its rate, its betas and its eps

# All are guesses.
_LEAST_FIRST_BETA, _LEAST_SECOND_BETA = 0.7, 0.95  # where the averages stop smoothing anything
_SPANS_IN_A_RUN = 20  # of the second average
_RATE_FOR_SGD = 0.005  # where SGD has 0.1 and a momentum of 0.9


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


def shorter_first_beta(recipe: Recipe, prototype: Recipe) -> Settings:
    """Has the first average span as many samples at a larger batch as the prototype's does.

    The power stays in [0, 1) at any growth. The first-order form, 1 - growth * (1 - beta), goes negative.
    """
    beta, growth = prototype.betas[0], max(1, recipe.batch_size / prototype.batch_size)
    return {"betas": (round(max(math.pow(beta, growth), min(beta, _LEAST_FIRST_BETA)), 3), recipe.betas[1])}


def as_adamw(recipe: Recipe) -> Recipe | None:
    """Gives the AdamW that is most like the recipe's optimizer, or None if nothing is known of that one."""
    if recipe.optimizer == "sgd":
        effective_rate = recipe.peak_lr / (1 - recipe.momentum)
        lr = _RATE_FOR_SGD * math.sqrt(effective_rate)
        decay = rounded(recipe.weight_decay * effective_rate / lr)  # It shrinks the weights as fast as before.
        return recipe.replace(optimizer="adamw", lr=lr, momentum=0, weight_decay=decay)
    return recipe.replace(optimizer="adamw") if recipe.optimizer in LIKE_ADAM else None


def _in_place_of_sgd(recipe: Recipe, workload: Description) -> Recipe | None:
    return as_adamw(recipe) if recipe.optimizer == "sgd" else None


def _with_short_second_beta(recipe: Recipe, workload: Description) -> Recipe | None:
    """The default of 0.999 remembers the first gradients for longer than a short run lasts."""
    if recipe.optimizer not in LIKE_ADAM:
        return None
    steps = recipe.epochs * workload.rows["train"] / recipe.batch_size
    beta = round(max(_LEAST_SECOND_BETA, 1 - _SPANS_IN_A_RUN / steps), 3)
    return recipe.replace(betas=(recipe.betas[0], min(beta, recipe.betas[1])))


adam = OptimizerTechnique(
    title="Adam", for_torch=_adam_for_torch, for_jax=_adam_for_jax, follow_batch=shorter_first_beta
)
adamw = OptimizerTechnique(
    title="AdamW",
    order=25,
    for_torch=_adamw_for_torch,
    for_jax=_adamw_for_jax,
    follow_batch=shorter_first_beta,
    start_from=_in_place_of_sgd,
)
short_second_beta = Technique(title="Lower beta2 for Adam", order=20, start_from=_with_short_second_beta)
