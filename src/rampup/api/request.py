"""From a caller's arguments to a run spec, with every mistake that can be found without loading the workload."""

import ast
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic_core import PydanticSerializationError, to_jsonable_python

from rampup.api.data import locate
from rampup.disk import expanded
from rampup.errors import InputError, silenced
from rampup.recipe import Recipe
from rampup.recipe.file import is_format_1, read_settings
from rampup.recipe.recipe import SHARED_NAMES, checked_settings
from rampup.report.live import Display
from rampup.runs.folder import RunFolder
from rampup.runs.spec import OBJECT, RunSpec, split_reference
from rampup.secrets import hidden, redacted, shell_line
from rampup.wording import setting
from rampup.workload import Workload
from rampup.world import World

PathLike = str | Path


def build_spec(
    workload: Workload | PathLike,
    data: PathLike | None,
    recipe: Recipe | PathLike,
    seed: int,
    init_from: PathLike | None,
    changes: Mapping[str, Any],
    same_code: bool = False,
) -> RunSpec:
    """Of `changes`, recipe keys go to the recipe and all others to the workload's function."""
    require_seed(seed)
    if auto_batch := changes.get("batch_size") == "auto":
        changes = {key: value for key, value in changes.items() if key != "batch_size"}
    name = _workload_name(workload)
    settings = checked_settings({key: value for key, value in changes.items() if _is_setting(key, value, name)})
    try:
        options = to_jsonable_python({key: value for key, value in changes.items() if key not in settings})
    except PydanticSerializationError as error:
        raise InputError(f"A workload's options must be numbers, text or paths. {error}") from None
    if init_from is not None and not RunFolder(Path(init_from)).model.is_file():
        raise InputError(f"--init-from {init_from} has no model.safetensors. Give the folder of a finished run.")
    chosen = _recipe_choice(recipe)
    return RunSpec(
        workload=name,
        data=None if data is None else locate(data, Display(quiet=World.launched().rank > 0)),
        options=hidden("options", options),
        recipe=chosen,
        as_declared=isinstance(recipe, Recipe) or (isinstance(chosen, dict) and is_format_1(Path(recipe))),
        same_code=same_code,
        settings=settings,
        auto_batch=auto_batch,
        seed=seed,
        init_from=None if init_from is None else _existing(init_from, "--init-from"),
    )


def require_seed(seed: int) -> None:
    if not isinstance(seed, int) or not 0 <= seed < 2**31:
        raise InputError(f"seed={seed!r} must be a whole number from 0 to {2**31 - 1}.")


def _is_setting(key: str, value: Any, workload: str) -> bool:
    """Many models have a switch named `batch_norm`. Yes or no is for the model, and synced or local for the recipe."""
    is_switch = key == "batch_norm" and str(value).lower() in ("true", "false", "yes", "no", "on", "off", "0", "1")
    is_parameter = key in SHARED_NAMES and key in _parameters_of(workload)
    return key in Recipe.model_fields and not (is_switch or is_parameter)


def _parameters_of(workload: str) -> list[str]:
    """Reads them from the workload's file, which only a rank may run. A fault in the file is for that rank to name."""
    file, name = split_reference(workload)
    with suppress(OSError, SyntaxError, ValueError):
        for statement in ast.parse(file.read_bytes()).body if file else ():
            if isinstance(statement, ast.FunctionDef) and statement.name == name:
                return [each.arg for each in (*statement.args.args, *statement.args.kwonlyargs)]
    return []


def _workload_name(workload: Workload | PathLike) -> str:
    if isinstance(workload, Workload):
        return OBJECT
    if not isinstance(workload, str | Path):
        raise InputError(f"The workload is a {type(workload).__name__}. Give a Workload, a name or 'file.py[:name]'.")
    file, name = split_reference(str(workload))
    if file is None:
        return name
    return _existing(file, "The workload file") + ("" if name == "workload" else f":{name}")


def _recipe_choice(recipe: Recipe | PathLike) -> Any:
    if isinstance(recipe, Recipe):
        return recipe.model_dump(mode="json")
    return recipe if recipe in ("prototype", "fast") else read_settings(Path(recipe))


def _existing(path: PathLike, what: str) -> str:
    found = expanded(path)
    if not str(path) or not found.exists():
        raise InputError(f"{what} {str(path)!r} does not exist (looked from {Path.cwd()}). Check the path.")
    return str(found.absolute())


def require_alone(what: str) -> None:
    if (world := World.launched()).size > 1:
        error = InputError(f"{what} starts its own ranks. Run it once, and not through {world.launcher}.")
        raise silenced(error) if world.rank else error


def command_line(verb: str, workload: object, flags: Mapping[str, Any], changes: Mapping[str, Any]) -> str:
    """The command that repeats a call; for a `Workload` object, the call itself."""
    given = {name: value for name, value in flags.items() if value is not None and value is not False and value != []}
    if isinstance(workload, Workload):
        arguments = [f"{name}={value!r}" for name, value in {**given, **changes}.items()]
        return redacted(f"rampup.{verb}({', '.join(['workload', *arguments])})")
    words = ["rampup", verb, str(workload)]
    if isinstance(given.get("recipe"), Recipe):
        settings = given.pop("recipe").model_dump(exclude={"devices", "nodes", "target", "command_choices"})
        changes = settings | dict(changes)
    for name, value in given.items():
        for each in value if isinstance(value, list) else [value]:
            words += [f"--{name.replace('_', '-')}", *([] if each is True else [str(each)])]
    for name, value in changes.items():
        words += ["--set", f"{name}={value if isinstance(value, str | Path) else setting(value)}"]
    return shell_line(words)
