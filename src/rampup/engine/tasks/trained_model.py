"""The model of a finished run, for `predict` and `export`."""

from pathlib import Path

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.identity import identity_of
from rampup.engine.opening import open_backend
from rampup.engine.storage import load_weights
from rampup.errors import InputError
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Result


def open_trained(run: RunContext) -> tuple[RunContext, Backend]:
    """Builds the run's model and loads its weights. Its code must be as it was, and so must its data.

    Ids, classes and vocabularies come from the training data.
    """
    trained = RunFolder(Path(run.spec.init_from or ""))
    result = Result.read(trained.result)
    run = run.after_periods(len(result.periods))
    backend = open_backend(run)
    if change := difference(result.identity.of_model(), identity_of(run, backend), run.spec.same_code):
        raise InputError(
            f"The weights in {trained.path} were trained for other work: {change}. Restore what they were trained "
            "with. For new rows, use `rampup predict --data`."
        )
    backend.state.load_weights(load_weights(trained.model))
    return run, backend
