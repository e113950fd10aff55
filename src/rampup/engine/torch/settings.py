"""The process-wide settings that a recipe asks of torch and of the allocator."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from rampup.engine.hardware import GLIBC, native_precisions
from rampup.engine.torch import flags
from rampup.loader.randomness import lent_generators
from rampup.recipe import Recipe
from rampup.world import World

_DEFAULT_THREADS = torch.get_num_threads()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


def apply_settings(recipe: Recipe, world: World, device: torch.device, native: bool = False) -> None:
    """Sets what the recipe asks for, and leaves the rest as the user has it. With `native`, fp32 means no TF32."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for flag in flags.ALL:
        flag.release()
    threads = torch.get_num_threads()
    if threads == _DEFAULT_THREADS or world.size > 1:  # Torch's default knows nothing of other ranks or of Slurm.
        threads = min(threads, world.cores)
    flags.THREADS.override(lambda: torch.set_num_threads(recipe.threads or threads))
    if recipe.fuses("autotuner") and not any(flags.DETERMINISM.read()):
        flags.AUTOTUNER.override(lambda: flags.AUTOTUNER.write(True))
    if recipe.precision != "fp32" and "tf32" in native_precisions(device):
        flags.TF32.override(lambda: flags.set_tf32(True))
    elif native:
        flags.TF32.override(lambda: flags.set_tf32(False))
    if recipe.strategy == "fsdp" and world.size > 1 and GLIBC:
        GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**20)  # Or the blocks that are gathered and freed would stay as holes.
    elif recipe.fuses("allocator") and GLIBC:
        # By default glibc hands each large block back to the kernel, and every step pays to fault it in again.
        GLIBC.mallopt(_M_MMAP_MAX, 0)
        GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**30)


@contextmanager
def settings_restored(device: torch.device) -> Iterator[None]:
    """Leaves the caller's flags and generators as they were. The allocator cannot be put back."""
    with ExitStack() as stack:
        for flag in flags.ALL:
            stack.enter_context(flag.restored())
        with lent_generators(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
