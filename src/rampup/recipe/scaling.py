"""First guesses for a recipe at another batch size."""

from rampup.recipe.recipe import Recipe


def at_batch_size(recipe: Recipe, batch_size: int) -> Recipe:
    """`recipe` at a new batch size, with the rate that its optimizer's rule suggests.

    SGD and LARS scale the rate linearly (Goyal et al. 2017); the Adam family by the square root (Malladi et al. 2022).
    A workload's own optimizer gets the square root too, as the more careful of the two.
    """
    growth = batch_size / recipe.batch_size
    factor = growth if recipe.optimizer in ("sgd", "lars") else growth**0.5
    return recipe.replace(batch_size=batch_size, lr=recipe.peak_lr * factor, lr_scaling="none", base_batch_size=None)


def scaled_betas(betas: tuple[float, float], growth: float) -> tuple[float, float]:
    """Adam's betas for a batch `growth` times larger, so that its averages span as many samples as before.

    The power stays in [0, 1) at any growth. The first-order form, 1 - growth * (1 - beta), goes negative.
    """
    return betas[0] ** growth, betas[1] ** growth


def explain_rate(recipe: Recipe) -> str | None:
    """The scaling rule in words, if one applies."""
    if recipe.lr_scaling == "none" or recipe.base_batch_size is None:
        return None
    growth = f"{recipe.batch_size}/{recipe.base_batch_size}"
    rule, factor = ("linear", growth) if recipe.lr_scaling == "linear" else ("square-root", f"sqrt({growth})")
    return f"Learning rate {recipe.peak_lr:.4g} = {recipe.lr:.4g} x {factor}, by the {rule} rule."
