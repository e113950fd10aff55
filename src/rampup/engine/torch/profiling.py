"""Where a step's time goes, and how close it comes to the machine's matrix-multiply rate."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import TYPE_CHECKING

import torch
from torch.utils.flop_counter import FlopCounterMode

from rampup.engine.context import RunContext
from rampup.engine.hardware import HALF_TYPES, synchronize
from rampup.recipe.schedule import Step
from rampup.runs.results import Profile

if TYPE_CHECKING:
    from rampup.engine.torch.backend import TorchBackend


def profile_steps(run: RunContext, backend: "TorchBackend", steps: Iterator[Step], count: int) -> Profile:
    """Waits for the device after each part, so parts that would overlap on a GPU are timed apart.

    DDP's all-reduce runs inside the backward pass and is counted there.
    """
    seconds: dict[str, float] = defaultdict(float)
    last = time.perf_counter()

    def part_done(part: str) -> None:
        nonlocal last
        synchronize(backend.device)
        before, last = last, time.perf_counter()
        seconds[part] += (last - before) / count

    backend.part_done = part_done
    for _ in islice(steps, count):
        pass
    backend.part_done = lambda part: None
    with FlopCounterMode(display=False) as counter, torch.compiler.set_stance("force_eager"):
        rows = next(steps).rows
    flops, rate = backend.sum_over_ranks([counter.get_total_flops(), _matmul_rate(run, backend.device)])
    return Profile(seconds_by_part=seconds, flops_per_sample=flops / rows, matmul_flops_per_second=rate)


def _matmul_rate(run: RunContext, device: torch.device) -> float:
    size = 8192 if device.type == "cuda" else 1536
    matrix = torch.rand(size, size, device=device, dtype=HALF_TYPES.get(run.recipe.precision, torch.float32))
    fastest = float("inf")
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(matrix, matrix)
        synchronize(device)
        fastest = min(fastest, time.perf_counter() - started)
    return 2 * size**3 / fastest
