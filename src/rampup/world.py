"""Who this process is among the ranks, and the cores that it has."""

import math
import os
import platform
import re
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from rampup.errors import InputError

Launcher = Literal["torchrun", "Open MPI", "MPICH", "srun"]

_OMPI = "OMPI_COMM_WORLD_"

# (rank, world size, local rank, ranks on this node). The innermost launcher comes first: torchrun can run inside srun.
# Slurm's size is the step's, because a batch script sees SLURM_NTASKS too, while it is only one process.
_VARIABLES: tuple[tuple[Launcher, str, str, str, str], ...] = (
    ("torchrun", "RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"),
    ("Open MPI", f"{_OMPI}RANK", f"{_OMPI}SIZE", f"{_OMPI}LOCAL_RANK", f"{_OMPI}LOCAL_SIZE"),
    ("MPICH", "PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    ("srun", "SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_NTASKS_PER_NODE"),
)


@dataclass(frozen=True)
class World:
    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = field(default=0, compare=False)  # 0 if it is not known
    launcher: Launcher | None = field(default=None, compare=False)  # None if rampup started the ranks, or nobody

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.size:
            raise InputError(f"Rank {self.rank} does not fit a world size of {self.size}. Ranks count from 0.")

    @classmethod
    def detect(cls) -> "World":
        """Ask a running `torch.distributed`, and then the launcher."""
        distributed = sys.modules.get("torch.distributed")
        if distributed and distributed.is_available() and distributed.is_initialized():
            return cls(distributed.get_rank(), distributed.get_world_size(), number("LOCAL_RANK"))
        return cls.launched()

    @classmethod
    def launched(cls) -> "World":
        """Ask torchrun, MPI and Slurm. Without any, this process is alone."""
        for launcher, rank, size, *local in _VARIABLES:
            if rank in os.environ and size in os.environ and not _only_repeats_srun(launcher):
                local_rank, local_size = map(number, local)
                if launcher == "srun" and not local_size and (nodes := number("SLURM_STEP_NUM_NODES")):
                    local_size = math.ceil(number(size) / nodes)
                return cls(number(rank), number(size), local_rank, local_size, launcher)
        return cls()

    @property
    def cores(self) -> int:
        """This rank's fair part of the cores."""
        if self.launcher == "srun" and number("SLURM_CPUS_PER_TASK"):
            return min(usable_cores(), number("SLURM_CPUS_PER_TASK"))
        return max(1, usable_cores() // (self.local_size or self.size))


def _only_repeats_srun(launcher: Launcher) -> bool:
    """srun's PMI plug-ins set some of MPICH's variables, and under pyxis NVIDIA's images set some of torchrun's."""
    if "SLURM_STEP_NUM_TASKS" not in os.environ:
        return False
    if launcher == "torchrun":
        pairs = (("RANK", "SLURM_PROCID"), ("WORLD_SIZE", "SLURM_STEP_NUM_TASKS"))
        is_same = all(os.environ[own] == os.environ.get(slurms) for own, slurms in pairs)
        return is_same and "LOCAL_WORLD_SIZE" not in os.environ
    return launcher == "MPICH" and "MPI_LOCALRANKID" not in os.environ


def core_ids() -> list[int]:
    """The cores that this process may run on, which under Slurm are fewer than the machine's."""
    return sorted(os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(core_ids())


def cpu_name() -> str:
    return cpu_info("model name") or f"{platform.machine()} CPU"


def cpu_info(field: str) -> str:
    with suppress(OSError):
        if found := re.search(rf"^(?:{field})\s*:\s*(.*)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            return found[1]
    return ""


def number(variable: str) -> int:
    """An environment variable that holds a whole number, or 0."""
    text = os.environ.get(variable, "0")
    if not text.isdecimal():
        raise InputError(f"The environment sets {variable}={text!r}, which is not a whole number. Correct or unset it.")
    return int(text)
