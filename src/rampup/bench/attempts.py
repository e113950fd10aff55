"""One attempt at one run of a sweep, on this machine or as a Slurm job."""

import os
import shlex
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

import psutil

from rampup.bench.commands import BASH
from rampup.bench.file import SweepFile
from rampup.bench.outdated import command_identity
from rampup.bench.outputs import read_outcome
from rampup.bench.plan import Run, Workloads, digest
from rampup.bench.results import Attempt, attempt_folder
from rampup.errors import InputError, RunError
from rampup.launch.gpus import VISIBLE, Gpu, Meter, find_gpus
from rampup.launch.pool import Need
from rampup.launch.slurm import queue
from rampup.launch.slurm.submit import Submission, plan, submit
from rampup.launch.watched import run_watched
from rampup.readers.cache import cache_folders
from rampup.runs.folder import RunFolder
from rampup.runs.results import Machine
from rampup.secrets import hidden
from rampup.world import cpu_name, usable_cores

_JOBS_AT_ONCE = 8  # at one site. A guess.
_EXIT_STATUS = {"COMPLETED": 0, "TIMEOUT": None, "OUT_OF_MEMORY": 137}
_LEAST_GENERATION = {"TF32": 8, "BF16": 8, "AMP": 7, "FP16": 7}  # CUDA's compute capability: 7 Volta, 8 Ampere


class Task(NamedTuple):
    run: Run
    repeat: int
    need: Need


@dataclass
class Attempts:
    file: SweepFile
    home: Path  # the file's folder
    out: Path
    workloads: Workloads
    stop: threading.Event = field(default_factory=threading.Event)
    _prepared: dict[str, str | None] = field(default_factory=dict)  # by what was done, why it failed

    @cached_property
    def gpus(self) -> list[Gpu]:
        return find_gpus()

    def task(self, run: Run, repeat: int) -> Task:
        system = self.file.systems[run.system]
        if system.site:
            return Task(run, repeat, Need(f"jobs at {system.site}", range(_JOBS_AT_ONCE), 1))
        return Task(run, repeat, Need("core" if system.cpu or not self.gpus else "GPU", run.pool, run.devices))

    def prepare(self, run: Run) -> None:
        """Runs its shell lines and builds its image, once in a sweep, and before anything is timed."""
        for number, words in enumerate(_preparations(run), 1):
            key = digest(words)
            if key not in self._prepared:
                self._prepared[key] = self._prepare_step(number, words, self.out / "preparation" / f"{key}.log")
                if self._prepared[key]:
                    return

    def _prepare_step(self, number: int, words: list[str], log: Path) -> str | None:
        """Says why it failed, if it did. One that has succeeded in an earlier call is not run again."""
        log.parent.mkdir(exist_ok=True)
        done = log.with_suffix(".done")
        try:
            if (
                not done.exists()
                and run_watched(words, log, os.environ, stop=self.stop.is_set, folder=str(self.home)).status
            ):
                return f"Step {number} of its preparation failed. See {log}."
        except OSError as error:
            return f"{words[0]} cannot be started: {error.strerror}."
        done.touch()
        return None

    def attempt(self, task: Task, ids: list[int]) -> Attempt | None:
        """Makes one attempt and stores it. It is None if the sweep was stopped first."""
        folder, started = attempt_folder(self.out, task.run, task.repeat), time.time()
        on_site = task.need.kind.startswith("jobs")
        if not (on_site and RunFolder(folder).job.exists()):  # A job outlives the sweep, and is waited for.
            RunFolder(folder).remove_own_files()
            folder.mkdir(parents=True, exist_ok=True)
        known = {} if task.run.measuring else {"identity": command_identity(task.run)}
        unprepared = next(filter(None, (self._prepared.get(digest(words)) for words in _preparations(task.run))), None)
        try:
            if unprepared:
                raise RunError(unprepared)
            found = self._on_site(task.run, folder) if on_site else self._here(task, ids, folder)
        except (InputError, RunError, OSError) as error:
            found = Attempt(status="failed", message=str(error))
        if self.stop.is_set():
            return None
        times = {"started": started, "ended": time.time()}
        found = found.model_copy(update={"device_ids": [] if on_site else ids, **times, **known})
        found.write(folder / "attempt.json")
        return found

    def variables(self, run: Run) -> dict[str, str]:
        """What a foreign command gets, besides its devices. FP32 would otherwise be TF32 on newer GPUs."""
        found = {"NVIDIA_TF32_OVERRIDE": "0"} if run.capability == "FP32" else {}
        if not (wandb := self.file.wandb):
            return found
        if not wandb.active:
            return found | {"WANDB_MODE": "disabled"}
        key = wandb.key.get_secret_value() if wandb.key else os.environ.get("WANDB_API_KEY")
        hidden("wandb_api_key", key)  # From now on it is known as a secret, wherever it is printed.
        given = {
            "API_KEY": key,
            "PROJECT": wandb.project,
            "ENTITY": wandb.user,
            "MODE": wandb.mode or os.environ.get("WANDB_MODE"),
            "NAME": run.name,
            "TAGS": ",".join(tag[:64] for tag in (run.system, run.benchmark, run.capability, *wandb.additional_tags)),
        }
        return found | {f"WANDB_{name}": value for name, value in given.items() if value}

    def words(self, run: Run, ids: list[int], folder: Path) -> list[str]:
        if run.measuring:
            return [sys.executable, "-P", "-m", "rampup", "measure", str(folder)]
        if not run.container:
            return [*BASH, run.command or ""]
        labels = [self.gpus[each].label if each < len(self.gpus) else str(each) for each in ids]
        gpus = [] if self.file.systems[run.system].cpu else labels
        start = run.container.words(run.folder, gpus, _container_name(folder), self.variables(run))
        return [*start, *BASH, run.command or ""]

    def _on_site(self, run: Run, folder: Path) -> Attempt:
        """A job that an earlier call left in the folder is waited for, and not submitted again."""
        record = RunFolder(folder).job
        job = queue.Job.read(record) if record.exists() else self._submitted(run, folder)
        state = queue.follow(job, show=lambda text: None, from_start=False, stop=self.stop)
        return read_outcome(run, folder, job.log, _EXIT_STATUS.get(state.state, 1))[0]

    def _submitted(self, run: Run, folder: Path) -> queue.Job:
        system, variables = self.file.systems[run.system], self.variables(run)
        spec = self.workloads.spec_of(run) if run.measuring else None
        exports = [f"export {name}={shlex.quote(value)}; " for name, value in variables.items() if "KEY" not in name]
        script = f"{''.join(exports)}cd {shlex.quote(run.folder or '.')} || exit; {run.command}"
        asked = Submission(
            words=["measure", str(folder)] if spec else ["run", "--", *BASH, script],
            out=folder,
            site=system.site or "",
            name=run.name,
            nodes=run.nodes,
            devices=spec.ranks_per_node if spec else 1,
            gpus=0 if system.cpu else run.devices,
            time=f"{run.timeout_seconds:.0f}s" if run.timeout_seconds else None,
            account=system.account,
            partition=system.partition,
        )
        request, text = plan(asked, cache_folders(), say=lambda text: None)
        if spec:
            spec.write(RunFolder(folder).spec)
        return submit(request, text)

    def _here(self, task: Task, ids: list[int], folder: Path) -> Attempt:
        run, on_gpus = task.run, task.need.kind == "GPU"
        if reason := self._lacking(run, ids, on_gpus):
            return Attempt(status="unsupported", message=reason)
        if run.measuring:
            self.workloads.spec_of(run).write(RunFolder(folder).spec)
        cores = sorted(os.sched_getaffinity(os.getpid()))
        gpus = [self.gpus[each] for each in ids] if on_gpus else []
        meter = Meter(gpus)
        visible = {VISIBLE: ",".join(gpu.label for gpu in gpus)}
        if VISIBLE not in os.environ:  # The labels are then NVML's numbers.
            visible["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
        ended = run_watched(
            self.words(run, ids, folder),
            folder / "output.log",
            {**os.environ, **visible, **self.variables(run)},
            stop=self.stop.is_set,
            folder=None if run.container else run.folder,
            cores=[] if on_gpus or max(ids) >= len(cores) else [cores[each] for each in ids],
            timeout_seconds=run.timeout_seconds,
            clean_up=[run.container.engine, "rm", "--force", _container_name(folder)] if run.container else ["true"],
            sample=lambda processes: meter.sample(),
        )
        found, window = read_outcome(run, folder, folder / "output.log", ended.status)
        if found.status != "completed":
            return found
        metrics = dict(found.metrics)
        if not run.measuring:
            metrics["wall_seconds"] = ended.seconds
            if not run.container:
                metrics["peak_memory_bytes"] = ended.peak_memory_bytes
        metrics |= meter.between(*window or (time.time() - ended.seconds, time.time()))
        return found.model_copy(update={"metrics": metrics, "machine": found.machine or self._machine(ids, on_gpus)})

    def _lacking(self, run: Run, ids: list[int], on_gpus: bool) -> str | None:
        if run.nodes > 1:
            return f"{run.nodes} nodes need a system with a site."
        if (on_gpus or run.measuring) and max(ids) >= (present := len(self.gpus) if on_gpus else usable_cores()):
            return f"There is no {'GPU' if on_gpus else 'GPU, and no core'} {max(ids)}: this process may use {present}."
        gpus = [self.gpus[each] for each in ids] if on_gpus else []
        old = [gpu for gpu in gpus if gpu.generation < _LEAST_GENERATION.get(run.capability, 0)]
        if old or (run.capability == "TF32" and not on_gpus and run.measuring):
            return f"{old[0].name if old else 'A CPU'} lacks {run.capability}."
        return None

    def _machine(self, ids: list[int], on_gpus: bool) -> Machine:
        cpu = cpu_name()
        return Machine(
            device=self.gpus[ids[0]].name if on_gpus else cpu,
            gpus=len(self.gpus),
            cpu=cpu,
            cores=psutil.cpu_count() or 1,
            memory_bytes=psutil.virtual_memory().total,
            precisions=[],
            versions={"rampup": version("rampup")},
        )


def _preparations(run: Run) -> list[list[str]]:
    """Lists the commands that prepare a run. Its lines run where its command will: in its container, if it has one."""
    script, container = f"set -e\n{run.preparation}", run.container
    if container is None:
        return [[*BASH, script]] if run.preparation else []
    lines = [*container.words(run.folder, (), f"rampup-{digest(script)}"), *BASH, script]
    return list(filter(None, (container.build, lines if run.preparation else None)))


def _container_name(folder: Path) -> str:
    return f"rampup-{digest(str(folder))}"
