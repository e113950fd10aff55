"""`predict` and `export`: what a finished run is for."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from rampup.api.data import locate
from rampup.api.request import PathLike, build_spec, require_alone
from rampup.api.runner import Runner
from rampup.disk import expanded, making
from rampup.errors import InputError, RunError, unknown
from rampup.recipe import Recipe
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.results import Exported, Predictions, Result
from rampup.runs.spec import OBJECT, RunSpec, split_reference
from rampup.runs.tables import ENDINGS
from rampup.secrets import hidden
from rampup.workload import Workload

FORMATS = ("onnx", "torch", "triton", "jax")

# As in evaluation, whatever the run was trained with.
_PLAIN = {"precision": "fp32", "strategy": "ddp", "compile": False, "cuda_graphs": False, "devices": 1, "nodes": 1}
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
    spec = _spec(run, workload, changes).replace(kind="predict", same_code=same_code)
    target = expanded(run if out is None else out).absolute()
    if target.is_dir() or not target.suffix:
        target /= "predictions.parquet"
    elif target.suffix not in ENDINGS:
        raise InputError(f"--out {out} has none of the endings {', '.join(ENDINGS)}. Give it one, or name a folder.")
    display = Display(quiet)
    spec = spec.replace(rows_path=None if data is None else locate(data, display))
    with _done(spec, target, Runner(workload or spec.workload, display), "Predicting") as folder:
        result = Predictions.read(folder.result)
    return {"status": "completed", **result.model_dump(), "out": str(target)}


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
        formats: Any of "onnx", "torch" (for `torch.export.load`) and "triton" (a model repository); or for a JAX
            workload "jax". The default is all that apply.
        out: A new folder. The default is `export` in `run`.

    The other arguments are those of `predict`.
    """
    for name in (formats := [formats] if isinstance(formats, str) else list(formats)):
        if name not in FORMATS:
            raise unknown("format", name, FORMATS)
    spec = _spec(run, workload, {"workers": 0}).replace(kind="export", formats=formats, same_code=same_code)
    target = expanded(Path(run, "export") if out is None else out).absolute()
    if target.is_dir() and not target.is_symlink() and target != Path.cwd() and not any(target.iterdir()):
        target.rmdir()
    with _done(spec, target, Runner(workload or spec.workload, Display(quiet)), "Exporting") as folder:
        result = Exported.read(folder.result)
    files = sorted(str(path.relative_to(target)) for path in target.rglob("*") if path.is_file())
    return {"status": "completed", **result.model_dump(), "files": files, "out": str(target)}


def _spec(run: PathLike, workload: Workload | PathLike | None, changes: dict[str, Any]) -> RunSpec:
    folder = RunFolder(expanded(run).absolute())
    if folder.outcome.exists():
        raise InputError(f"{run} holds a search. First train with its recipe: --recipe {Path(run, 'recipe.yaml')}.")
    if not folder.model.is_file():
        raise InputError(f"{run} has no model.safetensors. Give the folder of a finished `rampup train`.")
    trained, result = RunSpec.read(folder.spec), Result.read(folder.result)
    if trained.kind != "train" or result.recipe is None:
        raise InputError(f"{run} holds a run of `rampup {trained.kind}`. Give the folder of a finished `rampup train`.")
    file, name = split_reference(trained.workload)
    if workload is None and file and (found := Path(trained.where_now(str(file), folder.path))).is_file():
        workload = f"{found}:{name}"
    if workload is None and (trained.workload == OBJECT or file):
        lost = f"{file} is gone" if file else "The run was trained from a Workload object"
        raise InputError(f"{lost}. Say where the workload is with --workload file.py[:name], or workload= in Python.")
    data = trained.where_now(trained.data, folder.path)
    if data and not Path(data).exists() and not set(data) & set("*?["):
        raise InputError(f"The run's data {trained.data} is gone, and ids and classes come from it. Put it back.")
    given = build_spec(workload or trained.workload, None, result.recipe.replace(**_PLAIN), 0, None, changes)
    if given.auto_batch:
        raise InputError("auto picks a batch size for training. Give --batch-size a number.")
    options = {name: trained.where_now(value, folder.path) for name, value in trained.options.items()}
    kept = {"data": data, "seed": trained.seed, "options": hidden("options", options) | given.options}
    if isinstance(workload, Workload):
        kept |= {"data": None, "options": given.options}
    return given.replace(**kept, hold_back=trained.hold_back, score="valid", init_from=str(folder.path))


@contextmanager
def _done(spec: RunSpec, target: Path, runner: Runner, label: str) -> Iterator[RunFolder]:
    """The run's own folder is temporary. What it makes becomes `target` only once it is whole."""
    require_alone(spec.kind)
    try:
        with closing(runner), making(target) as partial:
            if partial is None:
                raise InputError(f"{target} exists already. Choose another --out, or remove it.")
            (folder := RunFolder(partial.parent / "run")).path.mkdir()
            spec.replace(into=str(made := partial.with_suffix(target.suffix))).write(folder.spec)
            try:
                runner.run(folder, label)
            except RunError as error:
                raise type(error)(str(error).partition("\nThe stack is in")[0]) from error
            yield folder
            made.rename(partial)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose another --out.") from None
