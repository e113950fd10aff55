"""A training run from start to finish: resume, the loop, the final scores and the files."""

import os
import statistics
import time
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.frameworks import framework_of, open_backend, rehearse
from rampup.engine.identity import identity_of
from rampup.engine.storage import load_weights, save_weights
from rampup.engine.training.checkpoints import CheckpointWriter
from rampup.engine.training.curve_warnings import final_warnings
from rampup.engine.training.loop import Ending, Progress, train
from rampup.engine.training.periods import mean_scores, train_periods
from rampup.engine.training.resume import checkpoint_of, earlier_result, restore
from rampup.errors import InputError
from rampup.faults.signals import stop_requests
from rampup.recipe.scaling import explain_rate
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result, best_of

_FINISHED = ("epochs", "target", "patience")
_COMPLETE = (*_FINISHED, "max_steps")
_SAVING = "saving"


def run_training(run: RunContext) -> Result:
    rehearsal_notes = rehearse(run) if run.spec.score == "all" else []  # A search rehearses once, and not each trial.
    started = time.perf_counter()
    backend = open_backend(run)
    if (earlier := earlier_result(run, backend)) and earlier.is_complete(run.recipe.max_steps):
        return earlier
    run, progress = restore(run, backend) or _begin(run, backend)
    resumed_from_step = progress.steps or None
    progress.seconds += statistics.fmean(backend.gather(time.perf_counter() - started))  # The ranks decide by it.
    for note in (*run.notes, *backend.choices(), *rehearsal_notes, *_notes(run, backend, progress)):
        run.record("note", text=note)

    with stop_requests(impatient=run.world.size == 1) as signals:
        with closing(CheckpointWriter(run.folder)) as writer:
            saver = _Saver(backend, writer)
            if run.workload.periods:
                run, ending = train_periods(run, backend, progress, signals, saver)
            else:
                ending = train(run, backend, progress, signals, saver)
            if ending in ("interrupted", "preempted", "max_steps", "no_direction"):
                saver.save(run, progress)
            run.heartbeat.mark(_SAVING, excused=True)
            writer.wait()
        if ending == "no_direction":
            backend.gather(None)  # No rank fails, and has the others ended, before rank 0 has saved.
            raise InputError(
                f"Is a higher {progress.quality_measure} better? Its name does not say, and its course suggests "
                "otherwise. Give the workload higher_is_better=False and start anew; or higher_is_better=True, and go "
                "on with --resume --same-code."
            )
        _save_model(run, backend, progress, ending)  # Before the final scoring, which could fail.
        result = _result(run, backend, progress, ending, resumed_from_step)
        run.heartbeat.mark(_SAVING, excused=True)
        if run.world.rank == 0:
            result.write(run.folder.result)
            if ending == "preempted" and "SLURM_JOB_ID" in os.environ:
                write_text(run.folder.requeue, "")
            if ending in _FINISHED:
                run.folder.remove_checkpoints()
    return result


def _begin(run: RunContext, backend: Backend) -> tuple[RunContext, Progress]:
    if run.spec.init_from:
        backend.load_weights(load_weights(RunFolder(Path(run.spec.init_from)).model))
    return run.after_periods(0), Progress()


@dataclass
class _Saver:
    backend: Backend
    writer: CheckpointWriter

    @property
    def busy(self) -> bool:
        return self.writer.busy

    def save(self, run: RunContext, progress: Progress) -> None:
        progress.saved_at = progress.seconds
        run.heartbeat.mark(_SAVING, excused=True)
        self.writer.wait()  # Or two copies would be held at once.
        tree = self.backend.on_host(checkpoint_of(run, self.backend, progress))
        if run.world.rank == 0:
            self.writer.start(progress.steps, tree)


def _save_model(run: RunContext, backend: Backend, progress: Progress, ending: Ending) -> None:
    if run.spec.score != "valid" and (progress.best_weights or ending in _COMPLETE):
        weights = backend.on_host(progress.best_weights or backend.weights())
        if run.world.rank == 0:
            save_weights(run.folder.model, weights)


def _notes(run: RunContext, backend: Backend, progress: Progress) -> list[str]:
    recipe, prototype = run.recipe, run.workload.recipe
    notes = [f"Data: {run.workload.data_label}."] if run.workload.data_label else []
    if rule := explain_rate(backend.recipe):
        notes.append(rule)
    elif "batch_size" in run.spec.settings and recipe.batch_size != prototype.batch_size and recipe.lr == prototype.lr:
        rate = backend.recipe.lr
        notes.append(f"The learning rate stays at {rate:g}. To scale it, --set lr_scaling=linear or sqrt.")
    notes += [f"Warning: {warning}" for warning in run.feeds["train"].warnings()]
    if progress.steps:
        notes.append(f"Resuming after step {progress.steps:,}.")
    return notes


def _result(
    run: RunContext, backend: Backend, progress: Progress, ending: Ending, resumed_from_step: int | None
) -> Result:
    outcome: dict[str, Any]
    if ending in _COMPLETE:
        outcome = {"status": "completed", "stopped_by": ending, "metrics": _final_scores(run, backend, progress)}
    else:
        outcome = {
            "status": "interrupted" if ending == "preempted" else ending,
            "message": _why(ending, backend, progress),
        }
    direction = run.workload.direction_of(progress.quality_measure)
    warnings = final_warnings(progress.warnings, progress.curve, progress.first_loss, direction)
    if run.recipe.target is not None and ending in _COMPLETE and ending != "target":
        warnings.append(f"The run ended without reaching the target of {run.recipe.target:g}.")
    if progress.first_loss is None and ending in _COMPLETE:
        warnings.append("The loss had a weight of 0 in every step, so nothing was learnt. Do the rows have any labels?")
    samples = progress.earlier_samples + progress.samples
    return Result(
        **outcome,
        identity=identity_of(run, backend),
        quality_measure=progress.quality_measure,
        direction=direction,
        rows=run.rows,
        seconds=progress.seconds,
        train_seconds=progress.train_seconds,
        samples=samples,
        samples_per_second=samples / progress.train_seconds,
        steps=progress.steps,
        skipped_steps=backend.skipped_steps,
        resumed_from_step=resumed_from_step,
        world_size=run.world.size,
        peak_memory_bytes=max(backend.gather(backend.peak_memory_bytes())),
        warnings=warnings,
        seed=run.spec.seed,
        recipe=backend.recipe,
        data_label=run.workload.data_label,
        fingerprint=run.fingerprint(),
        machine=framework_of(run.workload).machine(),
        curve=progress.curve,
        periods=progress.periods,
    )


def _final_scores(run: RunContext, backend: Backend, progress: Progress) -> dict[str, dict[str, float]]:
    """Puts the best weights back and scores them. This is off the clock."""
    if run.workload.periods:
        return mean_scores(progress.periods)
    scores = {}
    if progress.best_weights is not None:
        backend.load_weights(progress.best_weights)
    if progress.curve:
        best = best_of(progress.curve, run.workload.direction_of(progress.quality_measure))
        scores["valid"] = dict((best or progress.curve[-1]).metrics)
    if "test" in run.feeds and run.spec.score != "valid":
        scores["test"] = evaluate(run, backend, "test", quality_metrics(run.workload))
    if run.workload.final_metrics and run.spec.score == "all":
        for split, metrics in scores.items():
            metrics |= evaluate(run, backend, split, run.workload.final_metrics)
    return scores


def _why(ending: Ending, backend: Backend, progress: Progress) -> str:
    if ending in ("interrupted", "preempted"):
        return f"Stopped and saved after step {progress.steps:,}."
    if ending == "out_of_time":
        return f"Stopped at its time limit, after {progress.seconds:.1f} s."
    if backend.overflowing:
        return f"fp16 overflowed at every loss scale, up to step {progress.steps:,}. Use --precision bf16 or fp32."
    if progress.steps == 1:
        return "The loss was not finite before any update. Look for NaN or infinity in the data and the loss."
    return (
        f"The loss was no longer finite by step {progress.steps:,}. Lower --lr, set warmup or clip_norm, or look for "
        "NaN or infinity in the data."
    )
