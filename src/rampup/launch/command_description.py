"""What can be known of a user's command without running it."""

import hashlib
import os
import platform
from collections.abc import Iterator
from importlib.metadata import version
from itertools import pairwise
from pathlib import Path

import psutil

from rampup.launch.gpus import find_gpus
from rampup.runs.command import Command
from rampup.runs.identity import Identity, Options
from rampup.runs.modules import module_digests
from rampup.runs.results import Description, Machine
from rampup.runs.spec import RunSpec
from rampup.secrets import shell_line
from rampup.world import cpu_name, usable_cores

_SCRIPTS = (".py", ".sh", ".jl", ".R", ".lua", ".js")
_CONFIGURATION = (".yaml", ".yml", ".toml", ".json", ".ini", ".cfg", ".gin")


def describe_command(spec: RunSpec) -> Description:
    assert spec.command is not None
    command, prototype = spec.command, spec.command.prototype.replace(**spec.settings)
    return Description(
        identity=identity_of(command, with_configuration=True).model_copy(update={"seed": spec.seed}),
        command=command,
        recipe=prototype,
        rows={"train": command.rows, "valid": 0},
        steps=round(prototype.epochs * command.rows / prototype.batch_size),
        parameters=0,
        quality_measure="score",
        direction=-1 if command.lower_is_better else 1,
        margin="1%",
        data_label=None,
        fingerprint="",
        own_schedule=True,
        tunable=[],
        decodes_rows=False,
        untrained=[],
        machine=_machine(),
    )


def identity_of(command: Command, with_configuration: bool) -> Identity:
    """Goes by the words, the patterns and the scripts that the words name.

    A script may well write to a file such as `metrics.json`, so those are compared on a resume and not after each run.
    """
    given = {"command": shell_line(command.words), "valid": command.valid, "test": command.test}
    files = list(_named_files(command.words))
    modules: dict[str, str] = {}
    for file in files:
        if file.suffix == ".py":
            modules |= {name or file.name: digest for name, digest in module_digests(file.absolute()).items()}
        elif file.suffix in _SCRIPTS or (file == Path(command.words[0]) and not file.is_absolute()):
            modules[file.name] = _digest(file)
    configuration = {file.name: _digest(file) for file in files if with_configuration and file.suffix in _CONFIGURATION}
    return Identity(
        options=Options(given=given | {"lower_is_better": command.lower_is_better}),
        modules=modules,
        configuration=configuration,
    )


def _named_files(words: list[str]) -> Iterator[Path]:
    for before, word in pairwise(["", *words]):
        module = word.replace(".", "/")
        names = [f"{module}.py", f"{module}/__main__.py"] if before == "-m" else [word, word.partition("=")[2]]
        yield from (Path(name) for name in names if os.path.isfile(name))  # noqa: PTH113


def _digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()[:16]


def _machine() -> Machine:
    gpus = find_gpus()
    return Machine(
        device=gpus[0].name if gpus else cpu_name(),
        gpus=len(gpus),
        cpu=cpu_name(),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        precisions=[],
        versions={"rampup": version("rampup"), "python": platform.python_version()},
    )
