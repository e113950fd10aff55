"""A `LightningModule`'s hooks around the run and its epochs, in its trainer's order, and once each across a resume."""

from typing import Any

import torch

from rampup.adapters.scheduler import Played
from rampup.workload import Moment

_PLAIN = (bool, int, float, str, torch.Tensor)


def start(module: Any) -> None:
    if not module.trainer.has_started:
        module.trainer.has_started = True
        module.on_fit_start()
        module.on_train_start()


def before_step(schedule: object, module: Any, moment: Moment) -> None:
    trainer, state, parts = module.trainer, moment.state, module.trainer.accumulate_grad_batches
    is_first = not trainer.optimizers
    trainer.optimizers = [moment.optimizer]
    trainer.global_step, trainer.batch_number = moment.step, moment.batch * parts
    if parts > 1:  # Lightning divides by all of them, also in a short last step.
        trainer.loss_factor = torch.tensor(trainer.accumulation.parts_at(moment) / parts, dtype=torch.float64)
    if isinstance(schedule, Played):
        schedule.set_momentum(moment)
    if is_first:
        trainer.current_epoch = state.get("epoch", 0)
        start(module)
        _restore(module, state)
    _keep_modes(module)
    _end_epoch(module, state)
    if state.get("epoch") != moment.epoch:
        trainer.current_epoch = state["epoch"] = moment.epoch
        module.on_train_epoch_start()
        _note_modes(module, state)


def after_step(validates: bool, module: Any, moment: Moment) -> None:
    """An epoch's end waits for its validation, if one may follow."""
    module.trainer.global_step, moment.state["is_ending"] = moment.step, moment.ends_epoch
    if not validates:
        _end_epoch(module, moment.state)
    _note_attributes(module, moment.state)


def after_validation(module: Any, moment: Moment) -> None:
    _end_epoch(module, moment.state)
    _note_attributes(module, moment.state)


def _end_epoch(module: Any, state: dict[str, Any]) -> None:
    if state.pop("is_ending", False):
        _keep_modes(module)
        module.on_train_epoch_end()
        _note_modes(module, state)
        for metric in module.trainer.metric_objects.values():
            metric.reset()


def _restore(module: Any, state: dict[str, Any]) -> None:
    vars(module).update(state.get("attributes", {}))
    if "frozen" in state:
        module.trainer.in_eval_mode = [module.get_submodule(name) for name in state["in_eval_mode"]]
        for name, parameter in module.named_parameters():
            parameter.requires_grad_(name not in state["frozen"])
        for part in module.modules():
            part.training = True


def _keep_modes(module: Any) -> None:
    """Lightning never calls train(), as rampup does after a validation."""
    for part in module.trainer.in_eval_mode:
        part.training = False


def _note_modes(module: Any, state: dict[str, Any]) -> None:
    """A hook may have frozen or thawed a part."""
    in_eval_mode = {name: part for name, part in module.named_modules() if not part.training}
    module.trainer.in_eval_mode, state["in_eval_mode"] = list(in_eval_mode.values()), list(in_eval_mode)
    state["frozen"] = [name for name, parameter in module.named_parameters() if not parameter.requires_grad]


def _note_attributes(module: Any, state: dict[str, Any]) -> None:
    """Puts the module's plain attributes, such as an annealed weight, into the checkpoint."""
    state["attributes"] = {
        name: value.detach() if isinstance(value, torch.Tensor) else value
        for name, value in vars(module).items()
        if type(value) in _PLAIN and not name.startswith("_") and name != "training"
    }
