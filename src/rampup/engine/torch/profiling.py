"""Where a step's time goes, and how close it comes to the machine's matrix-multiply rate."""

import time
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import torch
from torch.utils.flop_counter import FlopCounterMode

from rampup.engine.hardware import HALF_TYPES, synchronize
from rampup.engine.timing import matmul_flops_per_second, matmul_size
from rampup.engine.torch.backend import TorchBackend
from rampup.recipe.schedule import Step
from rampup.runs.results import Profile


def profile_steps(backend: TorchBackend, steps: Iterator[Step], count: int) -> Profile:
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
    own_rate = _matmul_rate(backend.run.recipe.precision, backend.device)
    flops, rate = backend.run.sum_over_ranks([counter.get_total_flops(), own_rate])
    return Profile(seconds_by_part=seconds, flops_per_sample=flops / rows, matmul_flops_per_second=rate)


def _matmul_rate(precision: str, device: torch.device) -> float:
    size = matmul_size(on_cpu=device.type == "cpu")
    matrix = torch.rand(size, size, device=device, dtype=HALF_TYPES.get(precision, torch.float32))

    def multiply() -> None:
        torch.mm(matrix, matrix)
        synchronize(device)

    return matmul_flops_per_second(multiply, size)
