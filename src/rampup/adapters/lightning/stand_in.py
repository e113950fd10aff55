"""What a `LightningModule` finds as its `trainer`, and where its `log` goes."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from importlib import import_module
from typing import Any

import torch

from rampup.adapters.accumulation import Accumulation
from rampup.adapters.lightning.optimizers import optimizer_of
from rampup.adapters.refusal import cannot_honour, overridden
from rampup.errors import InputError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")


def lightning_of(thing: object) -> Any:
    """Gives the package that a module or a datamodule comes from, of the two that Lightning is published as."""
    for kind in type(thing).__mro__:
        for package in _PACKAGES:
            if kind.__module__.startswith(f"{package}.core"):
                return import_module(package)
    raise InputError(f"from_lightning got a {type(thing).__name__}. It needs a LightningModule, or a datamodule.")


@dataclass
class Logged:
    """The values of one name in one evaluation."""

    reduction: str
    values: list[Any] = field(default_factory=list)
    weights: list[int] = field(default_factory=list)


class StandIn:
    """A trainer on one device, as far as modules commonly ask. Any other question is refused by name."""

    global_rank = local_rank = node_rank = 0
    world_size = num_devices = num_nodes = 1
    is_global_zero, sanity_checking, testing, predicting = True, False, False, False
    progress_bar_callback = None

    def __init__(self, settings: Any, datamodule: Any) -> None:
        self.datamodule, self.is_double = datamodule, settings.is_double
        self.max_epochs, self.max_steps = settings.max_epochs or -1, settings.max_steps or -1
        self.accumulate_grad_batches = settings.accumulate_grad_batches
        self.current_epoch = self.global_step = self.batch_number = 0
        self.datamodules_hooks: list[str] = []
        if datamodule is not None:
            self.datamodules_hooks = overridden(datamodule, lightning_of(datamodule).LightningDataModule)
        self.has_started = self.is_on_trial = False
        self.training, self.validating = True, False
        self.optimizers: list[Any] = []
        self.callback_metrics: dict[str, Any] = {}
        self.logged: dict[str, Logged] = {}
        self.metric_objects: dict[str, Any] = {}  # that were logged in training
        self.loss_factor: torch.Tensor | None = None
        self.batch_size = 1  # of what is logged now
        self.in_eval_mode: list[Any] = []  # the parts that the module was built so

    def plan(self, loader: Any, steps: int, rows: int) -> None:
        self.train_dataloader, self.estimated_stepping_batches = loader, steps
        self.num_training_batches = math.ceil(rows / loader.batch_size)
        self.accumulation = Accumulation(loader.batch_size, self.accumulate_grad_batches, rows)

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        if value:
            raise cannot_honour("the module's `trainer.should_stop`", "Use an EarlyStopping callback.")

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise cannot_honour(f"the module's use of `trainer.{name}`")


def attached(build: Callable[[], Any], template: StandIn, set_up: bool = True) -> Any:
    """Gives a fresh module as `fit` would have it before its first step."""
    module, trainer = build(), copy.copy(template)
    lightning = lightning_of(module)
    trainer.optimizers, trainer.metric_objects, trainer.callback_metrics = [], {}, {}
    if trainer.datamodule is not None:
        trainer.datamodule.trainer = trainer
    logger = import_module(f"{lightning.__name__}.loggers.logger").DummyLogger()
    vars(trainer).update(logger=logger, loggers=[logger])
    module.trainer = trainer
    for part in module.modules():
        if isinstance(part, lightning.LightningModule):
            part.log, part.optimizers = partial(_log, part), partial(_optimizer, part)
            part.lr_schedulers, part.all_gather = partial(_Rates, part), lambda data, *_, **__: data
    if set_up:
        module.prepare_data()
        module.setup("fit")
        module.configure_model()
    for part in module.modules():
        if is_metric_object(part):  # Each rank scores all rows, so there is nothing to add up.
            part.sync_on_compute = part._to_sync = part.dist_sync_on_step = False
    trainer.in_eval_mode = [part for part in module.modules() if not part.training]
    return module.double() if trainer.is_double else module


def is_metric_object(value: Any) -> bool:
    return any(kind.__module__ == "torchmetrics.metric" for kind in type(value).__mro__)


def _optimizer(module: Any, use_pl_optimizer: bool = True) -> Any:
    """The checks before a run build none, so there it is a fresh one."""
    return module.trainer.optimizers[0] if module.trainer.optimizers else optimizer_of(None, module)


@dataclass
class _Rates:
    """A scheduler, as far as modules ask it in order to log the rate."""

    module: Any

    def get_last_lr(self) -> list[Any]:
        return [group["lr"] for group in self.module.optimizers().param_groups]


def _log(
    module: Any, name: str, value: Any, *_: Any, reduce_fx: Any = "mean", batch_size: int | None = None, **__: Any
) -> None:
    """What training logs is kept unread, so no step waits for the device."""
    trainer = module.trainer
    if trainer.validating:
        logged = trainer.logged.setdefault(name, Logged(getattr(reduce_fx, "__name__", reduce_fx)))
        logged.values.append(value)
        logged.weights.append(batch_size or trainer.batch_size)
    elif is_metric_object(value):
        trainer.metric_objects[name] = value
    else:
        trainer.callback_metrics[name] = value.detach() if isinstance(value, torch.Tensor) else torch.tensor(value)
