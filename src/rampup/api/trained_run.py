"""What `predict` and `export` share: the spec that opens a finished run, and an output that is whole or absent."""

from contextlib import closing
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike, build_spec, require_alone
from rampup.api.runner import Runner
from rampup.buckets import address_of
from rampup.disk import expanded, making
from rampup.errors import InputError, RunError
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.runs.results import Result
from rampup.runs.spec import OBJECT, PLAINEST, RunSpec, split_reference
from rampup.runs.tables import files_beside
from rampup.secrets import hidden
from rampup.workload import Workload


def spec_for_trained(run: PathLike, workload: Workload | PathLike | None, changes: dict[str, Any]) -> RunSpec:
    folder = RunFolder(expanded(run).absolute())
    if folder.outcome.exists():
        raise InputError(f"{run} holds a search. First train with its recipe: --recipe {Path(run, 'recipe.yaml')}.")
    if not folder.model.is_file():
        raise InputError(f"{run} has no model.safetensors. Give the folder of a finished `rampup train`.")
    trained, result = RunSpec.read(folder.spec), Result.read(folder.result)
    if trained.kind != "train" or result.recipe is None:
        raise InputError(f"{run} holds a run of `rampup {trained.kind}`. Give the folder of a finished `rampup train`.")
    workload = workload or _where_now(trained, folder)
    data = trained.where_now(trained.data, folder.path)
    if data and not address_of(data) and not Path(data).exists() and not set(data) & set("*?["):
        raise InputError(f"The run's data {trained.data} is gone, and ids and classes come from it. Put it back.")
    given = build_spec(workload, None, result.recipe.replace(**PLAINEST), 0, None, changes)
    if given.auto_batch:
        raise InputError("auto picks a batch size for training. Give --batch-size a number.")
    options = {name: trained.where_now(value, folder.path) for name, value in trained.options.items()}
    kept = {
        "data": data,
        "seed": trained.seed,
        "options": trained.lasting_options | hidden("options", options) | given.options,
    }
    if isinstance(workload, Workload):
        kept |= {"data": None, "options": given.options}
    return given.replace(**kept, hold_back=trained.hold_back, score="valid", init_from=str(folder.path))


def _where_now(trained: RunSpec, folder: RunFolder) -> str:
    """Finds the workload of a run, which may have moved."""
    file, name = split_reference(trained.workload)
    if file is None and trained.workload != OBJECT:
        return name
    found = Path(trained.where_now(str(file), folder.path))
    if file and found.is_file():
        return f"{found}:{name}"
    lost = f"{file} is gone" if file else "The run was trained from a Workload object"
    raise InputError(f"{lost}. Say where the workload is with --workload file.py[:name], or workload= in Python.")


def make_output(spec: RunSpec, target: Path, runner: Runner, label: str, kind: type[Stored]) -> dict[str, Any]:
    """Returns the run's result. Its folder is temporary, and what it makes becomes `target` only once it is whole."""
    require_alone(spec.kind)
    try:
        with closing(runner), making(target) as partial:
            if partial is None:
                raise InputError(f"{target} exists already. Choose another --out, or remove it.")
            if spec.kind == "predict" and files_beside(target).exists():
                raise InputError(f"{files_beside(target)} exists already. Choose another --out, or remove it.")
            folder, made = RunFolder(partial.parent / "run"), partial.parent / "made" / target.name
            folder.path.mkdir()
            made.parent.mkdir()
            spec.replace(into=str(made)).write(folder.spec)
            try:
                runner.run(folder, label)
            except RunError as error:
                raise type(error)(str(error).partition("\nThe stack is in")[0]) from error
            result = kind.read(folder.result)
            if files_beside(made).exists():
                files_beside(made).rename(files_beside(target))
            made.rename(partial)
    except OSError as error:
        raise InputError(f"Cannot write {target}: {error.strerror}. Choose another --out.") from None
    return {"status": "completed", **result.model_dump(), "out": str(target)}
