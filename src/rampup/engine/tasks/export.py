"""The run behind `rampup export`: a model as files that need no rampup, each checked against the model."""

import shutil
from pathlib import Path

from rampup.engine.context import RunContext
from rampup.engine.tasks.trained_model import open_trained
from rampup.errors import InputError, RunError
from rampup.runs.files import write_text, writing
from rampup.runs.results import Exported

_TOLERANCE = 1e-3  # A guess, as a share of an output's largest value.


def export(run: RunContext) -> Exported:
    if reason := run.workload.unexportable:
        raise InputError(f"The model cannot be exported: {reason}. Use `rampup predict`.")
    if run.workload.is_jax:
        from rampup.engine.jax.exporting import FORMATS, write_model
    else:
        from rampup.engine.torch.exporting import FORMATS, write_model
    if foreign := [name for name in run.spec.formats if name not in FORMATS]:
        raise InputError(f"This model's framework has no exporter for {foreign[0]}. Choose from: {', '.join(FORMATS)}.")
    run, backend = open_trained(run)
    run.heartbeat.mark("exporting", excused=True)
    with writing(folder := Path(run.spec.into or "")):
        folder.mkdir()
        result = write_model(run, backend, run.spec.formats, folder)
        for name, content in (run.workload.export_files() if run.workload.export_files else {}).items():
            path = folder / Path(name).name
            if isinstance(content, Path):
                shutil.copyfile(content, path)
            else:
                write_text(path, content)
    for name, difference in result.differences.items():
        if not difference <= _TOLERANCE:
            raise RunError(
                f"The {name} model differs from the trained one by {difference:.2g} of its output, over the "
                f"{_TOLERANCE:g} allowed. Look for random draws, or for branches on the batch's size or values."
            )
    return result
