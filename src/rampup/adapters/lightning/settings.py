"""A `Trainer`'s arguments and callbacks as a recipe, and the refusal of those that rampup's loop would not honour."""

import math
from dataclasses import dataclass
from typing import Any

from rampup.adapters.lightning.stand_in import lightning_of
from rampup.adapters.refusal import cannot_honour, overridden
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.schedule import count_steps, total_samples

_READ: dict[str, Any] = {
    "max_epochs": None,
    "max_steps": -1,
    "accumulate_grad_batches": 1,
    "gradient_clip_val": None,
    "precision": "32-true",
    "callbacks": (),
    "check_val_every_n_epoch": 1,
    "val_check_interval": None,
}
# Each is refused unless it has one of these values.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "gradient_clip_algorithm": (None, "norm"),
    "limit_train_batches": (None, 1.0),
    "limit_val_batches": (None, 1.0),
    "overfit_batches": (0, 0.0),
    "reload_dataloaders_every_n_epochs": (0,),
    "min_epochs": (None, 0, 1),
    "min_steps": (None, 0),
    "num_devices": (1,),
    "devices": (1, "auto"),
    "num_nodes": (1,),
    "strategy": ("auto",),
}
_HARMLESS = (
    *("accelerator", "logger", "log_every_n_steps", "default_root_dir", "num_sanity_val_steps", "profiler"),
    *("enable_checkpointing", "enable_progress_bar", "enable_model_summary", "deterministic", "benchmark"),
)
_PRECISIONS = {
    **dict.fromkeys(("32", "32-true", "64", "64-true"), "fp32"),
    **dict.fromkeys(("bf16", "bf16-mixed"), "bf16"),
    **dict.fromkeys(("16", "16-mixed"), "fp16"),
}
_WATCHING = (
    *("ModelCheckpoint", "ModelSummary", "RichModelSummary", "TQDMProgressBar", "RichProgressBar"),
    *("LearningRateMonitor", "DeviceStatsMonitor", "ThroughputMonitor", "OnExceptionCheckpoint"),
)
_UNHONOURED_HOOKS = (
    *("backward", "optimizer_step", "optimizer_zero_grad", "lr_scheduler_step", "configure_gradient_clipping"),
    *("on_before_backward", "on_after_backward", "on_before_optimizer_step", "on_before_zero_grad"),
    *("on_train_batch_start", "on_train_batch_end", "on_validation_batch_start", "on_validation_batch_end"),
    *("on_validation_model_eval", "on_validation_model_train", "transfer_batch_to_device", "configure_sharded_model"),
)


@dataclass(frozen=True)
class Settings:
    max_epochs: float | None
    max_steps: int | None
    accumulate_grad_batches: int
    gradient_clip_val: float | None
    precision: str
    check_val_every_n_epoch: int | None
    val_check_interval: float | int | None
    monitor: str | None
    higher_is_better: bool | None
    patience: int | None

    @property
    def is_double(self) -> bool:
        return self.precision.startswith("64")

    def recipe(self, batch_size: int) -> Recipe:
        """Each of the loader's batches is a micro-batch, whose batch norm sees only its own rows."""
        in_parts = {"micro_batch_size": batch_size, "batch_norm": "local"} if self.accumulate_grad_batches > 1 else {}
        length = {"steps": self.max_steps} if self.max_steps else {"epochs": self.max_epochs}
        return Recipe(
            batch_size=batch_size * self.accumulate_grad_batches,
            clip_norm=self.gradient_clip_val or None,
            precision=_PRECISIONS[self.precision],
            patience=self.patience,
            **length,
            **in_parts,
        )

    def with_rows(self, recipe: Recipe, rows: int) -> Recipe:
        """Adds what needs the number of rows: which of two lengths ends first, and a validation every few batches."""
        if self.max_steps and self.max_epochs:
            by_epochs = recipe.replace(epochs=self.max_epochs)
            if count_steps(by_epochs, rows, total_samples(by_epochs, rows)) <= self.max_steps:
                recipe = by_epochs
        every = self.val_check_interval
        if isinstance(every, int):
            return recipe.replace(eval_every=every * (recipe.micro_batch_size or recipe.batch_size) / rows)
        return recipe.replace(eval_every=every if every and every < 1 else self.check_val_every_n_epoch or 1)


def settings_of(module: Any, trainer: Any, arguments: dict[str, Any], monitor: str | None) -> Settings:
    """`arguments` go before the trainer's own."""
    given = {name: getattr(trainer, name) for name in (*_READ, *_NEUTRAL) if hasattr(trainer, name)}
    given = given | {"strategy": "auto"} | arguments  # A trainer's is an object, and its devices say enough.
    for name, value in given.items():
        is_neutral = any(value == each and isinstance(value, type(each)) for each in _NEUTRAL.get(name, ()))
        if name not in (*_READ, *_HARMLESS) and not is_neutral:
            raise cannot_honour(f"{name}={value!r}")
    read = _READ | {name: given[name] for name in _READ if name in given}
    if (precision := str(read["precision"])) not in _PRECISIONS:
        raise cannot_honour(f"precision={precision!r}", "Choose 32, 64, bf16-mixed or 16-mixed.")
    max_epochs, max_steps = (each if each and each > 0 else None for each in (read["max_epochs"], read["max_steps"]))
    if not (max_epochs or max_steps) or math.isinf(max_epochs or 0):
        raise InputError("from_lightning needs the length of the prototype's run. Give it epochs= or steps=.")
    callbacks = [*_listed(read["callbacks"]), *_listed(module.configure_callbacks())]
    monitor, higher_is_better, patience = _monitoring(callbacks, lightning_of(module), monitor)
    return Settings(
        max_epochs=max_epochs,
        max_steps=max_steps,
        accumulate_grad_batches=read["accumulate_grad_batches"],
        gradient_clip_val=read["gradient_clip_val"],
        precision=precision,
        check_val_every_n_epoch=read["check_val_every_n_epoch"],
        val_check_interval=read["val_check_interval"],
        monitor=monitor,
        higher_is_better=higher_is_better,
        patience=patience,
    )


def require_honoured(module: Any) -> None:
    if not module.automatic_optimization:
        raise cannot_honour("manual optimization (automatic_optimization=False)", "Let the trainer take the steps.")
    for hook in overridden(module, lightning_of(module).LightningModule):
        if hook in _UNHONOURED_HOOKS:
            raise cannot_honour(f"the module's {hook}", "If it only logs, leave it out.")


def _listed(callbacks: Any) -> list[Any]:
    return list(callbacks) if isinstance(callbacks, list | tuple) else [callbacks] if callbacks else []


def _monitoring(
    callbacks: list[Any], lightning: Any, monitor: str | None
) -> tuple[str | None, bool | None, int | None]:
    """Gives the monitored name, whether higher is better, and the patience of early stopping."""
    stopping = [each for each in callbacks if type(each) is lightning.callbacks.EarlyStopping]
    for callback in callbacks:
        is_lightnings = type(callback).__module__.startswith(f"{lightning.__name__}.")
        if callback not in stopping and not (is_lightnings and type(callback).__name__ in _WATCHING):
            raise cannot_honour(f"the callback {type(callback).__name__}", "If it only logs, leave it out.")
    watchers = [each for each in (*stopping, *callbacks) if getattr(each, "monitor", None)]
    monitor = monitor or next((each.monitor for each in watchers), None)
    for each in stopping:
        if each.monitor != monitor or each.min_delta or each.stopping_threshold is not None:
            fix = f"Have it monitor {monitor}, with no min_delta and no threshold."
            raise cannot_honour(f"this EarlyStopping on {each.monitor}", fix)
    higher_is_better = next((each.mode == "max" for each in watchers if each.monitor == monitor), None)
    return monitor, higher_is_better, min((max(1, each.patience) for each in stopping), default=None)
