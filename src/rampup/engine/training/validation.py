"""The hook that scores the validation rows and keeps the best weights."""

from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.training.loop import Stretch, Training
from rampup.runs.results import Evaluation, best_of


def validate(training: Training, stretch: Stretch) -> None:
    run, progress = training.run, training.progress
    if not stretch.last.evaluate or "valid" not in run.feeds:
        return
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
