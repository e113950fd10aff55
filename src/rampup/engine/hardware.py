"""The devices of this machine: which a rank takes, what they can do, and how much memory they use."""

import ctypes
import platform
import random
import re
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path

import numpy as np
import psutil
import torch

from rampup.errors import InputError, UnsupportedError
from rampup.runs.results import Machine
from rampup.world import World, cpu_info, cpu_name, usable_cores

CPU = torch.device("cpu")
HALF_TYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}

GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def pick_device(world: World) -> torch.device:
    gpus = torch.cuda.device_count()
    if not gpus:
        return CPU
    if world.launcher and gpus == 1:
        return torch.device("cuda", 0)  # Slurm may show each task only its own GPU.
    if (here := world.local_rank + 1 if world.launcher else world.size) > gpus:
        raise InputError(
            f"{here} ranks on a node need as many GPUs, and {gpus} can be seen. Ask for fewer --devices, or set "
            "CUDA_VISIBLE_DEVICES= (empty) to run the ranks on the CPU."
        )
    return torch.device("cuda", world.local_rank)


def native_precisions(device: torch.device) -> list[str]:
    """The precisions that the hardware has instructions for, the preferred one last."""
    if device.type == "cuda":
        return gpu_precisions(torch.cuda.get_device_capability(device)[0])
    features = set(cpu_info("flags|Features").split())
    return ["fp32", "bf16"] if features & {"avx512_bf16", "amx_bf16", "bf16"} else ["fp32"]


def gpu_precisions(generation: int) -> list[str]:
    return ["fp32", "tf32", "fp16", "bf16"] if generation >= 8 else ["fp32", "fp16"] if generation == 7 else ["fp32"]


def choose_precision(precision: str, machine: Machine, natively: bool = False) -> str:
    """Resolves "auto". A CPU can emulate both half precisions, slowly, which is of use for testing."""
    native = machine.precisions
    if natively and (len(native) == 1 if precision == "auto" else precision not in native):
        raise UnsupportedError(f"{machine.device} lacks {'mixed precision' if precision == 'auto' else precision}.")
    if precision == "auto":
        return native[-1]
    if precision not in native and (machine.gpus or precision not in HALF_TYPES):
        raise InputError(
            f"{machine.device} does not support precision {precision}: that needs an NVIDIA GPU of the "
            f"{'Volta' if precision == 'fp16' else 'Ampere'} generation or later. Use {', '.join(native)} or auto."
        )
    return precision


def seed_all(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def has_a_queue(device: torch.device) -> bool:
    """Whether the host only queues the device's work, and so loses time by reading a result."""
    return device.type != "cpu"


@contextmanager
def stopwatch(device: torch.device) -> Iterator[Callable[[], float]]:
    """Times the device's work without waiting for it. What it yields gives the seconds, once the device is done."""
    if device.type == "cuda":
        start, stop = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        yield lambda: start.elapsed_time(stop) / 1000
        stop.record()
    else:
        times = [time.perf_counter()]
        yield lambda: times[1] - times[0]
        times.append(time.perf_counter())


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    # Linux's rusage starts from the parent's peak and cannot be reset, so /proc comes first.
    with suppress(OSError):
        if found := re.search(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def reset_peak_memory(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.init()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats(device)
    elif GLIBC:
        GLIBC.malloc_trim(0)
        with suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")


def device_memory_bytes(device: torch.device) -> int:
    return torch.cuda.mem_get_info(device)[1] if device.type == "cuda" else psutil.virtual_memory().total


def describe_machine() -> Machine:
    device = torch.device("cuda", torch.cuda.current_device()) if torch.cuda.device_count() else CPU
    versions = {"rampup": version("rampup"), "torch": str(torch.__version__), "python": platform.python_version()}
    return Machine(
        device=device_name(device),
        gpus=torch.cuda.device_count(),
        cpu=device_name(CPU),
        cores=usable_cores(),
        memory_bytes=psutil.virtual_memory().total,
        precisions=native_precisions(device),
        versions=versions | (_cuda_versions() if device.type == "cuda" else {}),
    )


def _cuda_versions() -> dict[str, str]:
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "none"
    return {"cuda": str(torch.version.cuda), "cudnn": str(torch.backends.cudnn.version()), "nccl": nccl}


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return cpu_name()
