"""A rate that rises and then decays, which lets a large batch take a high peak (Goyal et al. 2017)."""

from rampup.recipe import Recipe
from rampup.techniques.technique import Technique

# Shares of the run. All are guesses.
_LONG, _SHORT = 0.3, 0.05
_BEFORE_OWN_SCHEDULE = 0.1


def with_warmup_and_decay(recipe: Recipe, own_schedule: bool) -> Recipe:
    """Gives the schedule of every trial. The decay is added only if the prototype and the workload bring none."""
    if own_schedule:
        return recipe.replace(warmup=max(recipe.warmup, _BEFORE_OWN_SCHEDULE))
    return recipe.replace(warmup=_LONG, decay="linear" if recipe.decay == "none" else recipe.decay)


short_warmup = Technique(
    title="Short warm-up", order=10, start_from=lambda recipe, prototype: recipe.replace(warmup=_SHORT), is_remedy=True
)
