"""From the prototype to the winner one technique at a time, to show what each is worth."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.registry import all_techniques, at_batch_size, optimizer_of
from rampup.techniques.technique import OptimizerTechnique, Technique
from rampup.techniques.warmup import with_warmup_and_cooldown
from rampup.tuning.outcome import Rung, Trial
from rampup.tuning.trials import Trials
from rampup.wording import amount, duration, score

_OPTIMIZER_KEYS = ("optimizer", "lr", "betas", "momentum", "trust")
_RATE_HINT = 4  # A guess at how far the prototype's rate can rise, where the winner's is another optimizer's.


class Planned(NamedTuple):
    name: str
    recipe: Recipe
    aside: bool = False  # The winner does without it, so the next rung does not build on it.


def climb(trials: Trials, workload: Description, prototype: Recipe, winner: Recipe, seed: int) -> list[Rung]:
    """Runs each rung on one seed, for as many epochs as the winner."""

    def run(name: str, recipe: Recipe) -> Trial:
        trial = Trial.of(trials.train("ladder", recipe, seed, name).result)
        result = f"{score(trial.test)} in {duration(trial.seconds)}" if trial.status == "completed" else trial.status
        trials.say(f"  {name}: {result}")
        return trial

    def quality(trial: Trial) -> float:
        return workload.direction * trial.valid if math.isfinite(trial.valid) else -math.inf

    below = start = prototype.replace(epochs=winner.epochs, max_steps=None, target=None, patience=None)
    rungs = []
    for name, recipe, aside in plan_rungs(workload, start, winner):
        if recipe != below:
            rungs.append(Rung(name=name, trial=run(name, recipe), aside=aside))
            below = below if aside else recipe

    scheduled = with_warmup_and_cooldown(start).replace(epochs=min(winner.epochs, prototype.epochs))
    hint = at_batch_size(winner, start.batch_size).lr / start.lr if winner.optimizer == start.optimizer else _RATE_HINT
    factors = (hint, math.sqrt(hint)) if abs(math.log2(hint)) > 1 else (1, 2)
    rates = [run(f"Prototype's batch, {amount(f)} x rate", scheduled.replace(lr=start.lr * f)) for f in factors]
    return [*rungs, Rung(name="Prototype's batch, tuned rate", trial=max(rates, key=quality), aside=True)]


def plan_rungs(workload: Description, start: Recipe, winner: Recipe) -> Iterator[Planned]:
    recipe = at_batch_size(start, winner.batch_size)
    yield Planned("Large batch", recipe.replace(lr=start.peak_lr))
    yield Planned("Scaled rate", recipe)
    recipe = _taking(recipe, winner, "warmup", "decay", "cooldown")
    yield Planned("Warm-up and decay", recipe)

    recipe = _taking(recipe, winner, *_OPTIMIZER_KEYS)
    switched_to = optimizer_of(winner) if winner.optimizer != start.optimizer else None
    yield Planned(switched_to.title if switched_to else "Tuned optimizer", recipe)

    for technique in all_techniques():
        taken = _taking(recipe, winner, *technique.keys)
        if taken != recipe:
            yield from _rungs_of(technique, workload, recipe, taken)
            recipe = taken
        elif passed_over := _passed_over(technique, workload, start, recipe):
            yield Planned(technique.title, passed_over, aside=True)

    spread = _taking(recipe, winner, "devices", "nodes")
    yield Planned(f"{winner.ranks} devices", spread)


def _rungs_of(technique: Technique, workload: Description, below: Recipe, above: Recipe) -> Iterator[Planned]:
    *first, (last_title, _) = technique.parts(workload) or [(technique.title, {})]
    for title, settings in first:
        yield Planned(title, below.replace(**settings))
    yield Planned(last_title, above)


def _passed_over(technique: Technique, workload: Description, start: Recipe, recipe: Recipe) -> Recipe | None:
    """Adds to `recipe` an optimizer or an approximation that applies, but that the winner does without."""
    if (rival := technique.start_from(recipe, workload)) and _is_another_optimizer(technique, rival, recipe):
        return rival
    options = () if technique.keeps_mathematics else technique.speed_options(workload, start)
    return recipe.replace(**options[-1]) if options else None


def _is_another_optimizer(technique: Technique, rival: Recipe, recipe: Recipe) -> bool:
    return isinstance(technique, OptimizerTechnique) and rival.optimizer != recipe.optimizer


def _taking(recipe: Recipe, winner: Recipe, *keys: str) -> Recipe:
    return recipe.replace(**{key: getattr(winner, key) for key in keys})
