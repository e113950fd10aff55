"""NovoGrad: momentum on gradients that are each divided by a running norm of their whole tensor.

Ginsburg et al. 2019, "Stochastic Gradient Methods with Layer-wise Adaptive Moments", algorithm 1. It is the published
optimizer of Jasper and QuartzNet, and keeps one number for a tensor where Adam keeps one for each weight.
"""

from typing import Any

from rampup.recipe import Recipe
from rampup.techniques.technique import OptimizerTechnique


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    from torch import Tensor, zeros_like

    from rampup.techniques.tensorwise import norm, optimizer_from

    def rule(weight: Tensor, gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> None:
        (beta1, beta2), square = group["betas"], norm(gradient).square()
        if not state:
            state.update(velocity=zeros_like(weight), square=square)
        state["square"] = state["square"].lerp(square, 1 - beta2)
        update = (gradient / (state["square"].sqrt() + group["eps"])).add_(weight, alpha=group["weight_decay"])
        weight.sub_(state["velocity"].mul_(beta1).add_(update), alpha=group["lr"])

    settings = {"lr": recipe.peak_lr, "betas": recipe.betas, "eps": recipe.eps, "weight_decay": recipe.weight_decay}
    return optimizer_from(rule, "NovoGrad", groups, **settings)


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    return optax.novograd(lr, *recipe.betas, recipe.eps, weight_decay=recipe.weight_decay)


novograd = OptimizerTechnique(title="NovoGrad", for_torch=_for_torch, for_jax=_for_jax)
