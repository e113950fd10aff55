"""`rampup doctor`."""

import json
import os
import shutil
import tempfile
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from rampup.api.runner import Runner
from rampup.distributed.allocation import allocated_nodes
from rampup.distributed.group import Group
from rampup.launch.gpus import driver_cuda, refusals
from rampup.launch.local import require_devices
from rampup.launch.wheels import wheel_advice
from rampup.report.live import Display
from rampup.runs.results import Examination
from rampup.runs.spec import RunSpec

_LAUNCH_VARIABLES = (
    *("MASTER_ADDR", "MASTER_PORT", "SLURM_JOB_ID", "SLURM_JOB_NODELIST", "SLURM_NTASKS_PER_NODE"),
    *("SLURM_CPUS_PER_TASK", "CUDA_VISIBLE_DEVICES", "NCCL_SOCKET_IFNAME", "NCCL_IB_DISABLE", "NCCL_P2P_DISABLE"),
    *("GLOO_SOCKET_IFNAME", "OMP_NUM_THREADS", "RAMPUP_HOST_SUFFIX", "RAMPUP_DATA"),
)
_PROGRAMS = ("sbatch", "srun", "mpirun", "nvidia-smi", "apptainer", "enroot")


def doctor(devices: int | None, nodes: int | None) -> dict[str, Any]:
    """By default every GPU of every allocated node takes part, or two processes on each if there is at most one."""
    group = Group()
    runner = Runner("doctor", Display(quiet=group.world.rank > 0), group=group)

    def examination(**counts: int | None) -> Examination:
        settings = {name: count for name, count in counts.items() if count is not None}
        spec = group.agreed(lambda: RunSpec(kind="doctor", workload="doctor", settings=settings))
        parent = "." if spec.nodes > 1 else None  # Other nodes must see it.
        with group.claim(lambda: Path(tempfile.mkdtemp(prefix=".rampup-doctor-", dir=parent)), spec, False) as folder:
            found = runner.run(folder, "Examining").read(Examination)
            if group.world.rank == 0:
                with suppress(OSError):
                    shutil.rmtree(folder.path)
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
    driver = driver_cuda()
    nvidia = {"driver_cuda": driver and f"{driver[0]}.{driver[1]}", "refusals": refusals()}
    return {**json.loads(found.model_dump_json()), "launch": launch, "nvidia": nvidia, "problems": _problems(found)}


def _problems(found: Examination) -> list[str]:
    problems = []
    if found.all_reduce and not found.all_reduce.correct:
        problems.append("The all-reduce gave a wrong sum. Do not train on these devices.")
    if len({rank.torch for rank in found.ranks}) > 1:
        problems.append("The ranks have different versions of torch.")
    if not found.machine.gpus and (advice := wheel_advice(found.torch_cuda)):
        problems.append(advice)
    return problems
