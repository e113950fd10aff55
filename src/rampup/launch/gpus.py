"""The NVIDIA GPUs that this process may use, as NVML sees them, without a framework."""

import os
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

VISIBLE = "CUDA_VISIBLE_DEVICES"


class Gpu(NamedTuple):
    label: str  # that stands for it in CUDA_VISIBLE_DEVICES
    name: str
    capability: tuple[int, int]
    handle: Any = None  # NVML's

    @property
    def generation(self) -> int:
        return self.capability[0]


@cache
def _nvml() -> Any:
    nvml = import_module("pynvml")
    with suppress(nvml.NVMLError):
        nvml.nvmlInit()
        return nvml
    return None


def find_gpus() -> list[Gpu]:
    """Lists them as CUDA numbers them: without any that the driver refuses, and up to the first unknown label."""
    usable, _ = _survey()
    if VISIBLE not in os.environ:
        return usable
    found = []
    for label in map(str.strip, os.environ[VISIBLE].split(",")):
        if (gpu := _labelled(label, usable)) is None:
            break
        found.append(gpu._replace(label=label))
    return found


def refusals() -> list[str]:
    """Says of each GPU that the driver lists and does not let this process use, why."""
    return _survey()[1]


def driver_cuda() -> tuple[int, int] | None:
    """Gives the newest CUDA that the driver supports."""
    if nvml := _nvml():
        with suppress(nvml.NVMLError):
            number = nvml.nvmlSystemGetCudaDriverVersion()
            return number // 1000, number % 1000 // 10
    return None


def used_and_total_bytes(gpu: Gpu) -> tuple[int, int] | None:
    with suppress(_nvml().NVMLError):
        found = _nvml().nvmlDeviceGetMemoryInfo(gpu.handle)
        return found.used, found.total
    return None


def _survey() -> tuple[list[Gpu], list[str]]:
    nvml = _nvml()
    usable: list[Gpu] = []
    refused = []
    for index in range(nvml.nvmlDeviceGetCount() if nvml else 0):
        try:
            usable.append(_described(str(len(usable)), nvml.nvmlDeviceGetHandleByIndex(index)))
        except nvml.NVMLError as error:
            refused.append(f"The driver refuses GPU {index}: {error}.")
    return usable, refused


def _described(label: str, handle: Any) -> Gpu:
    nvml = _nvml()
    return Gpu(label, nvml.nvmlDeviceGetName(handle), nvml.nvmlDeviceGetCudaComputeCapability(handle), handle)


def _labelled(label: str, usable: list[Gpu]) -> Gpu | None:
    """A label is a number, the start of a GPU's UUID, or the UUID of a part of a GPU (MIG)."""
    if not usable or not label.startswith(("GPU-", "MIG-")):
        return next((gpu for gpu in usable if gpu.label == label), None)
    nvml = _nvml()
    with suppress(nvml.NVMLError):
        if label.startswith("MIG-"):
            part = nvml.nvmlDeviceGetHandleByUUID(label)
            return _described(label, nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(part))
        return next((gpu for gpu in usable if nvml.nvmlDeviceGetUUID(gpu.handle).startswith(label)), None)
    return None


class Meter:
    """Samples some GPUs whenever it is asked to."""

    def __init__(self, gpus: Sequence[Gpu]) -> None:
        self._handles = [gpu.handle for gpu in gpus]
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
