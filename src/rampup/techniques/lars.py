"""LARS: SGD's update, scaled for each tensor to that tensor's own norm.

You, Gitman and Ginsburg 2017, "Large Batch Training of Convolutional Networks", algorithm 1.
"""

from typing import Any

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.results import Description
from rampup.techniques.technique import OptimizerTechnique

_MOMENTUM = 0.9  # the paper's
_FIRST_STEP = 0.005  # A guess at the rate times the trust, which is the share of its norm by which a tensor moves.


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    from torch import Tensor, zeros_like

    from rampup.techniques.tensorwise import norm, optimizer_from, trust_ratio

    def rule(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        if not state:
            state["velocity"] = zeros_like(weight)
        decay, weight_norm = group["weight_decay"], norm(weight)
        local_rate = trust_ratio(group["trust"] * weight_norm, norm(gradient) + decay * weight_norm)
        update = gradient.add(weight, alpha=decay).mul_(group["lr"] * local_rate)
        weight.sub_(state["velocity"].mul_(group["momentum"]).add_(update))

    return optimizer_from(
        rule,
        "Lars",
        groups,
        lr=recipe.peak_lr,
        momentum=recipe.momentum,
        weight_decay=recipe.weight_decay,
        trust=recipe.trust,
    )


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    return optax.lars(lr, recipe.weight_decay, trust_coefficient=recipe.trust, momentum=recipe.momentum)


def _in_place_of_sgd(recipe: Recipe, workload: Description) -> Recipe | None:
    if recipe.optimizer != "sgd":
        return None
    return recipe.replace(optimizer="lars", momentum=_MOMENTUM, trust=rounded(_FIRST_STEP / recipe.peak_lr))


lars = OptimizerTechnique(
    title="LARS",
    order=30,
    for_torch=_for_torch,
    for_jax=_for_jax,
    lr_scaling="linear",
    start_from=_in_place_of_sgd,
    expected_gain=0.6,
)
