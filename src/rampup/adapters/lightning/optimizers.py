"""What a `LightningModule`'s `configure_optimizers` returns, as a workload's optimizer and schedule."""

import math
from collections.abc import Callable, Mapping
from typing import Any

from rampup.adapters.refusal import cannot_honour
from rampup.adapters.scheduler import as_plateau, is_plateau, play, without_schedulers
from rampup.recipe import Recipe
from rampup.recipe.schedule import Step, count_steps, total_samples


def optimizer_of(schedule: object, module: Any, recipe: Recipe | None = None) -> Any:
    return without_schedulers(taken_apart(module.configure_optimizers())[0], schedule)


def schedule_of(module: Any, prototype: Recipe, rows: int) -> Callable[[float], float] | None:
    optimizer, schedulers = taken_apart(module.configure_optimizers())
    if not any(is_plateau(each["scheduler"]) for each in schedulers):
        return (
            play(optimizer, lambda step: _after(step, schedulers, prototype, rows), prototype, rows)
            if schedulers
            else None
        )
    if len(schedulers) > 1:
        raise cannot_honour("a ReduceLROnPlateau beside another scheduler", "Keep one.")
    (only,) = schedulers
    if str(only.get("monitor")).startswith("train"):
        raise cannot_honour(f"a ReduceLROnPlateau on {only['monitor']}", "Have it monitor what validation logs.")
    samples = total_samples(prototype, rows)
    turns = count_steps(prototype, rows, samples) if only["interval"] == "step" else math.floor(samples / rows)
    return as_plateau(only["scheduler"], max(1, turns // only["frequency"]), only.get("monitor"))


def taken_apart(configured: Any) -> tuple[Any, list[dict[str, Any]]]:
    """Gives the one optimizer, and each scheduler as a dict with its `interval` and `frequency`."""
    entries = list(configured) if isinstance(configured, list | tuple) else [configured]
    if len(entries) == 2 and isinstance(entries[0], list):
        optimizers, schedulers = entries[0], entries[1] if isinstance(entries[1], list) else [entries[1]]
        monitor = None
    else:
        entries = [each if isinstance(each, Mapping) else {"optimizer": each} for each in entries]
        optimizers = [each["optimizer"] for each in entries if each["optimizer"] is not None]
        schedulers = [each["lr_scheduler"] for each in entries if "lr_scheduler" in each]
        monitor = entries[0].get("monitor") if entries else None
    if len(optimizers) != 1:
        raise cannot_honour(f"a module with {len(optimizers)} optimizers", "Give it one.")
    usual = {"interval": "epoch", "frequency": 1, "monitor": monitor}
    given = [dict(each) if isinstance(each, Mapping) else {"scheduler": each} for each in schedulers]
    return optimizers[0], [usual | each for each in given]


def _after(step: Step, schedulers: list[dict[str, Any]], prototype: Recipe, rows: int) -> None:
    for each in schedulers:
        if each["interval"] == "step":
            is_due = (step.start // prototype.batch_size + 1) % each["frequency"] == 0
        else:
            is_due = step.stop == rows and (step.epoch + 1) % each["frequency"] == 0
        if is_due:
            each["scheduler"].step()
