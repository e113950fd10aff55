"""Which samples each step takes, and at what rate. Everything advances by samples, so devices cannot change it."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rampup.recipe.recipe import Recipe

SNAPSHOTS = 16  # of the weights, within the span of their average. A guess at where more of them add nothing.


@dataclass(frozen=True)
class Step:
    """One optimizer step over positions `start` to `stop` of an epoch."""

    number: int  # counts from 1
    epoch: int
    start: int
    stop: int
    samples: int  # taken by the end of this step, over all epochs
    lr_factor: float  # times the recipe's peak rate
    evaluate: bool
    averaged_at: float | None = None  # the share of the run that is done, if the average takes in these weights

    @property
    def rows(self) -> int:
        return self.stop - self.start


def total_samples(recipe: Recipe, rows: int) -> int:
    if recipe.steps:
        epochs, more_steps = divmod(recipe.steps, math.ceil(rows / recipe.batch_size))
        return epochs * rows + more_steps * recipe.batch_size
    return max(1, round(recipe.epochs * rows))


def in_epochs(recipe: Recipe, rows: int) -> Recipe:
    """Gives the same run, with its length in epochs."""
    return recipe.replace(epochs=total_samples(recipe, rows) / rows) if recipe.steps else recipe


def plan_steps(
    recipe: Recipe, rows: int, own_schedule: Callable[[float], float] | None = None, samples: int = 0, steps: int = 0
) -> Iterator[Step]:
    """The steps that remain after `steps` steps have taken `samples` samples. No step crosses an epoch's end.

    Warm-up is read at a step's end and decay at its start, so neither the first nor the last step has a rate of 0.
    A workload's `own_schedule` takes the place of the recipe's decay, unless the recipe has a cooldown.
    """
    total = total_samples(recipe, rows)
    own_schedule = None if recipe.cooldown else own_schedule
    between_snapshots = (recipe.average or 1) * total / SNAPSHOTS
    between_evaluations = max(1.0, recipe.eval_every * rows)
    while samples < total and steps < (recipe.max_steps or math.inf):
        epoch, start = divmod(samples, rows)
        decay = float(own_schedule(samples / total)) if own_schedule else _decay(recipe, samples / total)
        growth = _growth(recipe, decay)
        size = min(recipe.batch_size * growth, rows - start, total - samples)
        before, samples, steps = samples, samples + size, steps + 1
        warmup = min(1.0, samples / (recipe.warmup * total)) if recipe.warmup else 1.0
        due = (samples + 0.5) // between_evaluations > (before + 0.5) // between_evaluations
        last = samples == total or steps == recipe.max_steps
        snapshot = (
            recipe.average and (total - before - 1) // between_snapshots > (total - samples - 1) // between_snapshots
        )
        averaged_at = samples / total if snapshot else None
        yield Step(steps, epoch, start, start + size, samples, warmup * decay * growth, due or last, averaged_at)


def count_steps(recipe: Recipe, rows: int, samples: int) -> int:
    """How many steps `plan_steps` takes for a run's first `samples` samples, without going through them."""
    total = total_samples(recipe, rows)
    done = steps = 0
    while done < samples:
        growth = _growth(recipe, _decay(recipe, done / total))
        until = _end_of_growth(recipe, growth, done, samples, total)
        size = recipe.batch_size * growth
        epoch_end = min((done // rows + 1) * rows, total)
        taken = -(-(min(until, epoch_end) - done) // size)
        done, steps = min(done + taken * size, epoch_end), steps + taken
        whole_epochs = max(0, until - done) // rows
        done, steps = done + whole_epochs * rows, steps + whole_epochs * -(-rows // size)
    return steps


def _end_of_growth(recipe: Recipe, growth: int, start: int, stop: int, total: int) -> int:
    """The first sample after `start` at which the batch has grown further, or `stop`. It is found by bisection."""
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (middle, stop) if _growth(recipe, _decay(recipe, middle / total)) == growth else (start, middle)
    return stop


def _decay(recipe: Recipe, progress: float) -> float:
    if recipe.decay == "none":
        return 1.0
    start = max(recipe.warmup, 1 - (recipe.cooldown or 1))
    elapsed = (progress - start) / (1 - start) if progress > start else 0.0
    return 1 - elapsed if recipe.decay == "linear" else (1 + math.cos(math.pi * elapsed)) / 2


def _growth(recipe: Recipe, decay: float) -> int:
    """The batch doubles each time the rate would have halved (Smith et al. 2017), up to `grow_batch` times."""
    growth = 1
    while 2 * growth <= recipe.grow_batch and 2 * growth * decay <= 1:
        growth *= 2
    return growth
