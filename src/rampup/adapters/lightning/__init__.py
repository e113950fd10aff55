"""A `LightningModule` as a workload. Its steps and hooks run in rampup's loop, and no `Trainer` does."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from rampup.adapters.lightning.hooks import after_step, after_validation, before_step
from rampup.adapters.lightning.optimizers import optimizer_of, schedule_of
from rampup.adapters.lightning.order import in_lightnings_order
from rampup.adapters.lightning.settings import Settings, require_honoured, settings_of
from rampup.adapters.lightning.stand_in import StandIn, attached, lightning_of
from rampup.adapters.lightning.steps import training_loss, validation_scores
from rampup.adapters.refusal import cannot_honour, overridden
from rampup.engine.feeds import count_rows
from rampup.errors import InputError
from rampup.loader.data_loaders import batch_size_of, is_data_loader
from rampup.loader.randomness import lent_generators
from rampup.recipe.schedule import count_steps, total_samples
from rampup.workload import Workload

_LOADERS = {"train": "train_dataloader", "valid": "val_dataloader", "test": "test_dataloader"}
_MODULES_OWN = {"model", "loss", "metrics", "optimizer", "schedule", "before_step", "after_step", "after_validation"}


def from_lightning(
    module: Callable[[], Any],
    *,
    train: Any = None,
    valid: Any = None,
    test: Any = None,
    datamodule: Any = None,
    epochs: float | None = None,
    steps: int | None = None,
    monitor: str | None = None,
    trainer: Any = None,
    **more: Any,
) -> Workload:
    """A workload from what `Trainer.fit` would be given.

    Args:
        module: Builds a fresh `LightningModule`.
        train: A `DataLoader`, as are `valid` and `test`. By default they are the datamodule's, or the module's.
        monitor: The logged name that is the quality measure. The default is what a callback monitors, or else a loss.
        trainer: The script's `Trainer`, whose settings are read. It is never run.
        more: Arguments of a `Trainer`, such as `gradient_clip_val`, and members of `Workload`, such as `margin`.
    """
    if not callable(module) or (hasattr(module, "state_dict") and not isinstance(module, type)):
        raise InputError("Each run needs a fresh module. Give from_lightning a function, as in `lambda: Module()`.")
    members = {each.name: more.pop(each.name) for each in dataclasses.fields(Workload) if each.name in more}
    with lent_generators():
        first = module()
        lengths = {"max_epochs": epochs, "max_steps": steps}
        settings = settings_of(first, trainer, more | {key: each for key, each in lengths.items() if each}, monitor)
        require_honoured(first)
        stand_in = StandIn(settings, datamodule)
        _set_up(stand_in)
        loaders = _loaders(
            {"train": train, "valid": valid, "test": test}, datamodule, attached(lambda: first, stand_in)
        )
        workload = _workload(module, first, stand_in, loaders, settings, members)
        rows = count_rows(workload)
        prototype = settings.with_rows(workload.recipe, rows)
        stand_in.plan(loaders["train"], count_steps(prototype, rows, total_samples(prototype, rows)), rows)
        schedule = schedule_of(attached(lambda: first, stand_in, set_up=False), prototype, rows)
    return _scheduled(workload, prototype, schedule)


def _set_up(stand_in: StandIn) -> None:
    if "transfer_batch_to_device" in stand_in.datamodules_hooks:
        raise cannot_honour("the datamodule's transfer_batch_to_device", "rampup moves each batch itself.")
    if stand_in.datamodule is not None:
        stand_in.datamodule.prepare_data()
        stand_in.datamodule.setup("fit")


def _loaders(given: dict[str, Any], datamodule: Any, module: Any) -> dict[str, Any]:
    lightning = lightning_of(module)
    owner = module if datamodule is None else datamodule
    own = overridden(owner, lightning.LightningModule if datamodule is None else lightning.LightningDataModule)
    loaders = {}
    for split, method in _LOADERS.items():
        loader = given[split]
        if loader is None and method in own:
            if split == "test":  # It comes last, since a `setup` that ignores its stage may split the rows anew.
                owner.setup("test")
            loader = getattr(owner, method)()
        loader = loader[0] if isinstance(loader, list | tuple) and len(loader) == 1 else loader
        if not is_data_loader(loader) and (loader is not None or split == "train"):
            raise InputError(f"{split} is a {type(loader).__name__}. Give from_lightning one DataLoader as {split}=.")
        loaders[split] = loader
    return loaders | {"train": in_lightnings_order(loaders["train"])}


def _workload(
    module: Callable[[], Any],
    first: Any,
    stand_in: StandIn,
    loaders: dict[str, Any],
    settings: Settings,
    members: dict[str, Any],
) -> Workload:
    validates = "validation_step" in overridden(first, lightning_of(first).LightningModule)
    usual: dict[str, Any] = {
        "model": partial(attached, module, stand_in),
        "loss": training_loss,
        "evaluate": partial(validation_scores, settings.monitor) if validates else None,
        "higher_is_better": settings.higher_is_better,
        "recipe": settings.recipe(batch_size_of(loaders["train"])),
    }
    if taken := members.keys() & _MODULES_OWN:
        raise InputError(f"from_lightning takes {min(taken)} from the module. Leave {min(taken)}= out.")
    return Workload(**usual | loaders | members)


def _scheduled(workload: Workload, prototype: Any, schedule: Any) -> Workload:
    return dataclasses.replace(
        workload,
        recipe=prototype,
        optimizer=partial(optimizer_of, schedule),
        schedule=schedule,
        before_step=partial(before_step, schedule),
        after_step=partial(after_step, workload.valid is not None),
        after_validation=None if workload.valid is None else after_validation,
    )
