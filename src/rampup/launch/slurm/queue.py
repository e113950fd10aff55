"""Talking to Slurm, and remembering which jobs rampup has submitted."""

import os
import re
import subprocess
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from platformdirs import user_state_path

from rampup.errors import InputError, RunError
from rampup.runs.files import Record, Stored
from rampup.runs.folder import RunFolder

_TIMEOUT_SECONDS = 120
_ENDED = {
    "COMPLETED",
    "FAILED",
    "CANCELLED",
    "TIMEOUT",
    "OUT_OF_MEMORY",
    "NODE_FAIL",
    "BOOT_FAIL",
    "DEADLINE",
    "PREEMPTED",
    "ENDED",
}
# What a surrounding job or launcher has set would pass for the new job's own settings.
_INHERITED = (
    "SLURM_",
    "SRUN_",
    "OMPI_COMM_",
    "PMI_",
    "PMIX_",
    "TORCHELASTIC_",
    "MASTER_ADDR",
    "MASTER_PORT",
    "RAMPUP_STEP_",
)
_RANK_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
_SITE_SETTINGS = ("SLURM_CONF", "SLURM_CLUSTERS", "SLURM_JWT", "SLURM_MPI_TYPE")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 1.0, 20  # between questions, which burden a shared controller


class Job(Stored):
    id: int
    name: str
    out: str
    nodes: int
    submitted: float

    @property
    def log(self) -> Path:
        return RunFolder(Path(self.out)).slurm / "output.log"


class State(Record):
    state: str
    detail: str = ""  # where it runs, or why it waits

    @property
    def ended(self) -> bool:
        return self.state in _ENDED


def slurm(*command: str, script: str | None = None) -> str:
    """What a Slurm command prints. Raises `InputError` with its complaint."""
    environment = {
        name: value
        for name, value in os.environ.items()
        if name.startswith(_SITE_SETTINGS) or not (name.startswith((*_INHERITED, "SQUEUE_")) or name in _RANK_VARIABLES)
    }
    if command[0] == "sbatch":  # These would win over the script's own lines.
        for name in ("ACCOUNT", "PARTITION", "TIMELIMIT", "JOB_NAME", "OUTPUT", "SIGNAL", "GRES"):
            option = {"TIMELIMIT": "time"}.get(name, name.lower().replace("_", "-"))
            if f"\n#SBATCH --{option}=" in (script or ""):
                environment.pop(f"SBATCH_{name}", None)
    try:
        done = subprocess.run(
            command, input=script or "", env=environment, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS
        )
    except (FileNotFoundError, PermissionError):  # The latter also if it is missing and PATH has a closed folder.
        raise InputError(
            f"{command[0]} is not on the PATH, or cannot be run. Run this on a login node of the cluster."
        ) from None
    except subprocess.TimeoutExpired:
        raise RunError(f"{command[0]} has not answered within {_TIMEOUT_SECONDS} s. Is Slurm up?") from None
    if done.returncode:
        raise InputError(f"Slurm refuses: {' '.join(done.stderr.split()) or command[0] + ' failed'}")
    return done.stdout


class Partition(NamedTuple):
    has_gpus: bool
    max_time: str | None
    cores_per_gpu: int | None = None  # on the kind of node that has fewest


def find_partition(name: str | None) -> Partition | None:
    """The default partition if none is named. None if Slurm cannot be asked."""
    try:
        rows = [
            line.split("|") for line in slurm("sinfo", "--noheader", "--format=%P|%G|%l|%c", "--exact").splitlines()
        ]
    except InputError:
        return None
    chosen = [row for row in rows if (row[0].rstrip("*") in name.split(",") if name else row[0].endswith("*"))]
    limits = {limit for _, _, limit, _ in chosen}  # Of several partitions that differ, any may take the job.
    limit = next((limit for limit in limits if limit[:1].isdecimal() and len(limits) == 1), None)
    shares = [int(cores) // gpus for _, gres, _, cores in chosen if (gpus := _gpus_in(gres))]
    return Partition(bool(shares), limit, min(shares, default=None))


def _gpus_in(gres: str) -> int:
    """Counts those of a node, from a list such as `gpu:a100:4(S:0-1),mps:100`."""
    return sum(map(int, re.findall(r"(?:^|,)gpu(?::[^:,(]+)?:(\d+)(?=[,(]|$)", gres)))


def _records() -> Path:
    return user_state_path("rampup") / "jobs"


def remember(job: Job) -> None:
    job.write(RunFolder(Path(job.out)).job)
    with suppress(OSError, RunError):  # The job is queued by now, whether or not it can be listed.
        _records().mkdir(parents=True, exist_ok=True)
        job.write(_records() / f"{job.id}-{int(job.submitted)}.json")


def remembered() -> list[Job]:
    """Oldest first."""
    jobs = []
    for path in _records().glob("*.json"):
        with suppress(InputError):
            jobs.append(Job.read(path))
    return sorted(jobs, key=lambda job: job.submitted)


def states(jobs: Sequence[Job]) -> list[State]:
    """The queue forgets a job minutes after its end. Then the script's own note says how it ended, or else sacct."""
    if not jobs:
        return []
    queued = {}
    for line in slurm("squeue", "--noheader", "--me", "--states=all", "--format=%i|%T|%R|%j").splitlines():
        if len(fields := line.split("|", 3)) == 4:
            queued[fields[0], fields[3]] = State(state=fields[1], detail=fields[2])
    return [queued.get((str(job.id), job.name)) or _past_state(job) for job in jobs]


def _past_state(job: Job) -> State:
    folder = RunFolder(Path(job.out)).slurm
    with suppress(OSError, ValueError, InputError):
        if Job.read(folder / "job.json") == job:
            return State(state="FAILED" if int((folder / "exit-status").read_text()) else "COMPLETED")
    with suppress(InputError, IndexError):
        accounted = slurm("sacct", "--noheader", "--allocations", "--parsable2", "--format=State", f"--jobs={job.id}")
        return State(state=accounted.split()[0])
    return State(state="ENDED", detail="cancelled, or out of time")


def follow(job: Job, show: Callable[[str], object], from_start: bool, stop: threading.Event | None = None) -> State:
    """Shows the log as it grows, through any requeues, until the job has ended or `stop` is set."""
    position = 0 if from_start or not job.log.exists() else job.log.stat().st_size
    pause, ask_at, stop = _FIRST_PAUSE_SECONDS, 0.0, stop or threading.Event()
    while True:
        if time.monotonic() >= ask_at:
            state, pause = states([job])[0], min(1.1 * pause, _LONGEST_PAUSE_SECONDS)
            ask_at = time.monotonic() + pause
        with suppress(OSError), job.log.open("rb") as log:
            log.seek(position)
            show(log.read().decode(errors="replace"))
            position = log.tell()
        if state.ended or stop.wait(0.5):
            return state
