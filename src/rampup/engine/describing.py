"""The run that tells the planning side what a workload is."""

import dataclasses

from rampup.engine.evaluation import evaluate, quality_metrics
from rampup.engine.frameworks import framework_of, open_backend, rehearse
from rampup.engine.identity import identity_of
from rampup.engine.job import Job
from rampup.runs.results import Description


def describe(job: Job) -> Description:
    rehearse(job)
    workload, backend = job.workload, open_backend(job)
    untrained = [_untrained_scores(job, seed) for seed in job.spec.untrained_seeds if "test" in job.feeds]
    quality_measure = next(iter(untrained[0])) if untrained else None
    description = Description(
        identity=identity_of(job, backend),
        recipe=backend.recipe,
        rows=job.rows,
        steps=job.count_steps(),
        periods=len(workload.periods or ()),
        notes=list(job.notes),
        parameters=backend.parameter_count,
        quality_measure=quality_measure,
        direction=workload.direction_of(quality_measure),
        direction_is_stated=workload.stated_direction(quality_measure) is not None,
        margin=workload.margin,
        data_label=workload.data_label,
        fingerprint=job.fingerprint(),
        own_optimizer=workload.optimizer is not None,
        own_schedule=workload.schedule is not None,
        tunable=backend.tunable(),
        decodes_rows=job.feeds["train"].decodes_rows,
        untrained=[next(iter(scores.values())) for scores in untrained],
        machine=framework_of(job.workload).machine(),
    )
    if job.world.rank == 0:
        description.write(job.folder.result)
    return description


def _untrained_scores(job: Job, seed: int) -> dict[str, float]:
    fresh = dataclasses.replace(job, spec=job.spec.replace(seed=seed))
    return evaluate(fresh, open_backend(fresh), "test", quality_metrics(job.workload))
