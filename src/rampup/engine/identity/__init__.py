"""Takes the identity of the work that a rank was given."""

import hashlib
import os
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python
from torch.utils._pytree import tree_map_only

from rampup.buckets import Address
from rampup.digests import digest
from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.identity.configuration import Opened, configuration_digests
from rampup.engine.identity.content import data_digests
from rampup.engine.identity.functions import functions_digest
from rampup.engine.resolve import Loaded
from rampup.readers.cache import content_digest
from rampup.runs.folder import RunFolder
from rampup.runs.identity import Identity, NamedFile, Options
from rampup.runs.modules import module_digests
from rampup.runs.spec import OBJECT, split_reference
from rampup.secrets import REFERENCE, hidden


def identity_as_loaded(run: RunContext, loaded: Loaded, opened: Opened) -> Identity:
    """The parts that need no model. It reads all the data once."""
    spec = run.spec
    file, name = split_reference(spec.workload)
    modules = module_digests(loaded.file, loaded.modules) if loaded.file else {}
    modules[""] = f"{name} {modules.get('', '')}".strip()
    digests = data_digests(run)
    is_built_in = spec.workload != OBJECT and loaded.file is None
    return Identity(
        modules=None if spec.workload == OBJECT else modules,
        functions=None if is_built_in else functions_digest(run.workload),
        options=None if spec.workload == OBJECT else _options(loaded.arguments, loaded.defaults),
        data=digests["data"],
        folders=digests["folders"],
        configuration=configuration_digests(opened, loaded.file) if loaded.file else None,
        initial_weights=content_digest(RunFolder(Path(spec.init_from)).model) if spec.init_from else "",
        file_bytes=hashlib.sha256(file.read_bytes()).hexdigest() if file else None,
    )


def identity_of(run: RunContext, backend: Backend) -> Identity:
    """The whole of it, once the model and its optimizer are built."""
    built = backend.describe()
    shapes = sorted((name, tuple(shape)) for name, shape in built.shapes.items())
    parts = {
        "shapes": digest(shapes, 16),
        "recipe": built.recipe,
        "seed": run.spec.seed,
        "declared_recipe": run.recipe,
        "data_sample": run.fingerprint(),
    }
    return run.identity.model_copy(update=parts)


def _options(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> Options:
    given, usual, files = {}, {}, {}
    for name, value in {**defaults, **arguments}.items():
        if name == "data":  # It goes by the rows that come of it.
            continue
        if _is_path(value):
            path = Path(value)
            file_name = "" if value == defaults.get(name) else path.name  # A default may be the project's own folder.
            content = content_digest(path) if os.path.isfile(path) else None  # noqa: PTH113
            files[name] = NamedFile(name=file_name, content=content)
        elif name in defaults and (name not in arguments or _stored(name, value) == _stored(name, defaults[name])):
            usual[name] = _stored(name, value)
        else:
            given[name] = _stored(name, value)
    return Options(given=given, defaults=usual, files=files)


def _is_path(value: Any) -> bool:
    if not isinstance(value, str):
        return isinstance(value, Path) and not isinstance(value, Address)
    path = Path(value)
    is_path_like = bool(path.suffix) or len(path.parts) > 1
    return path.is_absolute() or (is_path_like and os.path.exists(value))  # noqa: PTH110


def _stored(name: str, value: Any) -> Any:
    """As JSON. A secret may be renewed, so all are alike."""
    plain = to_jsonable_python(value, fallback=lambda other: type(other).__name__, inf_nan_mode="strings")
    return tree_map_only(str, partial(REFERENCE.sub, "***"), hidden(name, plain))
