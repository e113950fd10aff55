"""From a file to its runs: active systems x active benchmarks x the product of the parameters x capabilities."""

import itertools
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import cache, cached_property
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any, cast

from rampup.bench.commands import PLACEHOLDER, filled
from rampup.bench.document import Document
from rampup.bench.file import Benchmark, SweepFile, System, Value, merged, param_key
from rampup.bench.standard import TEMPLATES, as_workload
from rampup.digests import short_digest
from rampup.disk import expanded
from rampup.durations import parse_duration
from rampup.errors import InputError, unknown
from rampup.launch.container import Container
from rampup.recipe import Recipe
from rampup.recipe.recipe import checked_settings
from rampup.runs.files import Record
from rampup.runs.results import Description
from rampup.runs.spec import RunSpec, split_reference
from rampup.secrets import hidden

MAX_RUNS = 20_000  # A guess at where a sweep is surely a mistake.

_PRECISIONS = {"FP32": "fp32", "TF32": "tf32", "AMP": "auto", "BF16": "bf16", "FP16": "fp16"}
_ENDS = {"target", "epochs", "max_steps"}
_GIVEN = ("NB_CUDA_DEVICES", "NVIDIA_VISIBLE_DEVICES", "SYSTEM_NAME", "BENCHMARK_NAME", "CAPABILITY")


class Measuring(Record):
    """How a rampup workload is measured."""

    workload: str
    data: str | None
    recipe: str
    changes: dict[str, Value]  # to the recipe, and the workload's options
    mode: str
    seconds: float

    @property
    def trains(self) -> bool:
        """Whether a whole training is timed, and not a few seconds of steps."""
        return not _ENDS.isdisjoint(self.changes)


class Case(Record):
    """What a run's plan and its row of results have in common."""

    name: str
    system: str
    benchmark: str
    capability: str
    params: dict[str, Value]
    varied: list[str]  # the parameters that have several values
    scaling: str
    notes: list[str] = []  # on what the file asks for and does not get


class Run(Case):
    name_in_format_1: str  # It depended on where the file lay.
    pool: list[int]  # the system's device ids
    devices: int  # of those, on each node
    nodes: int
    repeats: int
    timeout_seconds: float | None
    measuring: Measuring | None = None
    command: str | None = None  # for a shell
    folder: str | None = None  # in which that runs
    container: Container | None = None
    patterns: dict[str, str] = {}
    preparation: str = ""

    def as_stored_in(self, out: Path) -> "Run":
        """Under the name by which a sweep of format 1 has its attempts, if it has any."""
        is_stored = (out / "runs" / self.name_in_format_1).exists()
        return self.model_copy(update={"name": self.name_in_format_1}) if is_stored else self


@dataclass(frozen=True)
class Workloads:
    """How a sweep reaches workloads: through functions that the command hands it."""

    build_spec: Callable[..., RunSpec]
    command_line: Callable[..., str]
    describe: Callable[[RunSpec], Description]

    def spec_of(self, run: Run) -> RunSpec:
        assert run.measuring is not None
        how = run.measuring
        spec = self.build_spec(how.workload, how.data, how.recipe, 0, None, how.changes).replace(native=True)
        if how.trains:
            return spec.replace(score="valid")
        return spec.replace(kind="bench", mode=how.mode, max_seconds=how.seconds)


def plan_runs(document: Document, file: SweepFile, built_in: bool = False) -> list[Run]:
    """Lists a file's runs. With `built_in`, the standard templates are rampup's own even if the file defines them."""
    systems = {name: system for name, system in file.systems.items() if system.active}
    for name, system in systems.items():
        if len(set(system.devices_ids)) < len(system.devices_ids):
            raise document.error(("systems", name, "devices-ids"), "A device is listed twice. Keep one.")
    planners = [_Planner.of(document, file, name, built_in) for name, each in file.benchmarks.items() if each.active]
    pairs = [(planner, name, system) for name, system in systems.items() for planner in planners]
    if (count := sum(planner.count(system) for planner, _, system in pairs)) > MAX_RUNS:
        raise InputError(f"{document.path} has {count:,} runs, and the limit is {MAX_RUNS:,}. Shorten its lists.")
    if not (runs := [run for planner, name, system in pairs for run in planner.runs(name, system)]):
        raise InputError(f"{document.path} has no runs. It needs an active system, benchmark and capability that fit.")
    return runs


@dataclass(frozen=True)
class _Planner:
    document: Document
    file: SweepFile
    name: str
    benchmark: Benchmark
    notes: Sequence[str] = ()
    offered: Sequence[str] = tuple(_PRECISIONS)  # to a workload

    @classmethod
    def of(cls, document: Document, file: SweepFile, name: str, built_in: bool) -> "_Planner":
        benchmark, template = file.benchmarks[name], file.benchmarks[name].benchmark_template
        if template in file.benchmarks_template:
            benchmark = merged(file.benchmarks_template[template], benchmark)
        elif template is not None and template not in TEMPLATES:
            known = {*file.benchmarks_template, *TEMPLATES}
            raise document.error(("benchmarks", name, "benchmark-template"), unknown("template", template, known))
        planner = cls(document, file, name, benchmark)
        foreign = benchmark.docker or benchmark.executable or benchmark.command
        if template in TEMPLATES and not benchmark.workload and (built_in or not foreign):
            offered = tuple(planner._commands() if foreign else _PRECISIONS)
            planner = cls(document, file, name, *as_workload(benchmark, file, planner._beside), offered)
        planner._check()
        return planner

    def _error(self, problem: object, *keys: str) -> InputError:
        """Makes an error that points at the benchmark's own line for `keys`, or else at its template's."""
        own: Any = self.document.content["benchmarks"][self.name]
        for key in keys:
            own = own.get(key) if isinstance(own, dict) else None
        template = self.benchmark.benchmark_template
        top = ("benchmarks-template", template) if own is None and template else ("benchmarks", self.name)
        return self.document.error((*top, *keys), problem)

    def _commands(self) -> dict[str, tuple[str, tuple[str, ...]]]:
        """Gives the commands by capability, each with the keys under which it stands."""
        benchmark = self.benchmark
        if benchmark.command:
            return dict.fromkeys(_PRECISIONS, (benchmark.command, ("command",)))
        inner = benchmark.docker and benchmark.docker.executable
        executable, keys = (inner, ("docker", "executable")) if inner else (benchmark.executable, ("executable",))
        commands = executable.commands if executable else {}
        return {name: (text, (*keys, "commands", name)) for name, text in commands.items() if text}

    def _check(self) -> None:
        benchmark, commands = self.benchmark, self._commands()
        if bool(benchmark.workload) == bool(commands or benchmark.docker):
            raise self._error(f"{self.name} needs either a workload or commands, and not both.")
        if benchmark.command and (benchmark.executable or (benchmark.docker and benchmark.docker.executable)):
            raise self._error(f"{self.name} has both a command and an executable. Keep one.", "command")
        if benchmark.workload:
            self._check_names(benchmark.workload)
        self._check_placeholders()
        for name, values in benchmark.params.items():
            try:
                self._check_param(name, values)
            except InputError as error:
                raise self._error(error, "params", name) from None
        if benchmark.scaling == "weak" and "batch_size" not in map(param_key, benchmark.params):
            raise self._error("Weak scaling needs a batch-size among the params, for each device.", "scaling")
        if benchmark.runtime != "own" and benchmark.mode != "inference":
            raise self._error(f"{benchmark.runtime} runs only the forward pass. Add mode: inference.", "runtime")
        self._check_patterns()
        self._check_container()

    def _check_placeholders(self) -> None:
        names = [*self.benchmark.params, *_GIVEN]
        known = {name.replace("_", "-") for name in names}
        preparation = [(line, ("preparation",)) for line in self.benchmark.preparation]
        for text, keys in [*self._commands().values(), *preparation]:
            for name in PLACEHOLDER.findall(text):
                if name.replace("_", "-") not in known:
                    problem = f"{unknown('placeholder', name, names)} For plain braces, write {{ {name} }}."
                    raise self._error(problem, *keys)

    def _check_param(self, name: str, values: list[Any]) -> None:
        key, mode = param_key(name), self.benchmark.mode
        if len(set(map(repr, values))) < len(values):
            raise InputError(f"{name} lists a value twice. To repeat runs, set repeats.")
        if not self.benchmark.workload or key not in Recipe.model_fields:
            return
        if key == "precision":
            raise InputError("The precision comes from a system's compute-capabilities. Leave it out here.")
        if key in _ENDS and mode != "training":
            raise InputError(f"{name} ends a training, and the mode is {mode}. Leave one out.")
        for value in values:
            checked_settings({key: value})

    def _check_patterns(self) -> None:
        for name, pattern in self.benchmark.metrics.items():
            try:
                if re.compile(pattern).groups != 1:
                    raise re.error("it needs one group in parentheses, around the number")
            except re.error as error:
                raise self._error(f"The pattern is not valid: {error}.", "metrics", name) from None

    def _check_container(self) -> None:
        docker, data = self.benchmark.docker, self.file.data
        if docker is None:
            return
        for alias in docker.mounts:
            if not data.get(alias):
                problem = f"{alias} has no path." if alias in data else unknown("data alias", alias, data)
                raise self._error(problem, "docker", "mounts", alias)
        if not (docker.image or docker.path):
            raise self._error("A container needs an image, or a path to build one in.", "docker")

    def _check_names(self, workload: str) -> None:
        """A workload's options are known only once it is loaded, but a built-in one's never look like a recipe key."""
        file, recipe, registered = split_reference(workload)[0], self.benchmark.recipe, _registered()
        if not (Path(self._beside(str(file))).is_file() if file else workload in registered):
            problem = f"{file} does not exist." if file else unknown("workload", workload, registered)
            raise self._error(problem, "workload")
        if recipe not in ("prototype", "fast") and not Path(self._beside(recipe)).is_file():
            raise self._error(f"{unknown('recipe', recipe, ('prototype', 'fast'))} Or give a file.", "recipe")
        if file:
            return
        for name in self.benchmark.params:
            key = param_key(name)
            if key not in Recipe.model_fields and get_close_matches(key, Recipe.model_fields, cutoff=0.8):
                raise self._error(unknown("recipe key", key, Recipe.model_fields), "params", name)

    @cached_property
    def _texts(self) -> dict[str, dict[str, str]]:
        """By parameter and value, how the file wrote it, so that 3.10 and off reach a command as they are."""
        tops = [("benchmarks-template", self.benchmark.benchmark_template), ("benchmarks", self.name)]
        found: dict[str, dict[str, str]] = {}
        for name, values in self.benchmark.params.items():
            for top, spelling in itertools.product(tops, (name.replace("_", "-"), name.replace("-", "_"))):
                place, written = (*top, "params", spelling), cast(dict[Any, str], self.document.written)
                places = [place, *((*place, n) for n in range(len(values)))]
                if texts := [written[each] for each in places if each in written]:
                    pairs = zip(values, texts, strict=False)
                    found[name] = {repr(value): text for value, text in pairs if type(value) is not int}
        return found

    def _values(self, params: Mapping[str, Any], capability: str, system_name: str, system: System) -> dict[str, str]:
        ids = system.devices_ids
        given = dict(zip(_GIVEN, (len(ids), ",".join(map(str, ids)), system_name, self.name, capability), strict=True))
        named = {**params, **given}.items()
        return {name.replace("_", "-"): self._texts.get(name, {}).get(repr(value), str(value)) for name, value in named}

    def _capabilities(self, system: System) -> list[str]:
        offered = self.offered if self.benchmark.workload else self._commands()
        return [name for name, wanted in system.compute_capabilities.items() if wanted and name in offered]

    def count(self, system: System) -> int:
        return len(self._capabilities(system)) * math.prod(map(len, self.benchmark.params.values()))

    def _shared(self, system_name: str, system: System) -> dict[str, Any]:
        """Gives the members that all its runs on a system have in common."""
        benchmark = self.benchmark
        if system.site and benchmark.docker:
            problem = f"{system_name} is a Slurm site, which runs no Docker. Name the image in the site."
            raise self._error(problem, "docker")
        try:
            timeout = parse_duration(benchmark.timeout, "timeout") if benchmark.timeout else None
        except InputError as error:
            raise self._error(error, "timeout") from None
        varied = [name for name, values in benchmark.params.items() if len(values) > 1]
        is_brief = benchmark.workload and _ENDS.isdisjoint(map(param_key, benchmark.params))
        repeats = benchmark.repeats or (3 if is_brief else 1)
        place = {"system": system_name, "benchmark": self.name, "pool": system.devices_ids, "notes": self.notes}
        return {**place, "varied": varied, "scaling": benchmark.scaling, "timeout_seconds": timeout, "repeats": repeats}

    def runs(self, system_name: str, system: System) -> Iterator[Run]:
        """Yields its runs on a system, but for those that need more devices than the system has."""
        benchmark, capabilities = self.benchmark, self._capabilities(system)
        shared = self._shared(system_name, system)
        if not capabilities:
            return
        for values in itertools.product(*benchmark.params.values()):
            params = dict(zip(benchmark.params, values, strict=True))
            counts = {"devices": len(system.devices_ids), "nodes": 1}
            counts |= {name: int(params[name] or 1) for name in counts if name in params and benchmark.workload}
            if counts["devices"] > len(system.devices_ids):
                continue
            for capability in capabilities:
                texts = self._values(params, capability, system_name, system)
                how = self._measuring(params, capability, counts) or self._foreign(texts, capability)
                how["preparation"] = filled("\n".join(benchmark.preparation), texts)
                what = (system_name, system.devices_ids, system.cpu, system.site, self.name, capability, params, how)
                shown = hidden("params", params)
                settings = [f"{name}={shown[name]}" for name in shared["varied"]]
                label = "-".join([system_name, self.name, capability, *settings])
                label = re.sub(r"[^A-Za-z0-9=.-]+", "_", label).strip(".-")[:100]
                new_name, old_name = f"{label}-{digest(self._portable(what))}", f"{label}-{digest(what)}"
                own = {"name": new_name, "name_in_format_1": old_name, "capability": capability, "params": shown}
                yield Run.model_validate({**own, **shared, **counts, **how})

    def _portable(self, what: object) -> str:
        """A run's description without secrets, and with its paths as seen from the file's folder."""
        text, home = hidden("run", repr(what)), self.document.path.absolute().parent
        return re.sub(rf"(?<=['=]){re.escape(str(home))}(?=[/'])", ".", text)

    def _measuring(self, params: Mapping[str, Any], capability: str, counts: dict[str, int]) -> dict[str, Any] | None:
        benchmark = self.benchmark
        if not benchmark.workload:
            return None
        changes: dict[str, Any] = {param_key(name): value for name, value in params.items()} | counts
        changes["precision"] = _PRECISIONS[capability]
        if benchmark.scaling == "weak":
            changes["batch_size"] = int(changes["batch_size"]) * counts["devices"] * counts["nodes"]
        data = benchmark.data and (self.file.data.get(benchmark.data) or benchmark.data)
        is_path = data and (benchmark.data in self.file.data or "/" in data or Path(self._beside(data)).exists())
        is_file = split_reference(benchmark.workload)[0]
        measuring = {
            "workload": self._beside(benchmark.workload) if is_file else benchmark.workload,
            "data": self._beside(data) if data and is_path else data,
            "recipe": benchmark.recipe if benchmark.recipe in ("prototype", "fast") else self._beside(benchmark.recipe),
        }
        mode = benchmark.mode if benchmark.runtime == "own" else benchmark.runtime
        return {"measuring": measuring | {"changes": changes, "mode": mode, "seconds": benchmark.seconds}}

    def _foreign(self, values: Mapping[str, str], capability: str) -> dict[str, Any]:
        benchmark, docker = self.benchmark, self.benchmark.docker
        executable = (docker and docker.executable) or benchmark.executable
        folder = executable.path if executable else None
        how = {"command": filled(self._commands()[capability][0], values), "patterns": benchmark.metrics}
        if docker is None:
            return how | {"folder": self._beside(folder or ".")}
        build, image = [], docker.image
        if docker.path:
            context = self._beside(docker.path)
            dockerfile = str(Path(context, docker.dockerfile or "Dockerfile"))
            image = image or f"rampup-bench-{digest((context, dockerfile))}"
            build = [docker.engine, "build", f"--tag={image}", f"--file={dockerfile}", context]
        mounts = {inside: self._beside(self.file.data[alias] or "") for alias, inside in docker.mounts.items()}
        container = Container(engine=docker.engine, image=image or "", build=build, mounts=mounts)
        return how | {"folder": folder, "container": container}

    def _beside(self, path: str) -> str:
        """Paths count from the file's folder."""
        return str(self.document.path.absolute().parent / expanded(path))


@cache
def _registered() -> set[str]:
    return entry_points(group="rampup.workloads").names


def digest(what: object) -> str:
    """Gives a digest that is short enough for a name."""
    return short_digest(what, 5)
