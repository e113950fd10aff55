"""The hooks by which a workload reacts to its validation scores.

They keep to the workload's own rhythm. `scale` validates a short prototype more often, which must not change it.
"""

from rampup.engine.evaluation import LossAsMetric, evaluate
from rampup.engine.training.loop import Ending, Stretch, Training
from rampup.errors import unknown
from rampup.recipe.plateau import Plateau


def follow_plateau(training: Training, stretch: Stretch) -> None:
    run, progress = training.run, training.progress
    plateau = run.workload.schedule
    if not isinstance(plateau, Plateau) or run.recipe.cooldown or not stretch.last.evaluate:
        return
    due = int((progress.samples + 0.5) / training.total_samples * plateau.steps)
    if due <= progress.plateau_turn or training.is_at_the_end:
        return
    latest = progress.curve[-1]
    if plateau.monitor is None or plateau.monitor in latest.metrics:
        score = latest.metrics.get(plateau.monitor or "", latest.quality)
    elif plateau.monitor == "loss":
        score = evaluate(run, training.backend, "valid", LossAsMetric(run.workload.loss))["loss"]
        training.sync()
    else:
        raise unknown("validation metric for ReduceLROnPlateau", plateau.monitor, latest.metrics)
    progress.plateau_scores.append(score)
    progress.plateau_turn, progress.rate_factor = due, plateau.factor_after(progress.plateau_scores)


def call_after_validation(training: Training, stretch: Stretch) -> Ending | None:
    run, progress = training.run, training.progress
    if not (run.workload.after_validation and stretch.last.evaluate):
        return None
    due = int((progress.samples + 0.5) // (run.workload.recipe.eval_every * run.rows["train"]))
    if due <= progress.hook_turn and not training.is_at_the_end:
        return None
    progress.hook_turn = due
    stops = training.backend.call_hook(run.workload.after_validation, stretch.last, progress.curve[-1].metrics)
    (stopping_ranks,) = training.sync(stops is True)
    return "after_validation" if stopping_ranks else None
