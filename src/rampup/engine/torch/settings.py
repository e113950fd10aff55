"""Process-wide settings of torch and of the allocator. They stay as the user has them, unless the recipe asks."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

from rampup.engine.hardware import GLIBC, native_precisions
from rampup.loader.randomness import lent_generators
from rampup.recipe import Recipe
from rampup.world import World

_backends: Any = torch.backends
_DEFAULT_THREADS = torch.get_num_threads()
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4  # from glibc's malloc.h


@dataclass
class Flag:
    """A setting that a recipe can override, and that remembers what the user had."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    _overridden: tuple[Any, Any] | None = None  # the user's value, and what it read after the override

    def release(self) -> None:
        """Gives the user's value back, unless the user's code has set a new one meanwhile."""
        if self._overridden and self.read() == self._overridden[1]:
            self.write(self._overridden[0])
        self._overridden = None

    def override(self, change: Callable[[], object]) -> None:
        self.release()
        users = self.read()
        change()
        self._overridden = users, self.read()

    @contextmanager
    def released(self) -> Iterator[None]:
        if not self._overridden:
            yield
            return
        ours = self.read()
        self.release()
        try:
            yield
        finally:
            self.override(lambda: self.write(ours))

    @contextmanager
    def restored(self) -> Iterator[None]:
        before = self.read()
        try:
            yield
        finally:
            self._overridden = None
            if self.read() != before:
                self.write(before)


def _set_tf32(allowed: bool) -> None:
    """PyTorch leaves TF32 on for convolutions unless told otherwise, so both switches are set."""
    _backends.cuda.matmul.allow_tf32 = allowed
    _backends.cudnn.allow_tf32 = allowed


def _precision_holders() -> list[Any]:
    """What has an `fp32_precision`, the newer form of the switches."""
    return [_backends.cuda.matmul, _backends.cudnn.conv, _backends.cudnn.rnn, _backends.mkldnn.matmul]


def _read_tf32() -> tuple[str | None, bool | None, list[str]]:
    """The older switches cannot be read once the user has set the newer ones."""
    matmul = convolutions = None
    with suppress(RuntimeError):
        matmul = torch.get_float32_matmul_precision()
    with suppress(RuntimeError):
        convolutions = _backends.cudnn.allow_tf32
    return matmul, convolutions, [holder.fp32_precision for holder in _precision_holders()]


def _write_tf32(switches: tuple[str | None, bool | None, list[str]]) -> None:
    matmul, convolutions, precisions = switches
    torch.set_float32_matmul_precision(matmul or "highest")
    _backends.cudnn.allow_tf32 = convolutions is not False
    for holder, precision in zip(_precision_holders(), precisions, strict=True):
        holder.fp32_precision = precision


def _read_determinism() -> tuple[bool, bool, bool]:
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    return torch.are_deterministic_algorithms_enabled(), warn_only, _backends.cudnn.deterministic


def _write_determinism(switches: tuple[bool, bool, bool]) -> None:
    torch.use_deterministic_algorithms(switches[0], warn_only=switches[1])
    _backends.cudnn.deterministic = switches[2]


TF32 = Flag(_read_tf32, _write_tf32)
THREADS = Flag(torch.get_num_threads, torch.set_num_threads)
AUTOTUNER = Flag(lambda: _backends.cudnn.benchmark, lambda value: setattr(_backends.cudnn, "benchmark", value))
DETERMINISM = Flag(_read_determinism, _write_determinism)
DENORMALS = Flag(lambda: sys.float_info.min / 2 == 0, torch.set_flush_denormal)  # of this thread, and of later ones
_FLAGS = (TF32, THREADS, AUTOTUNER, DETERMINISM, DENORMALS)


def apply_settings(recipe: Recipe, world: World, device: torch.device, native: bool = False) -> None:
    """Sets what the recipe asks for, and leaves the rest as the user has it. With `native`, fp32 means no TF32."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
    for flag in _FLAGS:
        flag.release()
    threads = torch.get_num_threads()
    if threads == _DEFAULT_THREADS or world.size > 1:  # Torch's default knows nothing of other ranks or of Slurm.
        threads = min(threads, world.cores)
    THREADS.override(lambda: torch.set_num_threads(recipe.threads or threads))
    if recipe.fuses("autotuner") and not any(DETERMINISM.read()):
        AUTOTUNER.override(lambda: AUTOTUNER.write(True))
    if recipe.fuses("denormals") and device.type == "cpu":
        DENORMALS.override(lambda: DENORMALS.write(True))
    if recipe.precision != "fp32" and "tf32" in native_precisions(device):
        TF32.override(lambda: _set_tf32(True))
    elif native:
        TF32.override(lambda: _set_tf32(False))
    _tune_allocator(recipe, world)


def _tune_allocator(recipe: Recipe, world: World) -> None:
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
        for flag in _FLAGS:
            stack.enter_context(flag.restored())
        with lent_generators(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
