"""`rampup export`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike
from rampup.api.runner import Runner
from rampup.api.trained_run import make_output, spec_for_trained
from rampup.disk import expanded
from rampup.errors import unknown
from rampup.report.live import Display
from rampup.runs.results import Exported
from rampup.workload import Workload

FORMATS = ("onnx", "torch", "triton", "tensorrt", "jax")


def export(
    run: PathLike,
    *,
    formats: Sequence[str] = (),
    out: PathLike | None = None,
    workload: Workload | PathLike | None = None,
    same_code: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Writes the model for use without rampup. Returns its "inputs", "outputs" and "differences", and "out".

    Args:
        formats: Any of "onnx", "torch" (for `torch.export.load`), "triton" (a model repository) and "tensorrt"
            (an engine for this GPU); or for a JAX workload "jax". The default is all that apply but "tensorrt".
        out: A new folder. The default is `export` in `run`.

    The other arguments are those of `predict`.
    """
    for name in (formats := [formats] if isinstance(formats, str) else list(formats)):
        if name not in FORMATS:
            raise unknown("format", name, FORMATS)
    spec = spec_for_trained(run, workload, {"workers": 0}).replace(kind="export", formats=formats, same_code=same_code)
    target = expanded(Path(run, "export") if out is None else out).absolute()
    if target.is_dir() and not target.is_symlink() and target != Path.cwd() and not any(target.iterdir()):
        target.rmdir()
    result = make_output(spec, target, Runner(workload, Display(quiet)), "Exporting", Exported)
    return result | {"files": sorted(str(path.relative_to(target)) for path in target.rglob("*") if path.is_file())}
