"""SGD with momentum. Its rate grows linearly with the batch (Goyal et al. 2017)."""

from typing import Any

from rampup.recipe import Recipe
from rampup.techniques.technique import OptimizerTechnique


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    import torch

    return torch.optim.SGD(groups, recipe.peak_lr, recipe.momentum, weight_decay=recipe.weight_decay)


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import optax

    decay = optax.add_decayed_weights(recipe.weight_decay) if recipe.weight_decay else optax.identity()
    return optax.chain(decay, optax.sgd(lr, recipe.momentum or None))


sgd = OptimizerTechnique(title="SGD", for_torch=_for_torch, for_jax=_for_jax, lr_scaling="linear")
