"""Calling a workload's hooks."""

from collections.abc import Callable, Mapping

import torch
from torch import nn

from rampup.engine.context import RunContext
from rampup.engine.torch.state import TorchState
from rampup.loader.randomness import key
from rampup.recipe import Recipe
from rampup.recipe.schedule import Step, total_samples
from rampup.workload import Moment


class Hooks:
    """Their random draws on the host are alike on every rank, so weights that they change stay alike."""

    def __init__(
        self, run: RunContext, recipe: Recipe, model: nn.Module, optimizer: torch.optim.Optimizer, state: TorchState
    ) -> None:
        self._run, self._recipe, self._model, self._optimizer, self._state = run, recipe, model, optimizer, state

    def call(self, hook: Callable[..., object], step: Step, is_done: bool, metrics: Mapping[str, float]) -> object:
        rows = len(self._run.feeds["train"])
        total = total_samples(self._recipe, rows)
        moment = Moment(
            step=step.number if is_done else step.number - 1,
            epoch=step.epoch,
            batch=step.start // self._recipe.batch_size,
            ends_epoch=step.stop == rows or step.samples == total,
            progress=(step.samples if is_done else step.samples - step.rows) / total,
            recipe=self._recipe,
            optimizer=self._optimizer,
            state=self._state.of_hooks,
            metrics=metrics,
        )
        torch.default_generator.manual_seed(key(self._run.spec.seed, "hook", step.number, int(is_done)))
        with torch.no_grad():
            answer = hook(self._model, moment)
        if step.number == 1:
            self._state.require_storable_hooks()
        return answer
