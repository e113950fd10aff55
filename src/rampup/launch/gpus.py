"""NVIDIA GPUs as NVML sees them, without a framework. Their numbers are those of `nvidia-smi`."""

import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple


class Gpu(NamedTuple):
    name: str
    generation: int  # the major compute capability


@cache
def _nvml() -> Any:
    nvml = import_module("pynvml")
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        return nvml
    return None


def find_gpus() -> list[Gpu]:
    nvml = _nvml()
    handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount())) if nvml else ()
    return [Gpu(nvml.nvmlDeviceGetName(each), nvml.nvmlDeviceGetCudaComputeCapability(each)[0]) for each in handles]


class Meter:
    """Samples some GPUs whenever it is asked to."""

    def __init__(self, ids: Sequence[int]) -> None:
        self._handles = [_nvml().nvmlDeviceGetHandleByIndex(each) for each in ids]
        self._samples: dict[str, list[tuple[float, float]]] = {}

    def sample(self) -> None:
        if not self._handles:
            return
        nvml, now = _nvml(), time.time()
        readings = {
            "gpu_utilization": (statistics.fmean, lambda gpu: nvml.nvmlDeviceGetUtilizationRates(gpu).gpu / 100),
            "power_watts": (sum, lambda gpu: nvml.nvmlDeviceGetPowerUsage(gpu) / 1000),
            "gpu_memory_bytes": (max, lambda gpu: nvml.nvmlDeviceGetMemoryInfo(gpu).used),
        }
        for name, (joined, read) in readings.items():
            with suppress(nvml.NVMLError):  # Not every card has every sensor.
                self._samples.setdefault(name, []).append((now, joined(list(map(read, self._handles)))))  # type: ignore[operator]

    def between(self, start: float, stop: float) -> dict[str, float]:
        found = {}
        for name, samples in self._samples.items():
            if values := [value for moment, value in samples if start <= moment <= stop]:
                found[name] = max(values) if name == "gpu_memory_bytes" else statistics.fmean(values)
        return found | ({"energy_joules": found["power_watts"] * (stop - start)} if "power_watts" in found else {})
