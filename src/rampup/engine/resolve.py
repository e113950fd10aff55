"""From the words on the command line to a `Workload` and a `Recipe`."""

import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from rampup.buckets import address_of
from rampup.errors import InputError, unknown
from rampup.extras import require_extras
from rampup.faults.exceptions import blaming_the_workload
from rampup.readers.copies import on_disk
from rampup.recipe import Recipe
from rampup.recipe.recipe import SHARED_NAMES
from rampup.runs.modules import is_local
from rampup.runs.spec import RunSpec, split_reference
from rampup.secrets import revealed
from rampup.workload import Workload

_MODULE_NAME = "rampup_workload_file"


@dataclass(frozen=True)
class Loaded:
    """A workload, and what it was made from."""

    workload: Workload
    file: Path | None  # None for an object, and for a workload that is built in
    modules: dict[str, Path]  # the local ones that loading it imported
    arguments: dict[str, Any]  # of its function
    defaults: dict[str, Any]


def load_workload(spec: RunSpec, given: Workload | None = None) -> Loaded:
    """The spec's workload. A function is called with the data path and the options."""
    options = _with_secrets(spec.options) | ({"data": spec.data} if spec.data else {})
    imported_before = set(sys.modules)
    arguments, defaults = {}, {}
    with blaming_the_workload("The workload cannot be loaded."):
        found, file = (given, None) if given else _find(spec.workload)
        if callable(found):
            parameters = inspect.signature(found).parameters.values()
            defaults = {each.name: each.default for each in parameters if each.default is not each.empty}
            _require_one_meaning(spec, [each.name for each in parameters])
            if spec.data and not (given or file):  # The built-in workloads prepare their data on this machine.
                options["data"] = on_disk(spec.data)
            arguments = _arguments(found, options, spec.workload)
            found = found(**arguments)
        elif options and isinstance(found, Workload):
            if "data" in options:
                raise InputError("This workload has its data already. To use --data, write `def workload(data): ...`.")
            raise unknown("option", next(iter(options)), Recipe.model_fields)
    if not isinstance(found, Workload):
        raise InputError(f"{spec.workload} gives a {type(found).__name__}. It must give a rampup.Workload.")
    modules = _modules_beside(file, sys.modules.keys() - imported_before) if file else {}
    return Loaded(found, file, modules, arguments, defaults)


def _require_one_meaning(spec: RunSpec, parameters: list[str]) -> None:
    """The command saw the parameters only if the file defines the function itself."""
    for name in SHARED_NAMES:
        if name in spec.settings and name in parameters:
            raise InputError(
                f"{name} is both a recipe key and a parameter of the workload. For the recipe's, use a recipe file. "
                "For the workload's, rename the parameter, or define the function in the file that you name."
            )


def _with_secrets(options: dict[str, Any]) -> dict[str, Any]:
    try:
        return dict(revealed(options))
    except KeyError as error:
        raise InputError(f"An option is a secret, which is never stored. Put it in the variable {error}.") from None


def _modules_beside(file: Path, names: Iterable[str]) -> dict[str, Path]:
    """Those of the named modules that lie in the file's folder or below."""
    found = {}
    for name in names:
        path = Path(str(getattr(sys.modules[name], "__dict__", {}).get("__file__")))
        if path.suffix == ".py" and path != file and path.is_relative_to(file.parent) and is_local(path):
            found[name] = path
    return found


def choose_recipe(spec: RunSpec, workload: Workload) -> Recipe:
    if isinstance(spec.recipe, dict):
        base = workload.recipe.replace(**spec.recipe)
    elif spec.recipe == "prototype":
        base = workload.recipe
    elif workload.fast is None:
        raise InputError("This workload has no 'fast' recipe. `rampup scale` finds one and writes it as recipe.yaml.")
    else:
        base = workload.fast
    return base.replace(**spec.kept | spec.settings)


def _find(reference: str) -> tuple[Any, Path | None]:
    """The workload or its function, and its file unless it is built in."""
    file, name = split_reference(reference)
    if file:
        return _from_file(file, name), file
    registered = entry_points(group="rampup.workloads")
    if name not in registered.names:
        own = f"{name}.py" if Path(f"{name}.py").is_file() else "file.py[:name]"
        raise InputError(f"{unknown('workload', name, registered.names)} Or give your own as {own}.")
    require_extras(registered[name].extras, name)
    found, module = registered[name].load(), registered[name].module
    own_file = None if module.startswith("rampup.") else sys.modules[module].__file__
    return found, Path(own_file) if own_file else None


def _from_file(path: Path, attribute: str) -> Any:
    module_spec = importlib.util.spec_from_file_location(_MODULE_NAME, path)
    assert module_spec is not None
    assert module_spec.loader is not None
    module = sys.modules[_MODULE_NAME] = importlib.util.module_from_spec(module_spec)
    sys.path.insert(0, str(path.parent))  # Its neighbours are importable, as under `python file.py`.
    module_spec.loader.exec_module(module)
    if not hasattr(module, attribute):
        others = [name for name, value in vars(module).items() if isinstance(value, Workload)]
        fix = f"Try {path.name}:{others[0]}." if others else f"Add `{attribute} = rampup.Workload(...)`."
        raise InputError(f"{path} defines no {attribute!r}. {fix}")
    return getattr(module, attribute)


def _arguments(function: Callable[..., Any], options: dict[str, Any], label: str) -> dict[str, Any]:
    """The options as the types that the function's annotations, or else its defaults, call for."""
    signature = inspect.signature(function, eval_str=True).parameters.values()
    parameters = {each.name: each for each in signature if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature)
    for name in options:
        if name not in parameters and not takes_any:
            if name == "data":
                raise InputError(f"{label} takes no --data. Give its function a parameter named `data`.")
            raise unknown("option", name, {*parameters, *Recipe.model_fields} - {"data"})
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise InputError(f"{label} needs {'--data PATH' if name == 'data' else f'--set {name}=VALUE'}.")
    return {name: _convert(parameters[name], value) if name in parameters else value for name, value in options.items()}


def _convert(parameter: inspect.Parameter, value: Any) -> Any:
    kind = parameter.annotation
    if kind is parameter.empty:
        if not isinstance(parameter.default, bool | int | float | Path):
            return value
        kind = type(parameter.default)
    try:
        converted = TypeAdapter(kind).validate_python(value)
        return (isinstance(converted, Path) and address_of(value)) or converted
    except ValidationError as error:
        raise InputError(f"{parameter.name}={value!r} is not valid. {error.errors()[0]['msg']}.") from None
    except PydanticUserError:
        return value
