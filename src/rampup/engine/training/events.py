"""Hooks that write a run's progress and its warnings to its events."""

from rampup.engine.training import curve_warnings
from rampup.engine.training.loop import Stretch, Training
from rampup.faults.stragglers import StragglerWatch
from rampup.recipe import Recipe


def log_progress(recipe: Recipe, training: Training, stretch: Stretch) -> None:
    """Records the stretch. `recipe` is as it really runs."""
    run, progress = training.run, training.progress
    run.record(
        "train",
        step=progress.steps,
        samples=progress.earlier_samples + progress.samples,
        progress=run.progress(progress.samples / training.total_samples),
        seconds=progress.seconds,
        loss=stretch.loss.mean if stretch.loss.weight else None,
        lr=recipe.peak_lr * stretch.last.lr_factor,
        samples_per_second=stretch.samples / stretch.seconds,
    )


def warn_of_stragglers(watch: StragglerWatch, training: Training, stretch: Stretch) -> None:
    if training.run.world.size > 1:
        _warn(training, watch.observe(stretch.tally.own_seconds, stretch.seconds / stretch.steps))


def warn_of_the_curve(training: Training, stretch: Stretch) -> None:
    """Warns of a training loss that collapses or diverges, and of a validation that has stalled."""
    run, progress = training.run, training.progress
    if not stretch.last.evaluate:
        return
    loss = progress.curve[-1].train_loss if progress.curve else progress.take_loss()
    _warn(training, curve_warnings.about_the_loss(progress.first_loss, loss, progress.steps))
    if not training.is_at_the_end and not run.recipe.patience:
        direction = run.workload.direction_of(progress.quality_measure)
        _warn(training, curve_warnings.about_a_stall(progress.curve, direction))


def _warn(training: Training, warnings: dict[str, str]) -> None:
    """Records each kind of warning once in a run."""
    for kind, text in warnings.items():
        if kind not in training.progress.warnings:
            training.progress.warnings[kind] = text
            training.run.record("note", text=f"Warning: {text}")
