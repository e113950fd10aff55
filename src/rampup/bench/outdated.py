"""Which of a sweep's finished attempts measured other work than its file now names."""

import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path

from rampup.bench.plan import Run, Workloads
from rampup.bench.results import Attempt, attempt_folder, attempts_of
from rampup.errors import InputError, RunError
from rampup.readers.cache import content_digest
from rampup.recipe import Recipe
from rampup.runs.identity import Identity, difference
from rampup.runs.modules import module_digests
from rampup.runs.spec import PLAINEST, RunSpec

_SCRIPT = re.compile(r"[\w./+-]+\.(?:py|sh|bash|pl|jl|lua|js|R|ya?ml|toml)\b|(?<=-m )[\w.]+")


def set_aside_outdated(
    out: Path, runs: list[Run], workloads: Workloads, same_code: bool, say: Callable[[str], None]
) -> None:
    """Moves such attempts to `earlier/`, so that they are made again and still kept."""
    identities: dict[str, Identity | None] = {}
    earlier = out / "earlier" / time.strftime("%Y%m%d-%H%M%S")
    for run in runs:
        for repeat, attempt in attempts_of(out, run).items():
            if change := _change(run, attempt, identities, workloads, same_code):
                say(f"{run.name}, repeat {repeat + 1}, is measured again, since {change}.")
                (earlier / run.name).mkdir(parents=True, exist_ok=True)
                places = (earlier / run.name / (f"{repeat + 1}" + "+" * taken) for taken in itertools.count())
                attempt_folder(out, run, repeat).rename(next(place for place in places if not place.exists()))


def command_identity(run: Run) -> Identity:
    """Of a foreign command: the scripts that it names, with the local modules that they import."""
    modules: dict[str, str] = {}
    command = "" if run.container else run.command or ""  # A container's scripts lie inside it.
    for name in _SCRIPT.findall(command):
        as_module = name.replace(".", "/")
        candidates = (Path(run.folder or ".", each) for each in (name, f"{as_module}.py", f"{as_module}/__main__.py"))
        if (path := next(filter(Path.is_file, candidates), None)) is None:
            continue
        digests = module_digests(path) if path.suffix == ".py" else {"": content_digest(path)}
        modules |= {module or path.name: digest for module, digest in digests.items()}
    return Identity(modules=modules)


def _change(
    run: Run, attempt: Attempt, identities: dict[str, Identity | None], workloads: Workloads, same_code: bool
) -> str | None:
    if attempt.identity == Identity():  # It failed before its work was known, or is of format 1.
        return None
    if not run.measuring:
        return difference(attempt.identity, command_identity(run), same_code)
    try:
        spec = workloads.spec_of(run)
    except InputError:
        return "its workload no longer loads"
    workload = spec.model_dump_json(include={"workload", "data", "options"})
    if workload not in identities:
        identities[workload] = _workload_identity(spec, workloads)
    if (now := identities[workload]) is None:
        return "its workload no longer loads"
    if isinstance(spec.recipe, dict) and (then := attempt.identity.declared_recipe):  # from a recipe file
        asked = {key: value for key, value in spec.recipe.items() if key not in spec.settings}
        if Recipe(**then.model_dump() | asked) != then:
            return "its recipe file has changed"
    return difference(attempt.identity.without_recipe(), now, same_code)


def _workload_identity(spec: RunSpec, workloads: Workloads) -> Identity | None:
    plain = RunSpec(workload=spec.workload, data=spec.data, options=spec.options, settings=PLAINEST)
    try:
        return workloads.describe(plain).identity
    except (InputError, RunError):
        return None
