"""From the prototype to the winner one technique at a time, to show what each is worth."""

import math
from collections.abc import Iterator

from rampup.recipe import Recipe
from rampup.recipe.scaling import at_batch_size
from rampup.runs.results import Description
from rampup.tuning.outcome import Rung, Trial
from rampup.tuning.search import layerwise, with_schedule
from rampup.tuning.trials import Trials
from rampup.wording import duration, score

_OPTIMIZER = ("optimizer", "lr", "betas", "momentum", "trust")
_STEP = ("fused", "sparse", "compile", "cuda_graphs", "threads", "workers")


def climb(trials: Trials, workload: Description, prototype: Recipe, winner: Recipe, seed: int) -> list[Rung]:
    """One seed a rung, each for as many epochs as the winner."""

    def run(name: str, recipe: Recipe) -> Trial:
        trial = Trial.of(trials.train("ladder", recipe, seed, name).result)
        result = f"{score(trial.test)} in {duration(trial.seconds)}" if trial.status == "completed" else trial.status
        trials.say(f"  {name}: {result}")
        return trial

    def quality(trial: Trial) -> float:
        return workload.direction * trial.valid if math.isfinite(trial.valid) else -math.inf

    below = start = prototype.replace(epochs=winner.epochs, max_steps=None, target=None, patience=None)
    rungs = []
    for name, recipe, aside in _rungs(workload, start, winner):
        if recipe != below:
            rungs.append(Rung(name=name, trial=run(name, recipe), aside=aside))
            below = below if aside else recipe

    scheduled = with_schedule(start, workload.own_schedule).replace(epochs=min(winner.epochs, prototype.epochs))
    hint = at_batch_size(winner, start.batch_size).lr / start.lr if winner.optimizer == start.optimizer else 4
    factors = (hint, math.sqrt(hint)) if abs(math.log2(hint)) > 1 else (1, 2)
    rates = [run(f"Prototype's batch, {f:.2g} x rate", scheduled.replace(lr=start.lr * f)) for f in factors]
    return [*rungs, Rung(name="Prototype's batch, tuned rate", trial=max(rates, key=quality), aside=True)]


def _rungs(workload: Description, start: Recipe, winner: Recipe) -> Iterator[tuple[str, Recipe, bool]]:
    def taking(recipe: Recipe, *keys: str) -> Recipe:
        return recipe.replace(**{key: getattr(winner, key) for key in keys})

    scaled = at_batch_size(start, winner.batch_size)
    yield "Large batch", scaled.replace(lr=start.peak_lr), False
    yield "Scaled rate", scaled, False
    yield "Warm-up and decay", (recipe := taking(scaled, "warmup", "decay")), False
    switched = winner.optimizer != start.optimizer
    yield winner.optimizer.upper() if switched else "Tuned optimizer", (recipe := taking(recipe, *_OPTIMIZER)), False
    if layerwise(recipe) != recipe and not switched:
        yield layerwise(recipe).optimizer.upper(), layerwise(recipe), True
    if winner.precision == recipe.precision:
        yield "Mixed precision", recipe.replace(precision=workload.machine.precisions[-1]), True
    yield "Mixed precision", (recipe := taking(recipe, "precision")), False
    yield "Fast step", (recipe := taking(recipe, *_STEP)), False
    yield f"{winner.ranks} devices", taking(recipe, "devices", "nodes"), False
