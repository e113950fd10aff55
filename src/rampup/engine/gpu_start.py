"""Starting CUDA on a rank's GPU, and saying what to do where that fails."""

import warnings

import torch

from rampup.errors import InputError
from rampup.faults.exceptions import is_out_of_memory
from rampup.launch.gpus import find_gpus, refusals, used_and_total_bytes
from rampup.launch.wheels import wheel_advice
from rampup.wording import memory

_ON_THE_CPU = "To run on the CPU, set CUDA_VISIBLE_DEVICES= (empty)."


def start(device: torch.device) -> None:
    """Makes it the current device and runs a kernel, since only that shows that a listed GPU can be used.

    This also takes the seconds of CUDA's start-up before any clock runs.
    """
    if device.type != "cuda":
        return
    try:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_device(device)
            ones = torch.ones(8, 8, device=device)
            (ones @ ones).sum().item()
    except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
        raise InputError(f"{_why_not(device, error)}\n{_ON_THE_CPU}") from None


def is_broken(device: torch.device) -> bool:
    """Whether an earlier error, such as an illegal address, now fails every call in this process."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return True
    return False


def _why_not(device: torch.device, error: Exception) -> str:
    gpus = find_gpus()
    if is_out_of_memory(error):
        usage = used_and_total_bytes(gpus[device.index]) if device.index < len(gpus) else None
        held = f": other programs hold {memory(usage[0])} of its {memory(usage[1])}" if usage else ""
        return f"GPU {device.index} is full{held}. See nvidia-smi, and choose another with CUDA_VISIBLE_DEVICES."
    if advice := wheel_advice(torch.version.cuda):
        return advice
    if refused := refusals():
        return f"{' '.join(refused)} Ask for a GPU in your job or container, or choose one with CUDA_VISIBLE_DEVICES."
    reason = str(error).strip().splitlines()[0].rstrip(".")
    return f"GPU {device.index} cannot be used: {reason}. See whether nvidia-smi shows it busy or at fault."
