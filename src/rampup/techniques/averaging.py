"""A moving average of the weights, which takes out noise that a cooldown leaves."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Technique

# Shares of the run. Both are guesses.
_SPAN = 0.1
_COOLDOWN = 0.2  # The average does most of a cooldown's work, so the rate can stay high for longer.


def _with_average(recipe: Recipe, workload: Description) -> Recipe:
    return recipe.replace(average=_SPAN, decay="linear", cooldown=_COOLDOWN)


averaging = Technique(
    title="Weight averaging", keys=("average",), order=36, start_from=_with_average, expected_gain=0.95
)
