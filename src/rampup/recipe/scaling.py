"""A recipe's numbers as people read and write them."""

from rampup.recipe.recipe import Recipe


def rounded(value: float) -> float:
    """Rounds to figures that a person would write, on a grid that doubling and halving stay on."""
    return float(f"{value:.3g}")


def explain_rate(recipe: Recipe) -> str | None:
    """The scaling rule in words, if one applies."""
    if recipe.lr_scaling == "none" or recipe.base_batch_size is None:
        return None
    growth = f"{recipe.batch_size}/{recipe.base_batch_size}"
    rule, factor = ("linear", growth) if recipe.lr_scaling == "linear" else ("square-root", f"sqrt({growth})")
    return f"Learning rate {recipe.peak_lr:.4g} = {recipe.lr:.4g} x {factor}, by the {rule} rule."
