"""A recipe's optimizer, schedule and batches, for a training loop of the user's own."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from rampup.adapters.lightning.optimizers import taken_apart
from rampup.adapters.scheduler import without_schedulers
from rampup.disk import expanded
from rampup.engine.torch.optimizers import build_optimizer
from rampup.engine.training.averaging import moved_average, share_in_average
from rampup.errors import InputError
from rampup.loader.order import Span, rows_at
from rampup.recipe import Recipe
from rampup.recipe.file import read_settings
from rampup.recipe.schedule import Step, plan_steps


def optimizer_for(
    model: Any,
    recipe: Recipe | str | Path,
    *,
    rows: int,
    optimizer: Any = None,
    schedule: Callable[[float], float] | None = None,
) -> tuple[Any, Any]:
    """Gives the optimizer and the scheduler of a recipe. Step the scheduler after each optimizer step.

    A run has `scheduler.total_steps` steps. If the recipe has an `average`, the last leaves it in the model.

    Args:
        model: A torch module. A Keras model gets a Keras optimizer and a callback, and JAX's parameters get an Optax
            transformation and the number of steps.
        recipe: A `recipe.yaml`, or the folder of its search.
        rows: Of one epoch.
        optimizer: The prototype's own, fresh, whose groups and hooks are kept; or what `configure_optimizers` returns.
        schedule: The workload's own, which counts unless the recipe has a cooldown.
    """
    recipe = _read(recipe)
    steps = _steps(recipe, rows, schedule)
    if any(kind.__module__.startswith("keras.") for kind in type(model).__mro__):
        from rampup.adapters.keras.own_loop import for_keras

        return for_keras(model, recipe, optimizer, lambda module, own: _for_torch(module, recipe, steps, own))
    if isinstance(model, nn.Module):
        return _for_torch(model, recipe, steps, optimizer)
    from rampup.adapters.optax import for_optax

    return for_optax(model, recipe, steps), len(steps)


def batches_for(recipe: Recipe | str | Path, *, rows: int, seed: int = 0) -> "_Batches":
    """Gives the row numbers of each step of a whole run, in rampup's order, as a `DataLoader`'s `batch_sampler`."""
    return _Batches(_steps(_read(recipe), rows), rows, seed)


class _Batches:
    def __init__(self, steps: list[Step], rows: int, seed: int) -> None:
        self._steps, self._rows, self._seed = steps, rows, seed

    def __len__(self) -> int:
        return len(self._steps)

    def __iter__(self) -> Iterator[list[int]]:
        for step in self._steps:
            yield rows_at(Span(step.epoch, step.start, step.stop), self._rows, self._seed).tolist()


class Scheduler(torch.optim.lr_scheduler.LRScheduler):
    """Sets the rate of each of a recipe's steps, and 0 after the last. It also keeps the weights' average."""

    def __init__(self, optimizer: torch.optim.Optimizer, model: nn.Module, recipe: Recipe, steps: list[Step]) -> None:
        self.total_steps, self._model, self._span, self._steps = len(steps), model, recipe.average, steps
        self._average: dict[str, Any] | None = None
        self._averaged_at = 0.0
        super().__init__(optimizer)

    def get_lr(self) -> list[Any]:
        factor = self._steps[self.last_epoch].lr_factor if self.last_epoch < self.total_steps else 0
        return [peak * factor for peak in self.base_lrs]

    def step(self, epoch: int | None = None) -> None:
        super().step(epoch)
        done = self.last_epoch
        if self._span and 0 < done <= self.total_steps and (now := self._steps[done - 1].averaged_at):
            weights = {name: each.detach().clone() for name, each in self._model.state_dict().items()}
            self._average = moved_average(self._average, weights, share_in_average(self._averaged_at, now, self._span))
            self._averaged_at = now
            if done == self.total_steps:
                self._model.load_state_dict(self._average)

    def state_dict(self) -> dict[str, Any]:
        return {name: each for name, each in super().state_dict().items() if name not in ("_model", "_steps")}


class _Declared(NamedTuple):
    optimizer: Callable[[Any, Recipe], Any] | None
    recipe: Recipe


def _for_torch(model: nn.Module, recipe: Recipe, steps: list[Step], given: Any) -> tuple[Any, Scheduler]:
    own = None if given is None else without_schedulers(taken_apart(given)[0], None)
    if own is None and recipe.optimizer == "own":
        raise InputError("This recipe keeps the prototype's own optimizer. Pass that as optimizer=.")
    declared = _Declared(own and (lambda model, recipe: own), recipe)
    optimizer = build_optimizer(declared, recipe, model, asked=Recipe.model_fields).optimizer
    return optimizer, Scheduler(optimizer, model, recipe, steps)


def _read(recipe: Recipe | str | Path) -> Recipe:
    if isinstance(recipe, Recipe):
        return recipe
    path = expanded(recipe)
    return Recipe(**read_settings(path / "recipe.yaml" if path.is_dir() else path))


def _steps(recipe: Recipe, rows: int, schedule: Callable[[float], float] | None = None) -> list[Step]:
    if not isinstance(rows, int) or rows < 1:
        raise InputError(f"rows={rows!r} must be the number of training rows, as in rows=len(dataset).")
    return list(plan_steps(recipe, rows, schedule))
