"""A `torch.optim.lr_scheduler` as a workload's `schedule`."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rampup.adapters.refusal import TO_THE_COMMAND
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.plateau import Plateau
from rampup.recipe.schedule import Step, plan_steps, total_samples
from rampup.workload import Moment

_SCHEDULERS_KEYS = ("initial_lr", "max_lr", "min_lr", "base_momentum", "max_momentum")  # that they add to a group


def from_scheduler(
    build: Callable[[Any], Any], *, lr: float, steps: int, monitor: str | None = None
) -> Callable[[float], float]:
    """Plays a scheduler through once and keeps its shape, which then fits a run of any batch size and length.

    Args:
        build: `build(optimizer)` gives the scheduler, as in the script.
        lr: The prototype's rate.
        steps: How often the script calls the scheduler's `step` in a whole run: its steps, or its epochs.
        monitor: The metric that a `ReduceLROnPlateau` follows. The default is the validation loss, or with
            `mode="max"` the quality measure.
    """
    if steps < 1 or lr <= 0:
        raise InputError(f"from_scheduler got lr={lr} and steps={steps}. Both must be above 0.")
    optimizer = _stand_in(lr)
    if is_plateau(scheduler := build(optimizer)):
        return as_plateau(scheduler, steps, monitor or ("loss" if scheduler.mode == "min" else None))
    factors = [optimizer.param_groups[0]["lr"] / lr]
    for _ in range(steps - 1):
        optimizer.step()
        scheduler.step()
        factors.append(optimizer.param_groups[0]["lr"] / lr)
    return lambda progress: float(factors[min(int(progress * steps + 1e-6), steps - 1)])


def is_plateau(scheduler: Any) -> bool:
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    return isinstance(scheduler, ReduceLROnPlateau)


def as_plateau(scheduler: Any, steps: int, monitor: str | None) -> Plateau:
    """Takes a `ReduceLROnPlateau` that has had no step."""
    state, lr = scheduler.state_dict(), float(scheduler.optimizer.param_groups[0]["lr"])
    return Plateau(partial(_factor_after, state | {"min_lrs": state["min_lrs"][:1]}, lr), steps, monitor)


def _factor_after(state: dict[str, Any], lr: float, scores: Sequence[float]) -> float:
    from torch.optim.lr_scheduler import ReduceLROnPlateau

    scheduler = ReduceLROnPlateau(optimizer := _stand_in(lr))
    scheduler.load_state_dict(state)
    for score in scores:
        scheduler.step(score)
    return float(optimizer.param_groups[0]["lr"] / lr)


def _stand_in(lr: float) -> Any:
    import torch

    return torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr)


@dataclass(frozen=True)
class Played:
    """What a trainer's schedulers did to its optimizer over the prototype's run. It serves as a `schedule`."""

    starts: NDArray[np.float64]  # the progress before each step
    factors: NDArray[np.float64]
    peaks: list[float]  # by group
    momenta: NDArray[np.float64] | None  # if they change too, as under `OneCycleLR`

    def __call__(self, progress: float) -> float:
        return float(self.factors[self._step(progress)])

    def set_momentum(self, moment: Moment) -> None:
        """A recipe with a cooldown has a schedule of its own."""
        if self.momenta is None or moment.recipe.cooldown:
            return
        momentum = float(self.momenta[self._step(moment.progress)])
        for group in moment.optimizer.param_groups:
            group.update({"betas": (momentum, group["betas"][1])} if "betas" in group else {"momentum": momentum})

    def _step(self, progress: float) -> int:
        return int(np.searchsorted(self.starts, progress, side="right")) - 1


def play(optimizer: Any, after: Callable[[Step], None], prototype: Recipe, rows: int) -> Played:
    """Goes through the prototype's steps without training. `after` steps the schedulers as their trainer would."""
    total, groups = total_samples(prototype, rows), optimizer.param_groups
    starts, rates, momenta = [], [], []
    with warnings.catch_warnings(action="ignore"):  # that the optimizer has taken no step
        for step in plan_steps(prototype, rows):
            starts.append((step.samples - step.rows) / total)
            rates.append([float(group["lr"]) for group in groups])
            momenta.append(groups[0]["betas"][0] if "betas" in groups[0] else groups[0].get("momentum", 0))
            if step.samples < total:
                after(step)
    peaks = np.max(rates, axis=0)
    factors = np.array(rates)[:, peaks > 0] / peaks[peaks > 0]
    if not factors.size or not np.allclose(factors, factors[:, :1], rtol=0, atol=1e-9):
        raise InputError(
            "The scheduler gives each parameter group a course of its own, or none a rate, and a recipe has one "
            f"schedule. Have it scale all groups alike. {TO_THE_COMMAND}"
        )
    return Played(np.array(starts), factors[:, 0], peaks.tolist(), np.array(momenta) if np.ptp(momenta) else None)


def without_schedulers(optimizer: Any, schedule: object) -> Any:
    """Takes away what schedulers have added to an optimizer, and puts each group at its peak rate."""
    if getattr(optimizer.step, "_wrapped_by_lr_sched", False):
        del optimizer.step
    for number, group in enumerate(optimizer.param_groups):
        group["lr"] = schedule.peaks[number] if isinstance(schedule, Played) else group.get("initial_lr", group["lr"])
        for key in _SCHEDULERS_KEYS:
            group.pop(key, None)
    return optimizer
