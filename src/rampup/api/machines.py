"""`run` and `doctor`."""

import json
import os
import shutil
import sys
import tempfile
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rampup.api.runner import Runner
from rampup.distributed.allocation import allocated_nodes, require_consistent_tasks
from rampup.distributed.group import Group
from rampup.distributed.rendezvous import find_rendezvous, local_rendezvous
from rampup.errors import InputError
from rampup.launch.horovod import lacks_gloo, mpiexec_for, uses_horovod
from rampup.launch.local import require_devices
from rampup.launch.script import run_script, runnable
from rampup.report.live import Display
from rampup.runs.results import Examination
from rampup.runs.spec import RunSpec
from rampup.world import World

_LAUNCH_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_NTASKS_PER_NODE"),
    *("SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"),
    *("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "RAMPUP_HOST_SUFFIX", "RAMPUP_DATA"),
)
_PROGRAMS = ("sbatch", "srun", "mpirun", "nvidia-smi", "apptainer", "enroot")


def run(command: Sequence[str], devices: int | None) -> tuple[int, str]:
    """The exit status of the first rank that failed, or 0, and a sentence about it."""
    world, command = World.launched(), runnable(command)
    if world.launcher in (None, "srun"):
        require_consistent_tasks()
    horovod = uses_horovod(command)
    if through_mpi := horovod and "HOROVOD_CONTROLLER" not in os.environ and lacks_gloo(command[0]):
        os.environ.update(HOROVOD_CONTROLLER="mpi", HOROVOD_CPU_OPERATIONS="mpi")
    for_horovod = horovod and os.environ.get("HOROVOD_CONTROLLER", "").lower() != "mpi"
    if world.size == 1:
        require_devices(size := 1 if devices is None else devices)
        if through_mpi and size > 1:
            mpiexec = mpiexec_for(command[0])
            os.execv(mpiexec, [mpiexec, "-n", str(size), sys.executable, "-m", "rampup", "run", "--", *command])
        return run_script(
            command, [World(rank, size, rank) for rank in range(size)], local_rendezvous(size), for_horovod
        )
    rendezvous = find_rendezvous(world)
    if devices not in (None, here := rendezvous.hosts.count(rendezvous.hosts[world.rank])):
        raise InputError(
            f"{world.launcher} started {here} task(s) on this node, but --devices is {devices}. Leave it out."
        )
    return run_script(command, [world], rendezvous, for_horovod)


def doctor(devices: int | None, nodes: int | None) -> dict[str, Any]:
    """By default every GPU of every allocated node takes part, or two processes on each if there is at most one."""
    group = Group()
    runner = Runner("doctor", Display(quiet=group.world.rank > 0), group=group)

    def examination(**counts: int | None) -> Examination:
        settings = {name: count for name, count in counts.items() if count is not None}
        spec = group.agreed(lambda: RunSpec(kind="doctor", workload="doctor", settings=settings))
        parent = "." if spec.nodes > 1 else None  # Other nodes must see it.
        with group.claim(lambda: Path(tempfile.mkdtemp(prefix=".rampup-doctor-", dir=parent)), spec, False) as folder:
            found = runner.run(folder, "Examining") or Examination.read(folder.result)
            if group.world.rank == 0:
                with suppress(OSError):
                    shutil.rmtree(folder.path)
        assert isinstance(found, Examination)
        return found

    with closing(runner):
        if group.store is None:
            nodes = max(1, allocated_nodes()) if nodes is None else nodes
            if devices is None:
                gpus = examination().machine.gpus
                devices = gpus or (2 if nodes == 1 else 1)
            require_devices(min(devices, nodes))
        found = examination(devices=devices, nodes=nodes)
    launch = {
        "launcher": group.world.launcher,
        "programs": [name for name in _PROGRAMS if shutil.which(name)],
        "variables": {name: os.environ[name] for name in _LAUNCH_VARIABLES if name in os.environ},
    }
    return {**json.loads(found.model_dump_json()), "launch": launch, "problems": _problems(found)}


def _problems(found: Examination) -> list[str]:
    checks = {
        "The all-reduce gave a wrong sum. Do not train on these devices.": found.all_reduce
        and not found.all_reduce.correct,
        "The ranks have different versions of torch.": len({rank.torch for rank in found.ranks}) > 1,
    }
    return [problem for problem, found_it in checks.items() if found_it]
