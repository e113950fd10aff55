"""A Hugging Face `Trainer`'s arguments as a recipe, and the refusal of those that rampup's loop would not honour."""

import math
from typing import Any

from rampup.adapters.refusal import cannot_honour, overridden
from rampup.extras import require
from rampup.recipe import Recipe
from rampup.recipe.schedule import in_epochs

_UNHONOURED_ARGUMENTS = (
    *("deepspeed", "fsdp", "parallelism_config", "neftune_noise_alpha", "use_liger_kernel", "resume_from_checkpoint"),
    *("batch_eval_metrics", "include_for_metrics", "predict_with_generate", "bf16_full_eval", "fp16_full_eval"),
)
_UNHONOURED_METHODS = (
    *("train", "_inner_training_loop", "_run_epoch", "training_step", "get_batch_samples", "_clip_grad_norm"),
    *("evaluate", "evaluation_loop", "prediction_step", "_prepare_inputs", "_prepare_input", "_wrap_model"),
)
_WATCHING = ("DefaultFlowCallback", "ProgressCallback", "PrinterCallback", "NotebookProgressCallback")


def require_honoured(trainer: Any) -> None:
    transformers = require("transformers")
    for name in _UNHONOURED_ARGUMENTS:
        if getattr(trainer.args, name, None):
            raise cannot_honour(f"the training argument {name}")
    is_seq2seq = isinstance(trainer, transformers.Seq2SeqTrainer)  # Unless it generates, it does as a `Trainer`.
    for name in overridden(trainer, transformers.Seq2SeqTrainer if is_seq2seq else transformers.Trainer):
        if name in _UNHONOURED_METHODS:
            raise cannot_honour(f"{type(trainer).__name__}.{name}", "A loss of your own belongs in compute_loss.")
    for kind in map(type, trainer.callback_handler.callbacks):
        is_builtin = kind.__module__.startswith("transformers.")
        only_watches = kind.__name__ in _WATCHING or kind.__module__.startswith("transformers.integrations")
        if not (is_builtin and only_watches) and kind is not transformers.EarlyStoppingCallback:
            raise cannot_honour(f"the callback {kind.__name__}", "If it only logs, leave it out.")


def monitoring(trainer: Any, monitor: str | None) -> tuple[str | None, bool | None, int | None]:
    """Gives the monitored name, whether higher is better, and the patience of early stopping."""
    own = (trainer.args.metric_for_best_model or "").removeprefix("eval_") or None
    monitor = monitor.removeprefix("eval_") if monitor else own
    patience = None
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, require("transformers").EarlyStoppingCallback):
            if callback.early_stopping_threshold or monitor != own:
                fix = "Give it no threshold, and monitor its metric_for_best_model."
                raise cannot_honour("this EarlyStoppingCallback", fix)
            patience = callback.early_stopping_patience
    return monitor, trainer.args.greater_is_better if own and monitor == own else None, patience


def recipe_of(args: Any, patience: int | None) -> Recipe:
    """Gives the run on one device. Each of the loader's batches is a micro-batch."""
    size, parts = args.per_device_train_batch_size, args.gradient_accumulation_steps
    in_parts = {"micro_batch_size": size, "batch_norm": "local"} if parts > 1 else {}
    length = {"steps": args.max_steps} if args.max_steps > 0 else {"epochs": args.num_train_epochs}
    return Recipe(
        lr=args.learning_rate,
        batch_size=size * parts,
        clip_norm=args.max_grad_norm if args.max_grad_norm and args.max_grad_norm > 0 else None,
        precision="bf16" if args.bf16 else "fp16" if args.fp16 else "tf32" if args.tf32 else "fp32",
        compile=bool(args.torch_compile),
        patience=patience,
        **length,
        **in_parts,
    )


def with_rows(args: Any, recipe: Recipe, rows: int) -> Recipe:
    """Adds what needs the number of rows: a part of an epoch in whole steps, and when to validate."""
    steps_in_an_epoch = math.ceil(rows / recipe.batch_size)
    if not recipe.steps and not float(recipe.epochs).is_integer():
        recipe = recipe.replace(steps=math.ceil(recipe.epochs * steps_in_an_epoch))
    epochs = in_epochs(recipe, rows).epochs
    if args.eval_strategy == "steps":
        every = args.eval_steps * epochs if args.eval_steps < 1 else args.eval_steps / steps_in_an_epoch
        return recipe.replace(eval_every=every)
    return recipe.replace(eval_every=1 if args.eval_strategy == "epoch" else math.ceil(epochs))
