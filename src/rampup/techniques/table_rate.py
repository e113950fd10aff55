"""A rate of their own for embedding tables.

Adam moves every weight about equally far. `nn.Embedding` starts some twenty times as large as a layer's weights, so at
one rate for all, its rows learn that much more slowly.
"""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Technique

_LEAST_FACTOR, _MOST_FACTOR = 3, 10  # Guesses at what is worth a trial, and at what stays stable.


def _with_table_rate(recipe: Recipe, workload: Description) -> Recipe | None:
    if workload.table_scale < _LEAST_FACTOR or recipe.optimizer in ("own", "lamb", "lars"):
        return None
    return recipe.replace(table_lr_factor=min(_MOST_FACTOR, round(workload.table_scale)))


table_rate = Technique(
    title="A higher rate for tables",
    keys=("table_lr_factor",),
    order=34,
    start_from=_with_table_rate,
    expected_gain=1.15,
)
