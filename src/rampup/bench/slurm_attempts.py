"""A sweep's attempt as a Slurm job."""

import shlex
import threading
from collections.abc import Mapping
from pathlib import Path

from rampup.api import submitting
from rampup.api.measuring import spec_of
from rampup.bench.commands import BASH
from rampup.bench.file import System
from rampup.bench.outputs import read_outcome
from rampup.bench.plan import Run
from rampup.bench.results import Attempt
from rampup.launch.slurm import queue
from rampup.report.live import Display
from rampup.runs.folder import RunFolder

_EXIT_STATUS = {"COMPLETED": 0, "TIMEOUT": None, "OUT_OF_MEMORY": 137}


def on_site(run: Run, system: System, folder: Path, variables: Mapping[str, str], stop: threading.Event) -> Attempt:
    """A job that an earlier call left in the folder is waited for, and not submitted again."""
    record = RunFolder(folder).slurm / "job.json"
    job = queue.Job.read(record) if record.exists() else _submitted(run, system, folder, variables)
    pause = 1.0
    while not (state := queue.states([job])[0]).ended and not stop.wait(pause):
        pause = min(30, 1.2 * pause)
    return read_outcome(run, folder, job.log, _EXIT_STATUS.get(state.state, 1))[0]


def _submitted(run: Run, system: System, folder: Path, variables: Mapping[str, str]) -> queue.Job:
    spec = spec_of(run) if run.measuring else None
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items() if "KEY" not in name)
    script = f"{exports}cd {shlex.quote(run.folder or '.')} || exit; {run.command}"
    asked = submitting.Submission(
        words=["measure", str(folder)] if spec else ["run", "--", *BASH, script],
        out=folder,
        site=system.site or "",
        name=run.name,
        nodes=run.nodes,
        devices=spec.ranks_per_node if spec else 1,
        gpus=0 if system.cpu else run.devices,
        time=(run.timeout_seconds and f"{run.timeout_seconds:.0f}s") or None,
        account=system.account,
        partition=system.partition,
    )
    batch, text = submitting.plan(asked, Display(quiet=True))
    if spec:
        spec.write(RunFolder(folder).spec)
    return submitting.submit(batch, text)
