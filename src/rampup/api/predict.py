"""`rampup predict`."""

from typing import Any

from rampup.api.data import locate
from rampup.api.request import PathLike
from rampup.api.runner import Runner
from rampup.api.trained_run import make_output, spec_for_trained
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.report.live import Display
from rampup.runs.results import Predictions
from rampup.runs.tables import ENDINGS
from rampup.workload import Workload

_OF_USE = ("devices", "nodes", "batch_size", "workers", "threads", "stall_seconds")


def predict(
    run: PathLike,
    *,
    data: PathLike | None = None,
    out: PathLike | None = None,
    workload: Workload | PathLike | None = None,
    same_code: bool = False,
    quiet: bool = False,
    **changes: Any,
) -> dict[str, Any]:
    """Writes one prediction for each row, in order. Returns "rows", "columns", and the file as "out".

    Args:
        run: The folder of a finished run.
        data: The rows. The default is the workload's test rows, or for a recommender all its users.
        out: A new .parquet, .jsonl or .csv file, or a folder for `predictions.parquet`. The default is `run`.
        workload: The run's workload, if it was an object or its file has moved.
        same_code: Its code has changed since the run, but in no way that changes what the weights mean.
        quiet: Show no progress.
        changes: `devices`, `nodes`, `batch_size` or `workers`, or an option of the workload such as `top_k`.
    """
    if idle := [key for key in changes if key in Recipe.model_fields and key not in _OF_USE]:
        raise InputError(f"{idle[0]} has no bearing on predictions. Leave it out.")
    spec = spec_for_trained(run, workload, changes).replace(kind="predict", same_code=same_code)
    target = expanded(run if out is None else out).absolute()
    if target.is_dir() or not target.suffix:
        target /= "predictions.parquet"
    elif target.suffix not in ENDINGS:
        raise InputError(f"--out {out} has none of the endings {', '.join(ENDINGS)}. Give it one, or name a folder.")
    display = Display(quiet)
    spec = spec.replace(rows_path=None if data is None else locate(data, display))
    return make_output(spec, target, Runner(workload, display), "Predicting", Predictions)
