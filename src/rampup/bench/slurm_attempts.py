"""A sweep's attempt as a Slurm job."""

import shlex
import threading
from collections.abc import Mapping
from pathlib import Path

from rampup.bench.commands import BASH
from rampup.bench.file import System
from rampup.bench.outputs import read_outcome
from rampup.bench.plan import Run
from rampup.bench.results import Attempt
from rampup.bench.workloads import Workloads
from rampup.launch.slurm import queue
from rampup.launch.slurm.submit import Submission, plan, submit
from rampup.readers.cache import cache_folders
from rampup.runs.folder import RunFolder

_EXIT_STATUS = {"COMPLETED": 0, "TIMEOUT": None, "OUT_OF_MEMORY": 137}


def on_site(
    run: Run, workloads: Workloads, system: System, folder: Path, variables: Mapping[str, str], stop: threading.Event
) -> Attempt:
    """A job that an earlier call left in the folder is waited for, and not submitted again."""
    record = RunFolder(folder).slurm / "job.json"
    job = queue.Job.read(record) if record.exists() else _submitted(run, workloads, system, folder, variables)
    state = queue.follow(job, show=lambda text: None, from_start=False, stop=stop)
    return read_outcome(run, folder, job.log, _EXIT_STATUS.get(state.state, 1))[0]


def _submitted(run: Run, workloads: Workloads, system: System, folder: Path, variables: Mapping[str, str]) -> queue.Job:
    spec = workloads.spec_of(run) if run.measuring else None
    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in variables.items() if "KEY" not in name)
    script = f"{exports}cd {shlex.quote(run.folder or '.')} || exit; {run.command}"
    asked = Submission(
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
    request, text = plan(asked, cache_folders(), say=lambda text: None)
    if spec:
        spec.write(RunFolder(folder).spec)
    return submit(request, text)
