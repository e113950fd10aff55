"""Ranks as the tasks of a step, from inside an allocation."""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from rampup.distributed.allocation import allocated_nodes
from rampup.errors import InputError, RunError
from rampup.faults.root_cause import first_failure
from rampup.faults.signals import stop_requests
from rampup.launch.supervisor import relay, supervise
from rampup.runs.folder import RunFolder
from rampup.world import number

# What follows `srun` and its counts to start Python. The batch script sets it for a container.
PYTHON_VARIABLE = "RAMPUP_STEP_PYTHON"


def require_nodes(nodes: int) -> None:
    if nodes > max(1, allocated_nodes()):
        has = f"this job has {allocated_nodes()}" if allocated_nodes() else "this is not a Slurm job"
        raise InputError(
            f"The run needs {nodes} nodes, and {has}. Use `rampup submit --nodes {nodes} -- ...`, start it with "
            "torchrun or mpirun, or --set nodes=1."
        )


def run_step(folder: RunFolder, nodes: int, devices: int, first_node: int | None = None) -> None:
    """Runs the folder's spec, and raises the first failure, if any."""
    folder.clear_ranks()
    command = [*_python_step(nodes, devices, first_node), "-u", "-P", "-m", "rampup.engine", str(folder.path)]
    with stop_requests() as requests, folder.log(0).open("ab") as log:
        try:
            step = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True)
        except (FileNotFoundError, PermissionError):
            raise InputError("srun is not on the PATH, or cannot be run, so no other node can be reached.") from None
        # srun passes USR1 on to its tasks, but kills them on TERM.
        supervise([step], signals=relay(requests, usual=signal.SIGUSR1, impatient=signal.SIGTERM))
        if step.returncode and requests:
            raise KeyboardInterrupt
        if step.returncode:
            last = folder.log(0).read_text(errors="replace").strip().splitlines()[-3:]
            failure = first_failure(folder, nodes * devices)
            raise failure.error() if failure else RunError("\n".join([f"srun failed. See {folder.log(0)}.", *last]))


def as_a_step(words: Sequence[str], first_node: int | None) -> list[str]:
    """Gives the words that run a command as one task with a whole node, inside the job's container if it has one."""
    if PYTHON_VARIABLE not in os.environ:
        return [*_srun(1, 1, first_node), *words]
    return [*_python_step(1, 1, first_node), "-c", "import os, sys; os.execvp(sys.argv[1], sys.argv[1:])", *words]


def _python_step(nodes: int, devices: int, first_node: int | None) -> list[str]:
    python = shlex.split(os.environ.get(PYTHON_VARIABLE, "")) or [sys.executable]
    return [*_srun(nodes, devices, first_node), *python]


def _srun(nodes: int, devices: int, first_node: int | None) -> list[str]:
    counts = [f"--nodes={nodes}", f"--ntasks={nodes * devices}", f"--ntasks-per-node={devices}"]
    if first_node is not None:
        counts.append(f"--relative={first_node}")
    if cores := number("SLURM_CPUS_PER_TASK"):  # srun does not inherit it. Fewer tasks than allocated get more each.
        counts.append(f"--cpus-per-task={max(1, cores * (number('SLURM_NTASKS_PER_NODE') or 1) // devices)}")
    return ["srun", "--kill-on-bad-exit=1", *counts]
