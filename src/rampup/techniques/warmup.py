"""A rate that rises, stays flat and then cools down to 0 (Goyal et al. 2017; Hägele et al. 2024)."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Technique

# Shares of the run. All are guesses.
_WARMUP, _COOLDOWN = 0.1, 0.5
_LONG_WARMUP = 0.3


def with_warmup_and_cooldown(recipe: Recipe) -> Recipe:
    """Gives the schedule of the search's trials. A workload's own was made for another length, so it is replaced."""
    return recipe.replace(warmup=_WARMUP, decay="linear", cooldown=_COOLDOWN, grow_batch=1)


def _with_long_warmup(recipe: Recipe, workload: Description) -> Recipe:
    """The decay follows at once, so the peak can be higher."""
    return recipe.replace(warmup=_LONG_WARMUP, decay="linear", cooldown=1)


long_warmup = Technique(title="Long warm-up", order=10, start_from=_with_long_warmup, expected_gain=0.95)
