"""The model of a finished run, for `predict` and `export`."""

from pathlib import Path

from rampup.engine.backend import Backend
from rampup.engine.frameworks import open_backend
from rampup.engine.identity import identity_of
from rampup.engine.job import Job
from rampup.engine.torch.storage import load_weights
from rampup.errors import InputError
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Result


def open_trained(job: Job) -> tuple[Job, Backend]:
    """Builds the run's model and loads its weights. Its code must be as it was, and so must its data.

    Ids, classes and vocabularies come from the training data.
    """
    run = RunFolder(Path(job.spec.init_from or ""))
    result = Result.read(run.result)
    job = job.after_periods(len(result.periods))
    backend = open_backend(job)
    if change := difference(result.identity.of_model(), identity_of(job, backend), job.spec.same_code):
        raise InputError(
            f"The weights in {run.path} were trained for other work: {change}. Restore what they were trained with. "
            "For new rows, use `rampup predict --data`."
        )
    backend.load_weights(load_weights(run.model))
    return job, backend
