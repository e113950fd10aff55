"""Parts of the machine or of a Slurm job, on which runs that are not timed go side by side."""

import os
from dataclasses import dataclass

from rampup.launch.slurm.steps import PYTHON_VARIABLE
from rampup.world import core_ids

# Guesses. More trials in a round learn too little from each other, and a CPU's cores share one memory bus.
_MOST_SLOTS, _MOST_ON_A_CPU = 8, 4


@dataclass(frozen=True)
class Slot:
    number: int
    cores: tuple[int, ...] = ()
    gpus: tuple[str, ...] = ()  # as CUDA_VISIBLE_DEVICES names them
    first_node: int | None = None  # among the job's, if the slot is whole nodes


WITHOUT_GPUS = Slot(0, gpus=("",))


def slots_for(*, gpus: int, devices: int, nodes: int, threads: int, most_here: int, most_nodes: int) -> list[Slot]:
    """Divides this machine's `gpus` or cores, or the job's nodes, among runs of a size. It is empty if one fits."""
    cores = core_ids()
    by_node = min(most_nodes // nodes, _MOST_SLOTS)
    here = (
        min(gpus // devices, len(cores), _MOST_SLOTS)
        if gpus
        else min(len(cores) // (devices * threads), _MOST_ON_A_CPU)
    )
    here = min(here, most_here) if nodes == 1 and PYTHON_VARIABLE not in os.environ else 1
    if max(by_node, here) < 2:
        return []
    if by_node >= here:
        return [Slot(number, first_node=number * nodes) for number in range(by_node)]
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(gpus)))).split(",") if gpus else []
    each = len(cores) // here
    return [
        Slot(number, tuple(cores[number * each :][:each]), tuple(visible[number * devices :][:devices]))
        for number in range(here)
    ]
