"""A few rows through the loss and the metrics before training, so that a mistake shows at once.

It runs in a forked process, on a model of its own. It can refuse a run, but has no say in how one goes.
"""

import dataclasses
from contextlib import AbstractContextManager

import torch

from rampup.data.feed import Feed
from rampup.data.order import Span
from rampup.engine.aside import run_aside
from rampup.engine.evaluation import quality_metrics
from rampup.engine.failures import blaming_the_workload
from rampup.engine.job import Job
from rampup.engine.torch.batch_norm import BatchNorms, batch_norm_by_row, splits_steps
from rampup.engine.torch.building import build_model
from rampup.engine.torch.hardware import CPU, pick_device
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.noise import without_noise
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.staging import sample
from rampup.engine.torch.trying import try_loss, try_metrics
from rampup.errors import InputError

_SECONDS = 30  # A guess: enough to build a large model, and little to lose where a library hangs after a fork.
_ROWS = 4
_GLOBAL_DRAWS = "The transform draws from a global generator, so its result depends on the devices. Use its rng."
# The errors that a missing GPU does not cause.
_MISTAKES = (LookupError, NameError, FileNotFoundError)
# Words of the errors that only being in a forked process, apart from the other ranks, causes.
_ARTEFACTS = ("fork", "process group")


def rehearse(job: Job) -> list[str]:
    """Raises `InputError` for what is wrong, and returns notes for the user."""
    job.pulse.mark("trying a few rows", excused=True)
    on_gpu = pick_device(job.world).type == "cuda"

    def findings() -> InputError | list[str]:
        try:
            return _try_out(job.with_recipe(job.recipe.replace(compile=False, cuda_graphs=False)))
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


def _try_out(job: Job) -> list[str]:
    workload, train = job.workload, job.feeds["train"]
    model = build_model(job, CPU)
    torch.set_num_threads(1)  # Even if `model()` has asked for more.
    modes, objective = Modes(model), Objective(job, model, CPU)
    rows = min(_ROWS, len(train))
    with _blaming("train"):
        modes.train()
        if job.recipe.batch_norm == "synced" and splits_steps(job):
            with BatchNorms(job, model, CPU).training(rows, rows, in_parts=True):
                objective.call(workload.loss, sample(train, 0, rows, CPU))
        with without_noise(model):
            try_loss(job, objective, CPU)
    final = [workload.final_metrics] if workload.final_metrics and job.spec.score == "all" else []
    for split in ("valid",) if job.spec.score == "valid" else ("valid", "test"):
        for function in [quality_metrics(workload), *final] if split in job.feeds else []:
            with _blaming(split), torch.no_grad(), modes.evaluating(), batch_norm_by_row():
                try_metrics(job, objective, CPU, function, split)
    return [_GLOBAL_DRAWS] if train.transform and _draws_globally(train, rows) else []


def _draws_globally(feed: Feed, rows: int) -> bool:
    here = dataclasses.replace(feed.alone(), workers=0)
    list(here.shares([Span(0, 0, rows)]))
    return here.transform_draws_globally


def _blaming(split: str) -> AbstractContextManager[None]:
    return blaming_the_workload(f"The workload fails on a few rows of {split}.")
