"""Hugging Face's `Trainer` as a workload. Its loss, optimizer, loaders and metrics are used, but not its loop."""

import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.data import DataLoader, RandomSampler, Sampler

from rampup.adapters.monitoring import monitored_first
from rampup.adapters.refusal import cannot_honour
from rampup.adapters.scheduler import as_plateau, is_plateau, play, without_schedulers
from rampup.adapters.trainer_loss import TrainersLoss
from rampup.adapters.trainer_settings import monitoring, recipe_of, require_honoured, with_rows
from rampup.engine.feeds import count_rows
from rampup.errors import InputError
from rampup.extras import require
from rampup.loader.randomness import lent_generators
from rampup.recipe import Recipe
from rampup.recipe.schedule import count_steps, total_samples
from rampup.workload import Workload

# Accelerate would take them as a call to join the ranks, which rampup does itself.
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE", "MV2_COMM_WORLD_SIZE")
_IGNORED_LABEL = -100


def from_trainer(
    trainer: Callable[[], Any], *, test: Any = None, monitor: str | None = None, **members: Any
) -> Workload:
    """A workload from a function that builds the script's `Trainer`, with a fresh model.

    It is called again for each model, so load and tokenize the data outside it.

    Args:
        test: A dataset of the same kind as the trainer's `eval_dataset`.
        monitor: The quality measure. The default is `metric_for_best_model`, or else the first of `compute_metrics`.
        members: Further members of `Workload`, such as `margin`.
    """
    transformers = require("transformers")
    require("accelerate")
    if not callable(trainer) or isinstance(trainer, transformers.Trainer):
        raise InputError("Each run needs a fresh model. Give from_trainer a function, as in `lambda: Trainer(...)`.")
    latest = TrainersLoss()
    with lent_generators():
        _fresh_model(trainer, latest)
        first = latest.trainer
        monitor, higher_is_better, patience = monitoring(first, monitor)
        usual: dict[str, Any] = {
            "model": partial(_fresh_model, trainer, latest),
            "loss": latest.in_training,
            "before_step": latest.before_step,
            "evaluate": partial(_scores, latest, monitor),
            "higher_is_better": higher_is_better,
            "recipe": recipe_of(first.args, patience),
        }
        if taken := members.keys() & {"model", "loss", "metrics", "optimizer", "schedule", "before_step"}:
            raise InputError(f"from_trainer takes {min(taken)} from the trainer. Leave {min(taken)}= out.")
        workload = Workload(**usual | _loaders(first, test) | members)
        rows = count_rows(workload)
        prototype = with_rows(first.args, workload.recipe, rows)
        schedule = _schedule(first, prototype, rows)
        latest.study(workload.train, rows)
    optimizer = partial(_optimizer, latest, schedule)
    return dataclasses.replace(workload, recipe=prototype, optimizer=optimizer, schedule=schedule)


def _fresh_model(build: Callable[[], Any], latest: TrainersLoss) -> nn.Module:
    """At seed 0 the weights are the script's. `model_init` would give the same at every seed."""
    transformers, seed = require("transformers"), torch.initial_seed()
    with _alone():
        trainer = build()
    if not isinstance(trainer, transformers.Trainer):
        raise InputError(f"from_trainer's function gave a {type(trainer).__name__}. It must give a Trainer.")
    require_honoured(trainer)
    trainer.args._n_gpu = min(1, trainer.args.n_gpu)  # Or its batch would grow with the machine's GPUs.
    trainer._train_batch_size = trainer.args.train_batch_size
    if trainer.model_init and seed:
        transformers.set_seed(seed % 2**32)
        trainer.model = trainer.model_wrapped = trainer.call_model_init()
    if trainer.args.gradient_checkpointing:
        trainer.model.gradient_checkpointing_enable(trainer.args.gradient_checkpointing_kwargs)
    latest.trainer = trainer
    model: nn.Module = trainer.model.train()
    return model


@contextmanager
def _alone() -> Iterator[None]:
    hidden = {name: os.environ.pop(name) for name in _RANK_VARIABLES if name in os.environ}
    try:
        yield
    finally:
        os.environ.update(hidden)


class _ShuffleByEpoch(Sampler[int]):
    """The order that Accelerate gives a `Trainer`: one shuffle for each epoch, seeded by the seed plus the epoch."""

    def __init__(self, rows: int, seed: int) -> None:
        self._rows, self._epoch = rows, 0
        self.generator = torch.Generator().manual_seed(seed)

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._rows

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self.generator.initial_seed() + self._epoch)
        return iter(torch.randperm(self._rows, generator=generator).tolist())


def _loaders(trainer: Any, test: Any) -> dict[str, Any]:
    """Gives the trainer's own, as they are before Accelerate shares them out."""
    if isinstance(trainer.eval_dataset, dict):
        raise cannot_honour("several eval_datasets", "Keep the one that picks the best model.")
    trainer.accelerator.prepare = lambda loader: loader
    train, args = trainer.get_train_dataloader(), trainer.args
    if type(train.sampler) is RandomSampler and not train.sampler.replacement:
        sampler = _ShuffleByEpoch(len(train.dataset), args.seed if args.data_seed is None else args.data_seed)
        kept = {name: getattr(train, name) for name in ("batch_size", "collate_fn", "drop_last", "num_workers")}
        train = DataLoader(train.dataset, sampler=sampler, **kept)
    return {
        "train": train,
        "valid": None if trainer.eval_dataset is None else trainer.get_eval_dataloader(),
        "test": None if test is None else trainer.get_test_dataloader(test),
    }


def _optimizer(latest: TrainersLoss, schedule: object, model: nn.Module, recipe: Recipe) -> Any:
    return without_schedulers(latest.trainer.create_optimizer(), schedule)


def _schedule(trainer: Any, prototype: Recipe, rows: int) -> Callable[[float], float]:
    samples = total_samples(prototype, rows)
    trainer.create_optimizer_and_scheduler(count_steps(prototype, rows, samples))
    if is_plateau(scheduler := trainer.lr_scheduler):
        monitor = (trainer.args.metric_for_best_model or "loss").removeprefix("eval_")
        return as_plateau(scheduler, max(1, math.floor(samples / rows / prototype.eval_every + 1e-9)), monitor)
    played = play(trainer.optimizer, lambda step: scheduler.step(), prototype, rows)
    if played.momenta is not None:
        raise cannot_honour("a scheduler that changes the momentum", "Give it cycle_momentum=False.")
    return played


def _scores(latest: TrainersLoss, monitor: str | None, model: nn.Module, batches: Iterable[Any]) -> dict[str, float]:
    """Gives the trainer's metrics without their prefix, and the monitored one first."""
    transformers, trainer = require("transformers"), latest.trainer
    tools = require("transformers.trainer_pt_utils")
    predictions, labels = (
        tools.EvalLoopContainer(trainer.args.eval_do_concat_batches, _IGNORED_LABEL) for _ in range(2)
    )
    total = rows = 0
    for batch in batches:
        loss, outputs = latest.with_outputs(model, batch)
        size = tools.find_batch_size(dict(batch))
        total, rows = total + size * loss.mean().double(), rows + size
        if trainer.compute_metrics:
            truth, logits = _only([batch[name] for name in trainer.label_names]), _logits(model, outputs)
            if trainer.preprocess_logits_for_metrics:
                logits = trainer.preprocess_logits_for_metrics(logits, truth)
            for container, values in ((predictions, logits), (labels, truth)):
                container.add(values)
                container.to_cpu_and_numpy()
    scores = {}
    if trainer.compute_metrics:
        found = trainer.compute_metrics(transformers.EvalPrediction(predictions.get_arrays(), labels.get_arrays()))
        scores = {name.removeprefix("eval_"): each for name, each in found.items() if not hasattr(each, "__len__")}
    scores["loss"] = total / rows
    return monitored_first(scores, monitor or next(iter(scores)), "metric")


def _logits(model: nn.Module, outputs: Any) -> Any:
    if not isinstance(outputs, Mapping):
        return _only(list(outputs[1:]))
    ignored = getattr(getattr(model, "config", None), "keys_to_ignore_at_inference", ())
    return _only([value for name, value in outputs.items() if name not in ("loss", "past_key_values", *ignored)])


def _only(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)
