"""A few rows through the loss and the metrics, whole and in two parts, so that a mistake shows before training.

It runs in a forked process, on a model of its own. It can refuse a run, but has no say in how one goes.

Every real call of a scalar that is split is judged anew. What only these calls can show is whether a Python number
follows the batch's size: in a batch of 4 rows, `sum / 4` looks like `sum / len(y)`.
"""

import dataclasses
import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from rampup.engine.context import RunContext
from rampup.engine.evaluation import LossAsMetric, Metrics, OwnLoop, named_metrics, quality_metrics
from rampup.engine.hardware import CPU, HALF_TYPES, pick_device
from rampup.engine.scalars import FOLLOWS_SIZE, Parts, Scalar, loss_refusal, metric_refusal, same_numbers
from rampup.engine.throwaway_fork import run_aside
from rampup.engine.torch.batch_norm import BatchNorms, batch_norm_by_row, splits_steps
from rampup.engine.torch.building import build_model
from rampup.engine.torch.determinism import without_noise
from rampup.engine.torch.metrics import as_metric
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.objective import Objective, splits_loss
from rampup.engine.torch.reduction import as_number, is_scalar, total_and_weight
from rampup.engine.torch.staging import sample
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.workload import Pooled

_SECONDS = 30  # A guess: enough to build a large model, and little to lose where a library hangs after a fork.
_ROWS = 4  # A guess: several, and still quick on a CPU.
_GLOBAL_DRAWS = "The transform draws from a global generator, so its result depends on the devices. Use its rng."
# The errors that a missing GPU does not cause.
_MISTAKES = (LookupError, NameError, FileNotFoundError)
# Words of the errors that only being in a forked process, apart from the other ranks, causes.
_ARTEFACTS = ("fork", "process group")

_SPLIT_ROWS = 11  # A prime, which few other sizes are a multiple of.
_REPEATS = 12  # Noise gives the very same three values so often in a row only with negligible odds.
_TOLERANCE = 1e-4  # relative; well above the rounding of float32
_HALF_TOLERANCE = 0.02  # A guess: a few roundings of bfloat16, whose epsilon is 2**-7.


def sanity_check(run: RunContext) -> list[str]:
    """Raises `InputError` for what is wrong, and returns notes for the user."""
    run.heartbeat.mark("trying a few rows", excused=True)
    on_gpu = pick_device(run.world).type == "cuda"

    def findings() -> InputError | list[str]:
        try:
            return _try_out(run)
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
            with BatchNorms(run, model).training(rows, rows, in_parts=True):
                objective.call(run.workload.loss, sample(train, 0, rows, CPU))
        with without_noise(model):
            _try_loss(run, objective)
    for split, function in _scorings(run):
        if isinstance(function, OwnLoop):
            with _blaming(split):
                _try_a_real_batch(run, split, function)
            continue
        blaming = _unless_a_real_batch_passes(run, split, function, _metrics_must_add_up(run, split, function))
        with blaming, torch.no_grad(), modes.evaluating(), batch_norm_by_row():
            _try_metrics(run, objective, function, split)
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


def _try_loss(run: RunContext, objective: Objective) -> None:
    """Raises `InputError` for a loss that cannot be trained as the run asks."""
    feed = run.feeds["train"]
    rows = _few_rows(run, feed)
    value = objective.call(run.workload.loss, sample(feed, 0, rows, CPU))
    total, _ = total_and_weight(value, rows, "The loss")
    scalar = is_scalar(value, rows)
    # A bare zero may stand for rows with nothing to learn from.
    if not total.requires_grad and not (scalar and as_number(value) == 0):
        raise InputError("The loss has no gradient. Compute it from the model, without .item() or .detach().")
    del value, total
    if scalar and splits_loss(run):
        for flaw in _flaws(objective, LossAsMetric(run.workload.loss), feed, rows).values():
            raise loss_refusal(flaw)


def _try_metrics(run: RunContext, objective: Objective, metrics: Metrics, split: str) -> None:
    """Raises `InputError` for metrics that cannot be computed over the split."""
    feed = run.feeds[split]
    rows = _few_rows(run, feed)
    values = named_metrics(objective.call(metrics, sample(feed, 0, rows, CPU)))
    for name, value in values.items():
        if not isinstance(value, Pooled):
            total_and_weight(value, rows, f"The metric {name!r}")
    if _metrics_must_add_up(run, split, metrics) and any(is_scalar(each, rows) for each in values.values()):
        for name, flaw in _flaws(objective, metrics, feed, rows).items():
            raise metric_refusal(name, flaw)


def _metrics_must_add_up(run: RunContext, split: str, metrics: Metrics) -> bool:
    """Whether the split is scored in parts. The loss as a metric is never refused for that."""
    in_parts = run.world.size > 1 or len(run.evaluation_spans(split)) > 1
    return in_parts and not isinstance(metrics, LossAsMetric)


def _few_rows(run: RunContext, feed: Feed) -> int:
    fitting = min(_SPLIT_ROWS, run.recipe.micro_batch_size or _SPLIT_ROWS, run.workload.recipe.batch_size)
    return min(max(2, fitting), len(feed))


def _flaws(objective: Objective, function: Metrics, feed: Feed, rows: int) -> dict[str, str]:
    """By name, why the function's scalars cannot be split."""
    if rows < 2:
        return {}
    cut = math.ceil(rows / 3)

    def attempt() -> dict[str, list[Scalar]]:
        spans = ((0, rows), (0, cut), (cut, rows))
        whole, *parts = (_parts(objective, function, sample(feed, *span, CPU), span[1] - span[0]) for span in spans)
        return {name: [whole[name], *(part[name] for part in parts if name in part)] for name in whole}

    half = any(parameter.dtype in HALF_TYPES.values() for parameter in objective.model.parameters())
    flaws = {}
    for name, parts in attempt().items():
        if flaw := next((part.flaw for part in parts if part.flaw), None):
            flaws[name] = flaw
            continue
        # Noise makes the whole differ from its parts too. A difference counts only if it is the same every time.
        if flaw := _difference_in_form(parts):
            repeats = all(_same_forms(attempt()[name], parts) for _ in range(_REPEATS))
        elif flaw := _difference_in_value(parts, half):
            repeats = all(_difference_in_value(attempt()[name], half) == flaw for _ in range(_REPEATS))
        if flaw and repeats:
            flaws[name] = flaw
    return flaws


def _parts(objective: Objective, function: Metrics, batch: Any, rows: int) -> dict[str, Scalar]:
    watch = objective.watch(batch, rows)
    values = objective.call(partial(watch.run, function), batch)
    return {
        name: as_metric(watch.scalar(value), value, rows).fetched()
        for name, value in values.items()
        if watch.is_scalar(value)
    }


def _same_forms(ones: list[Scalar], others: list[Scalar]) -> bool:
    return [part.form for part in ones] == [part.form for part in others]


def _difference_in_form(parts: list[Scalar]) -> str | None:
    if flaw := next(filter(None, map(Parts().flaw_of, parts)), None):
        return flaw
    factors = [part.form.factors for part in parts if part.form.proportions]
    return None if all(same_numbers(factors[0], other) for other in factors[1:]) else FOLLOWS_SIZE


def _difference_in_value(parts: list[Scalar], half: bool) -> str | None:
    whole, *pieces = parts
    weight = sum(piece.weight for piece in pieces)
    if len(pieces) < 2 or not weight or not math.isfinite(whole.value):
        return None
    joined = sum(piece.total for piece in pieces) / whole.guard.divisor(weight)
    if math.isclose(whole.value, joined, rel_tol=_HALF_TOLERANCE if half else _TOLERANCE, abs_tol=1e-6):
        return None
    return f"is {whole.value:.6g} on a few rows, and {joined:.6g} on the same rows in two parts"
