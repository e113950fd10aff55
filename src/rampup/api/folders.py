"""A command's folder: where it is, and what is returned of it."""

import json
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike
from rampup.disk import expanded
from rampup.errors import InputError
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder, default_path
from rampup.runs.spec import RunSpec


def out_path(out: PathLike | None, spec: RunSpec, resume: bool = False) -> Path:
    if out is None and resume:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    return default_path(spec.workload, spec.kind) if out is None else expanded(out)


def as_dict(record: Stored, folder: RunFolder) -> dict[str, Any]:
    return {**json.loads(record.model_dump_json()), "out": str(folder.path)}
