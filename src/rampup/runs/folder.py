"""The folder of one run."""

import errno
import fcntl
import itertools
import json
import os
import re
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from rampup.disk import expanded
from rampup.errors import InputError
from rampup.runs.files import Stored, write_text, writing
from rampup.runs.results import Result
from rampup.runs.spec import RunSpec

_EVENT_FORMAT = 1
_LOCK = ".lock"
_NOT_OF_THE_RUN = (_LOCK, "slurm")

# rampup deletes a file only if it has one of these names. Any other is the user's.
_OF_AN_ATTEMPT = re.compile(
    r"rank-\d+\.(beat\.json|failure\.json|stack\.txt|fault\.txt)|\..+\.\d+\.partial|\.trouble|failure\.json|requeue"
)
_OF_A_RUN = re.compile(
    r"(spec|result|batch|workload|finished|attempt|trace)\.json|metrics\.jsonl|model\.safetensors|(rank-\d+|output)\.log"
    r"|\.lock|\.tracking-id"
)
_OF_A_JOB = re.compile(r"job\.(json|sbatch)|exit-status|output\.log")
_CHECKPOINT = re.compile(r"step-\d+-[0-9a-f]{8}\.(safetensors|damaged)|\.+unnamed(\.\d+\.partial)?")
_SHARDS = re.compile(r"(step-\d+-[0-9a-f]{8}|\.unnamed)\.shards")
_SHARD = re.compile(r"\.?rank-\d+\.safetensors(\.\d+\.partial)?")


@dataclass(frozen=True)
class _Entry:
    """A member of `RunFolder` that gives the path of this name in it."""

    name: str

    def __get__(self, folder: "RunFolder", owner: type) -> Path:
        return folder.path / self.name


@dataclass(frozen=True)
class RunFolder:
    path: Path

    spec = _Entry("spec.json")
    result = _Entry("result.json")
    outcome = _Entry("scale.json")  # what `scale` writes in place of a result
    model = _Entry("model.safetensors")
    events = _Entry("metrics.jsonl")
    output = _Entry("output.log")  # of a user's command
    timeline = _Entry("trace.json")  # of a profile, for Perfetto
    periods_plot = _Entry("periods.png")
    tracking_id = _Entry(".tracking-id")  # under which trackers and its mirror know the run
    batch_choice = _Entry("batch.json")
    checkpoints = _Entry("checkpoints")
    slurm = _Entry("slurm")  # what `submit` and the batch script write
    job = _Entry("slurm/job.json")
    requeue = _Entry("requeue")  # left by a run that a scheduler stopped, for the batch script to act on
    trouble = _Entry(".trouble")  # exists as soon as any rank has failed
    cause = _Entry("failure.json")

    def lasting_id(self) -> str:
        """Is made once for a run, so that a resume or a requeue goes on under the same one."""
        if not self.tracking_id.exists():
            write_text(self.tracking_id, uuid.uuid4().hex)
        return self.tracking_id.read_text()

    def saved_checkpoints(self) -> list[Path]:
        """Oldest first."""
        return [path for path in _named(self.checkpoints, _CHECKPOINT) if path.suffix == ".safetensors"]

    def remove_checkpoints(self) -> None:
        for shards in _named(self.checkpoints, _SHARDS):
            _remove(shards, _SHARD)
        _remove(self.checkpoints, _CHECKPOINT)

    def remove_stray_shards(self) -> None:
        """Removes the shards of checkpoints that are gone, or were never finished."""
        wanted = {shards_of(path) for path in _named(self.checkpoints, _CHECKPOINT) if path.name.startswith("step")}
        for shards in set(_named(self.checkpoints, _SHARDS)) - wanted:
            _remove(shards, _SHARD)

    def remove_own_files(self) -> None:
        """Removes what a run writes, and the folder too if that leaves it empty."""
        self.remove_checkpoints()
        _remove(self.slurm, _OF_A_JOB)
        _remove(self.path, _OF_AN_ATTEMPT, _OF_A_RUN)

    def inner_runs(self) -> list["RunFolder"]:
        """The trials of a search, or the two sides of a check."""
        folders = [*self.path.glob("trials/*"), self.path / "one", self.path / "many"]
        return [RunFolder(path) for path in folders if RunFolder(path).spec.exists()]

    def log(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.log"

    def stack(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.stack.txt"

    def failure(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.failure.json"

    def beat(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.beat.json"

    def fault(self, rank: int) -> Path:
        return self.path / f"rank-{rank}.fault.txt"

    def returned(self, record: Stored) -> dict[str, Any]:
        """Gives one of its records as a command returns it: the file's content, and the folder as "out"."""
        return {**json.loads(record.model_dump_json()), "out": str(self.path)}

    def clear_ranks(self) -> None:
        """Removes what an earlier attempt said about how it ended. Its logs stay."""
        with writing(self.path):
            for path in _named(self.path, _OF_AN_ATTEMPT):
                path.unlink(missing_ok=True)
            if self.events.exists():  # A kill or a full disk may have left half a line.
                os.truncate(self.events, self.events.read_bytes().rfind(b"\n") + 1)

    def record(self, event: str, **values: Any) -> None:
        """Appends one line to `metrics.jsonl`."""
        line = json.dumps({"format": _EVENT_FORMAT, "event": event, **to_jsonable_python(values, inf_nan_mode="null")})
        with writing(self.events), self.events.open("a", encoding="utf-8") as events:
            events.write(line + "\n")


def shards_of(checkpoint: Path) -> Path:
    """The folder with the ranks' slices, if the checkpoint has any."""
    return checkpoint.with_suffix(".shards")


def _named(folder: Path, *patterns: re.Pattern[str]) -> list[Path]:
    return sorted(path for path in folder.glob("*") if any(each.fullmatch(path.name) for each in patterns))


def _remove(folder: Path, *patterns: re.Pattern[str]) -> None:
    for path in _named(folder, *patterns):
        with suppress(OSError):
            path.unlink()
    with suppress(OSError):
        folder.rmdir()


def default_path(workload: str, kind: str, label: str | None = None) -> Path:
    """A folder under `runs/`, named after the workload and the `label`. Without one it is new and has the time."""
    name = Path(workload).stem.strip("<>").replace(" ", "-").lower()
    if label:
        return Path("runs", f"{name}-{kind}-{label}")
    # The process id parts two commands that start together, before either has made its folder.
    stem = f"{name}-{kind}-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}"
    paths = (Path("runs", f"{stem}-{n}" if n > 1 else stem) for n in itertools.count(1))
    return next(path for path in paths if not path.exists())


def out_path(out: str | Path | None, workload: str, kind: str, resume: bool = False) -> Path:
    """The folder that `--out` names, or else a new one."""
    if out is None and resume:
        raise InputError("--resume needs --out, the folder of the run to continue.")
    if "://" in str(out):
        raise InputError("--out must be a folder on a disk. To keep a training in a bucket too, use --mirror-to.")
    return default_path(workload, kind) if out is None else expanded(out)


@contextmanager
def claim(path: Path, spec: RunSpec, resume: bool = False) -> Iterator[RunFolder]:
    """The folder at `path`, with `spec` in it, for this process alone. It never overwrites another run.

    Bad input that is found before there is anything to keep leaves the folder as it was, so the corrected command
    can use the same `--out`.
    """
    folder = RunFolder(path.absolute())
    made = [parent for parent in (folder.path, *folder.path.parents) if not parent.exists()]
    with locked(folder.path):
        earlier = require_free(folder, spec, resume)
        stored = folder.spec.read_bytes() if earlier else None
        (spec.continuing(earlier) if earlier else spec).placed_in(folder.path).write(folder.spec)
        try:
            yield folder
        except InputError:
            if stored:
                write_text(folder.spec, stored.decode())
            elif not _holds_work(folder):
                _take_back(folder, made)
            raise


def require_free(folder: RunFolder, spec: RunSpec | None, resume: bool) -> RunSpec | None:
    """Raises unless a run of `spec`, or a job with none, may use the folder. Returns the spec that it continues.

    Whether it is the same work is found out once the workload is loaded, from the identity that the folder holds.
    """
    if folder.path.is_file():
        raise InputError(f"{folder.path} is a file. Choose a new or empty folder for --out.")
    earlier = RunSpec.read_if_sound(folder.spec) if spec else None
    has_identity = bool(folder.saved_checkpoints()) or (folder.path / "workload.json").exists()
    if spec and resume and earlier is None and has_identity:
        return None  # The spec is lost, but not the work.
    if spec is None or not folder.spec.exists():
        if any(entry.name not in _NOT_OF_THE_RUN and entry.suffix != ".partial" for entry in folder.path.glob("*")):
            raise InputError(f"{folder.path} is not empty and holds no run. Choose a new or empty folder for --out.")
        return None
    earlier = earlier or RunSpec.read(folder.spec)
    if earlier.kind == "train" and not (folder.events.exists() or _holds_work(folder)):
        return None  # It ended before its first step, so there is nothing to lose.
    if earlier.kind != spec.kind:
        raise InputError(f"{folder.path} already holds a run of `rampup {earlier.kind}`. Choose another --out.")
    _require_resumable(folder, spec, earlier, resume, has_identity)
    return earlier


def _require_resumable(folder: RunFolder, spec: RunSpec, earlier: RunSpec, resume: bool, has_identity: bool) -> None:
    conflict = spec.conflict(earlier)
    if not resume:
        or_resume = "" if conflict or spec.kind in ("check", "profile") else ", or pass --resume to continue it"
        raise InputError(f"{folder.path} already holds a run. Choose another --out{or_resume}.")
    result = Result.read_if_sound(folder.result)
    if folder.result.exists() and folder.model.exists() and not (result or has_identity):
        raise InputError(f"{folder.result} is damaged, and the run is over. Its weights are in {folder.model.name}.")
    if conflict and (earlier.format == 1 or not (result or has_identity)):
        raise InputError(f"The run in {folder.path} began with {conflict}. Resume it so, or choose another --out.")


def _holds_work(folder: RunFolder) -> bool:
    """Whether anything was trained: weights, a checkpoint, or a trial that was seen through."""
    if folder.checkpoints.exists() or folder.model.exists() or folder.result.exists():
        return True
    specs = [RunSpec.read_if_sound(run.spec) for run in folder.inner_runs() if run.result.exists()]
    return any(spec and spec.kind == "train" for spec in specs)


def _take_back(folder: RunFolder, made: list[Path]) -> None:
    """Removes what a command wrote before it was refused, and the folders that were `made` for it."""
    for run in folder.inner_runs():
        run.remove_own_files()
    for path in _named(folder.path, _OF_AN_ATTEMPT, _OF_A_RUN):
        path.unlink(missing_ok=True)
    for path in (folder.path / "trials", *made):
        with suppress(OSError):
            path.rmdir()


@contextmanager
def locked(path: Path) -> Iterator[None]:
    with ExitStack() as stack:
        try:
            path.mkdir(parents=True, exist_ok=True)
            handle = os.open(path, os.O_RDONLY)
            stack.callback(os.close, handle)
            # flock holds within a machine. Between machines GPFS honours only lockf, which filelock does not offer.
            free = _took(fcntl.flock, handle) and _took(fcntl.lockf, stack.enter_context((path / _LOCK).open("a")))
        except OSError as error:
            raise InputError(f"Cannot use {path} as a run folder: {error.strerror}. Choose another --out.") from None
        if not free:
            raise InputError(f"Another rampup is writing to {path}. Wait for it, or choose another --out.")
        stack.callback((path / _LOCK).unlink, missing_ok=True)
        yield


def _took(lock: Callable[..., object], handle: object) -> bool:
    try:
        lock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return error.errno not in (errno.EACCES, errno.EAGAIN)  # Otherwise the disk has no locks.
    return True
