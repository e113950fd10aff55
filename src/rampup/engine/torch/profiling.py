"""Where a step's time goes, and how close it comes to the machine's matrix-multiply rate."""

import time
import warnings
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity
from torch.utils.flop_counter import FlopCounterMode

from rampup.engine.hardware import HALF_TYPES, synchronize
from rampup.engine.timing import matmul_flops_per_second, matmul_size
from rampup.engine.torch.backend import TorchBackend
from rampup.recipe.schedule import Step
from rampup.runs.files import replacing
from rampup.runs.results import Profile, Timeline

_STEP = "Training step"
_OPERATORS = ("aten::", "triton_", "graph_", "torchvision::")  # as the names of eager and compiled ones begin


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

    backend.stepper.part_done = part_done
    for _ in islice(steps, count):
        pass
    backend.stepper.part_done = lambda part: None
    with (
        FlopCounterMode(display=False) as counter,
        backend.fast_paths.eagerly(),
        torch.compiler.set_stance("force_eager"),
    ):
        rows = next(steps).rows
    own_rate = _matmul_rate(backend.run.recipe.precision, backend.device)
    flops, rate = backend.run.sum_over_ranks([counter.get_total_flops(), own_rate])
    return Profile(seconds_by_part=seconds, flops_per_sample=flops / rows, matmul_flops_per_second=rate)


def trace_steps(backend: TorchBackend, steps: Iterator[Step], count: int, path: Path | None) -> Timeline:
    """On a GPU an operator's time is that of its kernels."""
    on_gpu = backend.device.type == "cuda"
    activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if on_gpu else [])]
    with warnings.catch_warnings(action="ignore"), torch.profiler.profile(activities=activities) as profiler:
        for _ in range(count):
            with torch.profiler.record_function(_STEP):
                next(steps)
        synchronize(backend.device)
    if path:
        with replacing(path) as partial:
            profiler.export_chrome_trace(str(partial))
    seconds: dict[str, float] = defaultdict(float)
    copies = collectives = 0.0
    for event in profiler.key_averages():
        own = (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e6 / count
        if event.key.startswith(("Memcpy HtoD", "Memcpy DtoH")):
            copies += own
        elif event.key.startswith("nccl:" if on_gpu else "gloo:"):
            collectives += (event.device_time_total if on_gpu else event.cpu_time_total) / 1e6 / count
        elif event.key.startswith(_OPERATORS) and own:
            seconds[event.key] += own
    return Timeline(operators=seconds, copies_seconds=copies, collectives_seconds=collectives)


def _matmul_rate(precision: str, device: torch.device) -> float:
    size = matmul_size(on_cpu=device.type == "cpu")
    matrix = torch.rand(size, size, device=device, dtype=HALF_TYPES.get(precision, torch.float32))

    def multiply() -> None:
        torch.mm(matrix, matrix)
        synchronize(device)

    return matmul_flops_per_second(multiply, size)
