"""`rampup jobs`."""

from typing import Any

from rampup.errors import InputError
from rampup.launch.slurm import queue


def find_job(number: int | None) -> queue.Job:
    """The newest, if no number is given."""
    jobs = [job for job in queue.remembered() if number in (None, job.id)]
    if not jobs:
        raise InputError(f"rampup has submitted no job{f' {number}' if number is not None else ''}. See `rampup jobs`.")
    return jobs[-1]


def list_jobs(most: int | None) -> list[dict[str, Any]]:
    jobs = queue.remembered()[-(most or 0) :]
    pairs = zip(jobs, queue.states(jobs), strict=True)
    return [job.model_dump(exclude={"format"}) | state.model_dump() for job, state in pairs]


def cancel(job: queue.Job) -> queue.State:
    """Returns the state that it was in."""
    if not (state := queue.states([job])[0]).ended:
        queue.slurm("scancel", str(job.id))
    return state
