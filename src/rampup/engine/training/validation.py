"""The hook that scores the validation rows and keeps the best weights, and the final scores of those."""

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.training.averaging import averaged
from rampup.engine.training.loop import Stretch, Training
from rampup.engine.training.periods import mean_scores
from rampup.engine.training.progress import Progress
from rampup.runs.results import Evaluation, best_of


def validate(training: Training, stretch: Stretch) -> None:
    run, progress = training.run, training.progress
    if not stretch.last.evaluate or "valid" not in run.feeds:
        return
    with averaged(training):
        metrics = evaluate(run, training.backend, "valid", quality_metrics(run.workload))
        training.sync()
        point = Evaluation(
            step=progress.steps,
            samples=progress.samples,
            seconds=progress.seconds,
            quality=next(iter(metrics.values())),
            train_loss=progress.take_loss(),
            metrics=metrics,
        )
        progress.curve.append(point)
        progress.direction = run.workload.direction_of(progress.quality_measure)
        if best_of(progress.curve, progress.direction) is point:
            progress.best_weights = training.backend.state.weights()
    run.record("valid", epoch=point.samples / run.rows["train"], **point.model_dump())


def final_scores(run: RunContext, backend: Backend, progress: Progress) -> dict[str, dict[str, float]]:
    """Puts the best weights back and scores them. This is off the clock."""
    if run.workload.periods:
        return mean_scores(progress.periods)
    scores = {}
    if weights := progress.best_weights or progress.average:
        backend.state.load_weights(weights)
    if progress.curve:
        best = best_of(progress.curve, run.workload.direction_of(progress.quality_measure))
        scores["valid"] = dict((best or progress.curve[-1]).metrics)
    if "test" in run.feeds and run.spec.score != "valid":
        scores["test"] = evaluate(run, backend, "test", quality_metrics(run.workload))
    if run.workload.final_metrics and run.spec.score == "all":
        for split, metrics in scores.items():
            metrics |= evaluate(run, backend, split, run.workload.final_metrics)
    return scores
