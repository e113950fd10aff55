"""The installed techniques."""

from functools import cache
from importlib.metadata import EntryPoint

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.recipe import OPTIMIZER_PREFIX, registered_optimizers, registered_techniques
from rampup.techniques.technique import OptimizerTechnique, Settings, Technique


@cache
def all_techniques() -> list[Technique]:
    """Gives them in the order in which they are tried, which a resume must find unchanged."""
    return sorted(map(_load, registered_techniques()), key=lambda technique: (technique.order, technique.title))


def turned_on(settings: Settings) -> list[Technique]:
    return [each for each in all_techniques() if any(settings.get(key) for key in each.keys)]


def optimizer_of(recipe: Recipe) -> OptimizerTechnique | None:
    """Gives None for a workload's own optimizer."""
    if recipe.optimizer == "own":
        return None
    technique = _load(registered_optimizers()[recipe.optimizer])
    assert isinstance(technique, OptimizerTechnique)
    return technique


def at_batch_size(recipe: Recipe, batch_size: int) -> Recipe:
    """Moves `recipe` to a new batch size, with the rate that its optimizer's rule suggests.

    A workload's own optimizer gets the square root, as the more careful of the two rules.
    """
    growth, optimizer = batch_size / recipe.batch_size, optimizer_of(recipe)
    factor = growth if optimizer and optimizer.lr_scaling == "linear" else growth**0.5
    return recipe.replace(batch_size=batch_size, lr=recipe.peak_lr * factor, lr_scaling="none", base_batch_size=None)


@cache
def _load(entry: EntryPoint) -> Technique:
    fix = f"Mend or uninstall the package that registers {entry.value}."
    try:
        technique = entry.load()
    except Exception as error:
        raise InputError(
            f"The technique {entry.name} cannot be loaded: {type(error).__name__}: {error}. {fix}"
        ) from error
    kind = OptimizerTechnique if entry.name.startswith(OPTIMIZER_PREFIX) else Technique
    if not isinstance(technique, kind):
        raise InputError(f"The technique {entry.name} is no rampup.{kind.__name__}. {fix}")
    return technique
