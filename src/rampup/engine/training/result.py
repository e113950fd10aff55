"""The result of a training run, with its final scores."""

from typing import Any

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.identity import identity_of
from rampup.engine.opening import framework_of, peak_memory_bytes
from rampup.engine.training.curve_warnings import final_warnings
from rampup.engine.training.loop import Ending, Training
from rampup.engine.training.periods import mean_scores
from rampup.engine.training.progress import Progress
from rampup.runs.results import Result, best_of

COMPLETE = ("epochs", "target", "patience", "max_steps")


def result_of(training: Training, ending: Ending, resumed_from_step: int | None) -> Result:
    run, backend, progress = training.run, training.backend, training.progress
    backend.tally()
    outcome: dict[str, Any]
    if ending in COMPLETE:
        outcome = {"status": "completed", "stopped_by": ending, "metrics": _final_scores(run, backend, progress)}
    else:
        outcome = {
            "status": "interrupted" if ending == "preempted" else ending,
            "message": _why(ending, progress, training.overflowing),
        }
    direction = run.workload.direction_of(progress.quality_measure)
    warnings = final_warnings(progress.warnings, progress.curve, progress.first_loss, direction)
    if run.recipe.target is not None and ending in COMPLETE and ending != "target":
        warnings.append(f"The run ended without reaching the target of {run.recipe.target:g}.")
    if progress.first_loss is None and ending in COMPLETE:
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


def _final_scores(run: RunContext, backend: Backend, progress: Progress) -> dict[str, dict[str, float]]:
    """Puts the best weights back and scores them. This is off the clock."""
    if run.workload.periods:
        return mean_scores(progress.periods)
    scores = {}
    if progress.best_weights is not None:
        backend.state.load_weights(progress.best_weights)
    if progress.curve:
        best = best_of(progress.curve, run.workload.direction_of(progress.quality_measure))
        scores["valid"] = dict((best or progress.curve[-1]).metrics)
    if "test" in run.feeds and run.spec.score != "valid":
        scores["test"] = evaluate(run, backend, "test", quality_metrics(run.workload))
    if run.workload.final_metrics and run.spec.score == "all":
        for split, metrics in scores.items():
            metrics |= evaluate(run, backend, split, run.workload.final_metrics)
    return scores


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
