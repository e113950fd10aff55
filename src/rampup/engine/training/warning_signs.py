"""Hooks that warn of trouble in a run, and the signs of it in the run's history. Warnings are kept by kind."""

from collections.abc import Sequence
from itertools import pairwise

from rampup.engine.training.loop import Stretch, Training
from rampup.faults.stragglers import StragglerWatch
from rampup.runs.results import Evaluation, best_of

# All are guesses. The first three are multiples of the first loss.
_COLLAPSED, _VANISHED, _DIVERGING = 0.01, 1e-6, 3
_STALLED_EVALUATIONS = 3


def warn_of_stragglers(watch: StragglerWatch, training: Training, stretch: Stretch) -> None:
    if training.run.world.size > 1:
        _warn(training, watch.observe(stretch.tally.own_seconds, stretch.seconds / stretch.steps))


def warn_of_the_curve(training: Training, stretch: Stretch) -> None:
    """Warns of a training loss that collapses or diverges, and of a validation that has stalled."""
    run, progress = training.run, training.progress
    if not stretch.last.evaluate:
        return
    loss = progress.curve[-1].train_loss if progress.curve else progress.take_loss()
    _warn(training, _about_the_loss(progress.first_loss, loss, progress.steps))
    if not training.is_at_the_end and not run.recipe.patience:
        direction = run.workload.direction_of(progress.quality_measure)
        _warn(training, _about_a_stall(progress.curve, direction))


def _warn(training: Training, warnings: dict[str, str]) -> None:
    """Records each kind of warning once in a run."""
    for kind, text in warnings.items():
        if kind not in training.progress.warnings:
            training.progress.warnings[kind] = text
            training.run.record("note", text=f"Warning: {text}")


def _about_the_loss(first: float | None, loss: float, step: int) -> dict[str, str]:
    """`loss` is a mean over many steps. One that can be negative has no scale to judge it by."""
    if first is None or first < 0 or not loss >= 0:
        return {}
    if loss <= _VANISHED * first:
        return {
            "collapse": f"The training loss is {loss:.2g} by step {step:,}, so the model has nothing left to learn "
            "from. It has memorised the rows, which is overfitting; or label leakage shows it the answers; or all "
            "labels are alike."
        }
    if first and loss > _DIVERGING * first:
        return {
            "divergence": f"The training loss has risen from {first:.3g} to {loss:.3g} by step {step:,}, so the run is "
            "diverging. Lower --lr, or set warmup or clip_norm."
        }
    return {}


def evaluations_since_best(curve: Sequence[Evaluation], direction: int) -> int:
    best = best_of(curve, direction)
    return sum(best is None or point.step > best.step for point in curve)


def _about_a_stall(curve: Sequence[Evaluation], direction: int) -> dict[str, str]:
    best, stalled = best_of(curve, direction), evaluations_since_best(curve, direction)
    if best is None or stalled < max(_STALLED_EVALUATIONS, len(curve) / 4):
        return {}
    return {
        "stall": f"Validation has not improved since step {best.step:,}, {stalled} evaluations ago. The best weights "
        f"are kept. --set patience={_STALLED_EVALUATIONS} would end such a run early."
    }


def final_warnings(
    earlier: dict[str, str], curve: Sequence[Evaluation], first_loss: float | None, direction: int
) -> list[str]:
    """The earlier ones that still hold, and what only the whole curve shows."""
    warnings = {kind: text for kind, text in earlier.items() if kind != "stall"}
    best = best_of(curve, direction)
    if best is None:
        if curve:
            warnings["no quality"] = "No evaluation gave a finite quality, so the last weights were kept."
        return list(warnings.values())
    last_loss = curve[-1].train_loss
    if best is curve[0] and _worsens_as_the_loss_falls(curve, direction):
        warnings["collapse"] = (
            f"Validation {next(iter(best.metrics))} got {'lower' if direction > 0 else 'higher'} while the "
            "training loss fell, so the first checkpoint was kept as the best. If that direction is the good one, set "
            f"higher_is_better={direction < 0} on the workload. Otherwise this is overfitting."
        )
    elif evaluations_since_best(curve, direction) > 1 and first_loss and 0 <= last_loss < _COLLAPSED * first_loss:
        warnings["collapse"] = (
            f"The training loss fell from {first_loss:.3g} to {last_loss:.2g} while validation has not improved since "
            f"step {best.step:,}. Unless the task is solved, that is overfitting, or label leakage into the inputs."
        )
    elif "stall" in earlier:
        warnings |= _about_a_stall(curve, direction)
    return list(warnings.values())


def falls_with_the_loss(curve: Sequence[Evaluation], is_whole: bool) -> bool:
    """Whether the quality behaves as an error would. A run that goes on must show that for a while first."""
    if best_of(curve, 1) is not curve[0] or not (is_whole or len(curve) > _STALLED_EVALUATIONS):
        return False
    always_falls = all(b.quality < a.quality and b.train_loss < a.train_loss for a, b in pairwise(curve))
    return always_falls or _worsens_as_the_loss_falls(curve, 1)


def _worsens_as_the_loss_falls(curve: Sequence[Evaluation], direction: int) -> bool:
    first, last = curve[0], curve[-1]
    clearly_worse = direction * (first.quality - last.quality) > 0.1 * abs(first.quality)
    return clearly_worse and last.train_loss < first.train_loss
