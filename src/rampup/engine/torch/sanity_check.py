"""A few rows through the loss and the metrics before training, so that a mistake shows at once.

It runs in a forked process, on a model of its own. It can refuse a run, but has no say in how one goes.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import nn

from rampup.engine.context import RunContext
from rampup.engine.evaluation import LossAsMetric, Metrics, named_metrics, quality_metrics
from rampup.engine.hardware import CPU, pick_device
from rampup.engine.throwaway_fork import run_aside
from rampup.engine.torch.batch_norm import BatchNorms, batch_norm_by_row, splits_steps
from rampup.engine.torch.building import build_model
from rampup.engine.torch.determinism import without_noise
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.objective import Objective, splits_loss
from rampup.engine.torch.reduction import is_scalar
from rampup.engine.torch.split_check import metrics_must_add_up, try_loss, try_metrics
from rampup.engine.torch.staging import sample
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload
from rampup.loader.feed import Feed
from rampup.loader.order import Span

_SECONDS = 30  # A guess: enough to build a large model, and little to lose where a library hangs after a fork.
_ROWS = 4  # A guess: several, and still quick on a CPU.
_GLOBAL_DRAWS = "The transform draws from a global generator, so its result depends on the devices. Use its rng."
# The errors that a missing GPU does not cause.
_MISTAKES = (LookupError, NameError, FileNotFoundError)
# Words of the errors that only being in a forked process, apart from the other ranks, causes.
_ARTEFACTS = ("fork", "process group")


def sanity_check(run: RunContext) -> list[str]:
    """Raises `InputError` for what is wrong, and returns notes for the user."""
    run.heartbeat.mark("trying a few rows", excused=True)
    on_gpu = pick_device(run.world).type == "cuda"

    def findings() -> InputError | list[str]:
        try:
            return _try_out(run.with_recipe(run.recipe.replace(compile=False, cuda_graphs=False)))
        except InputError as error:
            return error if _counts(error.__cause__, on_gpu) else []

    found = run_aside(findings, _SECONDS)
    if isinstance(found, InputError):
        raise found
    return found or []


def _counts(cause: BaseException | None, on_gpu: bool) -> bool:
    """Whether an error of the workload's code would also end the real run."""
    if cause is None or isinstance(cause, _MISTAKES):
        return True
    return not on_gpu and not any(word in str(cause).lower() for word in _ARTEFACTS)


def _try_out(run: RunContext) -> list[str]:
    train = run.feeds["train"]
    model, modes = _fresh_model(run)
    objective = Objective(run, model, CPU)
    rows = min(_ROWS, len(train))
    with _unless_a_real_batch_passes(run, "train", LossAsMetric(run.workload.loss), splits_loss(run)):
        modes.train()
        if run.recipe.batch_norm == "synced" and splits_steps(run):
            with BatchNorms(run, model, CPU).training(rows, rows, in_parts=True):
                objective.call(run.workload.loss, sample(train, 0, rows, CPU))
        with without_noise(model):
            try_loss(run, objective, CPU)
    for split, function in _scorings(run):
        blaming = _unless_a_real_batch_passes(run, split, function, metrics_must_add_up(run, split, function))
        with blaming, torch.no_grad(), modes.evaluating(), batch_norm_by_row():
            try_metrics(run, objective, CPU, function, split)
    return [_GLOBAL_DRAWS] if train.transform and _draws_globally(train, rows) else []


@contextmanager
def _unless_a_real_batch_passes(
    run: RunContext, split: str, function: Metrics, scalars_must_add_up: bool
) -> Iterator[None]:
    """Blames the workload for an error on a few rows, unless it only needs more of them, as `losses.topk(16)` does.

    Only other sizes can show that a scalar adds up, so for one that must, the error stands.
    """
    try:
        with _blaming(split):
            yield
    except InputError as error:
        if error.__cause__ is None:
            raise
        with _blaming(split):
            has_scalars = _try_a_real_batch(run, split, function)
        if has_scalars and scalars_must_add_up:
            raise


def _try_a_real_batch(run: RunContext, split: str, function: Metrics) -> bool:
    """Calls the function on a fresh model, with as many rows as one device gets. Returns whether it gave a scalar."""
    training, feed = split == "train", run.feeds[split]
    devices = run.world.size * (run.recipe.replicas if training else 1)
    rows = math.ceil(min(run.usual_span(training), len(feed)) / devices)
    model, modes = _fresh_model(run)
    modes.train()
    with nullcontext() if training else modes.evaluating(), torch.set_grad_enabled(training), batch_norm_by_row():
        values = named_metrics(function(model, sample(feed, 0, rows, CPU)))
    return any(is_scalar(value, rows) for value in values.values())


def _fresh_model(run: RunContext) -> tuple[nn.Module, Modes]:
    model = build_model(run, CPU)
    torch.set_num_threads(1)  # Even if `model()` has asked for more.
    return model, Modes(model)


def _scorings(run: RunContext) -> list[tuple[str, Metrics]]:
    """Each split that the run will score, with each function that it is scored by."""
    functions = [quality_metrics(run.workload)]
    if run.workload.final_metrics and run.spec.score == "all":
        functions.append(run.workload.final_metrics)
    splits = ("valid",) if run.spec.score == "valid" else ("valid", "test")
    return [(split, function) for split in splits if split in run.feeds for function in functions]


def _draws_globally(feed: Feed, rows: int) -> bool:
    here = dataclasses.replace(feed.alone(), workers=0)
    list(here.shares([Span(0, 0, rows)]))
    return here.transform_draws_globally


def _blaming(split: str) -> AbstractContextManager[None]:
    return blaming_the_workload(f"The workload fails on a few rows of {split}.")
