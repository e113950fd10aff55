"""LAMB: Adam's update, scaled for each tensor to that tensor's own norm.

You et al. 2019, "Large Batch Optimization for Deep Learning", algorithm 2.
"""

from typing import Any

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import OptimizerTechnique

_FIRST_RATE = 0.04  # A guess. It is the share of its norm by which a tensor moves, so Adam's rate says nothing of it.


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    from torch import Tensor

    from rampup.techniques.tensorwise import adam_direction, norm, optimizer_from, trust_ratio

    def rule(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        update = adam_direction(gradient, state, group).add_(weight, alpha=group["weight_decay"])
        weight.sub_(update.mul_(group["lr"] * trust_ratio(norm(weight), norm(update))))

    return optimizer_from(
        rule, "Lamb", groups, lr=recipe.peak_lr, betas=recipe.betas, eps=recipe.eps, weight_decay=recipe.weight_decay
    )


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    return optax.lamb(lr, *recipe.betas, recipe.eps, weight_decay=recipe.weight_decay)


def _in_place_of_adam(recipe: Recipe, workload: Description) -> Recipe | None:
    return recipe.replace(optimizer="lamb", lr=_FIRST_RATE) if recipe.optimizer in ("adam", "adamw") else None


lamb = OptimizerTechnique(
    title="LAMB", order=30, for_torch=_for_torch, for_jax=_for_jax, start_from=_in_place_of_adam, expected_gain=0.6
)
