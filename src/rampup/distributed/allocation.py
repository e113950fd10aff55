"""What the environment says about the Slurm job that this process is in."""

import itertools
import os
import re

from rampup.errors import InputError
from rampup.world import number

_MOST_HOSTS = 100_000


def host_names(node_list: str) -> list[str]:
    """Spells out a list such as `a,gpu-[08-10,12]`, as `scontrol show hostnames` does, which a container lacks."""
    hosts: list[str] = []
    if not re.fullmatch(r"([\w.,-]|\[\d+(-\d+)?(,\d+(-\d+)?)*\])+", node_list):
        raise InputError(f"Slurm's node list {node_list!r} cannot be read. Set MASTER_ADDR to the first node.")
    for name in re.findall(r"(?:[^,\[]|\[[^]]*\])+", node_list):
        parts = [_spelled_out(part[1:-1]) if "[" in part else [part] for part in re.split(r"(\[[^]]*\])", name)]
        hosts += map("".join, itertools.islice(itertools.product(*parts), _MOST_HOSTS))
    return hosts


def _spelled_out(ranges: str) -> list[str]:
    ends = [(part.partition("-")[0], part.rpartition("-")[2]) for part in ranges.split(",")]
    return [str(n).zfill(len(first)) for first, last in ends for n in range(int(first), int(last) + 1)[:_MOST_HOSTS]]


def step_hosts(size: int) -> list[str]:
    """The host of each task of this step, if tasks fill one node after the other, as they do by default."""
    nodes = host_names(os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST", ""))
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
    counts = counts or [len(range(node, size, len(nodes))) for node in range(len(nodes))]
    return [node for node, count in zip(nodes, counts, strict=False) for _ in range(count)]


def allocated_nodes() -> int:
    """0 outside a job."""
    return number("SLURM_JOB_NUM_NODES") if "SLURM_JOB_ID" in os.environ else 0


def require_consistent_tasks() -> None:
    """Slurm would quietly start one task, and the job would train on one device while it pays for all."""
    tasks, each = number("SLURM_NTASKS"), number("SLURM_NTASKS_PER_NODE")
    if 0 < tasks < each:
        raise InputError(
            f"Slurm was given --ntasks={tasks} (SLURM_NTASKS) but --ntasks-per-node={each} (SLURM_NTASKS_PER_NODE). "
            "Leave --ntasks out, or make it the number of nodes times the tasks per node."
        )
