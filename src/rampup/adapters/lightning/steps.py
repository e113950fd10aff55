"""A `LightningModule`'s steps, called as its trainer would call them."""

import inspect
from collections.abc import Iterable, Mapping
from functools import cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from rampup.adapters.lightning.hooks import start
from rampup.adapters.lightning.stand_in import Logged, is_metric_object
from rampup.adapters.monitoring import monitored_first
from rampup.adapters.refusal import cannot_honour
from rampup.errors import InputError
from rampup.loader.batch import map_leaves

_REDUCTIONS: dict[str, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


def training_loss(module: Any, batch: Any) -> Any:
    trainer = module.trainer
    if not trainer.optimizers and not trainer.is_on_trial:  # The checks before a run call no hooks.
        trainer.is_on_trial = True
        start(module)
        module.on_train_epoch_start()
    output = _call_step(module, module.training_step, batch, trainer.batch_number)
    trainer.batch_number += 1
    if output is None:
        raise cannot_honour("a training_step that returns None to skip its batch", "Return a loss.")
    loss = output["loss"] if isinstance(output, Mapping) else output
    return loss if trainer.loss_factor is None else loss * trainer.loss_factor


def validation_scores(monitor: str | None, module: Any, batches: Iterable[Any]) -> dict[str, float]:
    """Gives what the module logs over one validation, with the monitored name first."""
    start(module)
    trainer = module.trainer
    trainer.training, trainer.validating, trainer.logged = False, True, {}
    module.on_validation_start()
    module.on_validation_epoch_start()
    for number, batch in enumerate(batches):
        trainer.batch_size = _rows(batch)
        _call_step(module, module.validation_step, batch, number)
    trainer.batch_size = 1
    module.on_validation_epoch_end()
    scores = {name: _reduced(name, logged) for name, logged in trainer.logged.items()}
    trainer.callback_metrics.update({name: torch.tensor(score) for name, score in scores.items()})
    module.on_validation_end()
    for logged in trainer.logged.values():
        if is_metric_object(logged.values[0]):
            logged.values[0].reset()
    trainer.training, trainer.validating = True, False
    if not scores:
        raise InputError("validation_step logs nothing. Add a line such as self.log('val_loss', loss).")
    first = monitor or next((name for name in scores if "loss" in name), next(iter(scores)))
    return monitored_first(scores, first, "logged name")


def _call_step(module: Any, step: Any, batch: Any, number: int) -> Any:
    if module.trainer.is_double:
        batch = map_leaves(lambda leaf: leaf.double() if _is_real(leaf) else leaf, batch)
    for hook in ("on_before_batch_transfer", "on_after_batch_transfer"):
        owner = module.trainer.datamodule if hook in module.trainer.datamodules_hooks else module
        batch = getattr(owner, hook)(batch, 0)
    return step(batch, number) if _takes_a_number(step.__func__) else step(batch)


@cache
def _takes_a_number(step: Any) -> bool:
    return len(inspect.signature(step).parameters) > 2


def _is_real(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.is_floating_point()


def _rows(batch: Any) -> int:
    """Goes by the first tensor, as Lightning does."""
    leaves = tree_leaves(map_leaves(lambda leaf: leaf, batch))
    return next((len(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim), 1)


def _reduced(name: str, logged: Logged) -> float:
    if is_metric_object(logged.values[0]):
        return float(logged.values[0].compute())
    values = torch.stack([torch.as_tensor(each, dtype=torch.float64).reshape(()).cpu() for each in logged.values])
    if logged.reduction in ("mean", "avg"):
        weights = torch.tensor(logged.weights)
        return float((values * weights).sum() / weights.sum())
    if logged.reduction not in _REDUCTIONS:
        raise cannot_honour(f"reduce_fx={logged.reduction} for {name}", "Log a mean, a sum, a max or a min.")
    return float(_REDUCTIONS[logged.reduction](values))
