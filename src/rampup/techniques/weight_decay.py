"""Weight decay that follows the batch and the length, so that the weights forget at one pace in every run.

Wang and Aitchison 2024, "How to set AdamW's weight decay as you scale model and dataset size": the weights are a moving
average of the updates over 1 / (rate x decay) steps, and it is that span's share of the run that carries over.
"""

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.results import Description
from rampup.techniques.adam import LIKE_ADAM
from rampup.techniques.technique import Technique

_SPANS_IN_A_RUN = 1  # at the peak rate. In short runs of the benchmark suite, 3 nearly always cost quality.


def _with_decay(recipe: Recipe, workload: Description) -> Recipe | None:
    if recipe.optimizer not in LIKE_ADAM:
        return None
    steps = recipe.epochs * workload.rows["train"] / recipe.batch_size
    highest_rate = recipe.peak_lr * max(1, recipe.table_lr_factor)
    decoupled = "adamw" if recipe.optimizer == "adam" else recipe.optimizer
    return recipe.replace(optimizer=decoupled, weight_decay=rounded(_SPANS_IN_A_RUN / (highest_rate * steps)))


weight_decay = Technique(
    title="Weight decay by length", keys=("weight_decay",), order=35, start_from=_with_decay, expected_gain=0.9
)
