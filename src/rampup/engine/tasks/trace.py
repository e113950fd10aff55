"""The run behind `rampup check`: a few steps with all noise off, recorded in detail."""

import math
from contextlib import closing
from typing import Any

import torch
from torch import Tensor

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.opening import framework_of, open_backend
from rampup.engine.storage import save_weights
from rampup.engine.torch.slices import whole
from rampup.engine.training.loop import take_steps
from rampup.loader.randomness import hashes
from rampup.recipe.schedule import Step
from rampup.runs.results import Trace


def trace(run: RunContext) -> Trace:
    framework_of(run.workload).sanity_check(run)
    backend = open_backend(run, noiseless=True)
    initial = _whole_weights(backend)
    rows, losses, norms = [], [], []
    with closing(take_steps(run, backend)) as steps:
        for step in steps:
            tally = backend.tally()
            total, weight = run.sum_over_ranks(tally.loss)
            rows.append(sum(run.gather(_checksum(run, step))))
            losses.append(total / weight if weight else 0.0)
            norms.append((tally.gradient_norm or 0.0) if weight else 0.0)
            if not math.isfinite(total):
                break
    is_scored = "valid" in run.feeds and run.spec.score != "none"
    metrics = evaluate(run, backend, "valid", quality_metrics(run.workload)) if is_scored else {}
    final = _whole_weights(backend)
    if run.world.rank == 0:
        save_weights(run.folder.model, _updates(initial, final))
    return Trace(row_checksums=rows, losses=losses, gradient_norms=norms, metrics=metrics)


def _whole_weights(backend: Backend) -> dict[str, Any]:
    return {name: whole(value) for name, value in backend.state.on_host(backend.state.weights()).items()}


def _updates(initial: dict[str, Any], final: dict[str, Any]) -> dict[str, Any]:
    """How far each dense tensor of real or complex numbers has moved. A lazy module's count from 0."""
    updates = {}
    for name, after in final.items():
        is_dense = isinstance(after, Tensor) and after.layout == torch.strided
        if is_dense and (after.is_floating_point() or after.is_complex()):
            before = initial.get(name)
            moved = after - before if isinstance(before, Tensor) and before.shape == after.shape else after
            updates[name] = (torch.view_as_real(moved) if moved.is_complex() else moved).float()
    return updates


def _checksum(run: RunContext, step: Step) -> int:
    """A sum over this rank's rows, so that the sum over ranks does not depend on who holds which."""
    shares = run.feeds["train"].shares(run.micro_spans(step))
    return sum(int((hashes(share.rows[: share.real], 0) >> 40).sum()) for share in shares)
