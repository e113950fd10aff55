"""A training run from start to finish: resume, the loop, the final scores and the files."""

import os
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.identity import identity_of
from rampup.engine.opening import framework_of, open_backend, peak_memory_bytes
from rampup.engine.storage import load_weights, save_weights
from rampup.engine.torch.sharded_files import save_sharded_weights, sharded_shapes
from rampup.engine.training import periods, reacting, stopping
from rampup.engine.training.averaging import update_average
from rampup.engine.training.checkpoints import Checkpointer
from rampup.engine.training.loop import Ending, Hook, Stretch, Training, train
from rampup.engine.training.progress import Progress
from rampup.engine.training.resume import earlier_result, restore
from rampup.engine.training.validation import final_scores, validate
from rampup.engine.training.warning_signs import final_warnings, warn_of_stragglers, warn_of_the_curve
from rampup.errors import InputError
from rampup.faults.heartbeat import SAVING
from rampup.faults.signals import stop_requests
from rampup.faults.stragglers import StragglerWatch
from rampup.recipe import Recipe
from rampup.recipe.scaling import explain_rate
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result

_FINISHED = ("epochs", "target", "patience", "after_validation")
_COMPLETE = (*_FINISHED, "max_steps")
_RESUMABLE = ("interrupted", "preempted", "max_steps", "no_direction")


def run_training(run: RunContext) -> Result:
    is_a_trial = run.spec.score != "all"  # A search makes the sanity check once, and not for each trial.
    check_notes = [] if is_a_trial else framework_of(run.workload).sanity_check(run)
    started = time.perf_counter()
    backend = open_backend(run)
    if (earlier := earlier_result(run, backend)) and earlier.is_complete(run.recipe.max_steps):
        return earlier
    run, progress = restore(run, backend) or _begin(run, backend)
    resumed_from_step = progress.steps or None
    progress.seconds += statistics.fmean(run.gather(time.perf_counter() - started))  # The ranks decide by it.
    built = backend.describe()
    for note in (*run.notes, *built.notes, *check_notes, *_notes(run, built.recipe, progress)):
        run.record("note", text=note)

    training = Training(run, backend, progress)
    with stop_requests(impatient=run.world.size == 1) as signals:
        with ThreadPoolExecutor(1, thread_name_prefix="rampup-checkpoint") as thread:
            checkpointer = Checkpointer(thread)
            ending = train(training, _hooks(run, built.recipe, signals, checkpointer))
            if ending in _RESUMABLE:
                checkpointer.save(training)
            run.heartbeat.mark(SAVING, excused=True)
            checkpointer.wait()
        return _finish(training, ending, resumed_from_step)


def _hooks(run: RunContext, recipe: Recipe, signals: Sequence[int], checkpointer: Checkpointer) -> list[Hook]:
    """Lists all that happens at a sync, in order."""
    return [
        partial(_log_progress, recipe),
        partial(warn_of_stragglers, StragglerWatch(run.gather)),
        periods.raise_first_loss,
        stopping.on_divergence,
        update_average,
        validate,
        stopping.on_a_doubtful_direction,
        warn_of_the_curve,
        reacting.follow_plateau,
        reacting.call_after_validation,
        stopping.early,
        periods.next_period,
        stopping.at_the_end,
        partial(stopping.on_a_signal, signals),
        stopping.at_the_time_limit,
        checkpointer.when_due,
    ]


def _log_progress(recipe: Recipe, training: Training, stretch: Stretch) -> None:
    """Records the stretch. `recipe` is as it really runs."""
    run, progress = training.run, training.progress
    periods_done = run.period + progress.samples / training.total_samples
    run.record(
        "train",
        step=progress.steps,
        samples=progress.earlier_samples + progress.samples,
        progress=periods_done / len(run.workload.periods or [None]),
        seconds=progress.seconds,
        loss=stretch.loss.mean if stretch.loss.weight else None,
        lr=recipe.peak_lr * stretch.last.lr_factor,
        samples_per_second=stretch.samples / stretch.seconds,
    )


def _finish(training: Training, ending: Ending, resumed_from_step: int | None) -> Result:
    """Stores the model and the result, and removes checkpoints that no resume will need."""
    run, progress = training.run, training.progress
    if ending == "no_direction":
        run.gather(None)  # No rank fails, and has the others ended, before rank 0 has saved.
        raise InputError(
            f"Is a higher {progress.quality_measure} better? Its name does not say, and its course suggests "
            "otherwise. Give the workload higher_is_better=False and start anew; or higher_is_better=True, and go "
            "on with --resume --same-code."
        )
    _save_model(run, training.backend, progress, ending)  # Before the final scoring, which could fail.
    result = _result_of(training, ending, resumed_from_step)
    run.heartbeat.mark(SAVING, excused=True)
    if run.world.rank == 0:
        result.write(run.folder.result)
        if ending == "preempted" and "SLURM_JOB_ID" in os.environ:
            write_text(run.folder.requeue, "")
        if ending in _FINISHED:
            run.folder.remove_checkpoints()
    return result


def _begin(run: RunContext, backend: Backend) -> tuple[RunContext, Progress]:
    if run.spec.init_from:
        backend.state.load_weights(load_weights(RunFolder(Path(run.spec.init_from)).model))
    return run.after_periods(0), Progress()


def _save_model(run: RunContext, backend: Backend, progress: Progress, ending: Ending) -> None:
    if run.spec.score != "valid" and (progress.best_weights or ending in _COMPLETE):
        weights = progress.best_weights or progress.average or backend.state.weights()
        run.heartbeat.mark(SAVING, excused=True)
        if sharded_shapes(weights):
            save_sharded_weights(run.folder.model, weights)
            return
        weights = backend.state.on_host(weights)
        if run.world.rank == 0:
            save_weights(run.folder.model, weights)


def _notes(run: RunContext, as_run: Recipe, progress: Progress) -> list[str]:
    recipe, prototype = run.recipe, run.workload.recipe
    notes = [f"Data: {run.workload.data_label}."] if run.workload.data_label else []
    if rule := explain_rate(as_run):
        notes.append(rule)
    elif "batch_size" in run.spec.settings and recipe.batch_size != prototype.batch_size and recipe.lr == prototype.lr:
        notes.append(f"The learning rate stays at {as_run.lr:g}. To scale it, --set lr_scaling=linear or sqrt.")
    notes += [f"Warning: {warning}" for warning in run.feeds["train"].warnings()]
    if progress.steps:
        notes.append(f"Resuming after step {progress.steps:,}.")
    return notes


def _result_of(training: Training, ending: Ending, resumed_from_step: int | None) -> Result:
    run, backend, progress = training.run, training.backend, training.progress
    backend.tally()  # It brings the count of skipped steps up to date.
    outcome: dict[str, Any]
    if ending in _COMPLETE:
        outcome = {"status": "completed", "stopped_by": ending, "metrics": final_scores(run, backend, progress)}
    else:
        outcome = {
            "status": "interrupted" if ending == "preempted" else ending,
            "message": _why(ending, progress, training.overflowing),
        }
    direction = run.workload.direction_of(progress.quality_measure)
    warnings = final_warnings(progress.warnings, progress.curve, progress.first_loss, direction)
    warnings += backend.describe().dropped.values()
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
        skipped_steps=backend.state.skipped_steps,
        resumed_from_step=resumed_from_step,
        world_size=run.world.size,
        peak_memory_bytes=peak_memory_bytes(run, backend),
        warnings=warnings,
        seed=run.spec.seed,
        recipe=backend.describe().recipe,
        data_label=run.workload.data_label,
        fingerprint=run.fingerprint(),
        machine=framework_of(run.workload).machine(),
        curve=progress.curve,
        periods=progress.periods,
    )


def _why(ending: Ending, progress: Progress, overflowing: bool) -> str:
    if ending in ("interrupted", "preempted"):
        return f"Stopped and saved after step {progress.steps:,}."
    if ending == "out_of_time":
        return f"Stopped at its time limit, after {progress.seconds:.1f} s."
    if overflowing:
        return f"fp16 overflowed at every loss scale, up to step {progress.steps:,}. Use --precision bf16 or fp32."
    if progress.steps == 1:
        return "The loss was not finite before any update. Look for NaN or infinity in the data and the loss."
    return (
        f"The loss was no longer finite by step {progress.steps:,}. Lower --lr, set warmup or clip_norm, or look for "
        "NaN or infinity in the data."
    )
