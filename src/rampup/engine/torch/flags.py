"""Torch's process-wide flags. They stay as the framework and the user have them, unless the recipe asks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import torch

_backends: Any = torch.backends


@dataclass
class Flag:
    """A setting that a recipe can override, and that remembers what the user had."""

    read: Callable[[], Any]
    write: Callable[[Any], None]
    _overridden: tuple[Any, Any] | None = None  # the user's value, and what it read after the override

    def release(self) -> None:
        """Gives the user's value back, unless the user's code has set a new one meanwhile."""
        if self._overridden and self.read() == self._overridden[1]:
            self.write(self._overridden[0])
        self._overridden = None

    def override(self, change: Callable[[], None]) -> None:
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


def set_tf32(allowed: bool) -> None:
    """PyTorch leaves TF32 on for convolutions unless told otherwise, so both switches are set."""
    _backends.cuda.matmul.allow_tf32 = allowed
    _backends.cudnn.allow_tf32 = allowed


def _precision_holders() -> list[Any]:
    """What has an `fp32_precision`, the newer form of the switches, from torch 2.9 on."""
    if not hasattr(_backends, "fp32_precision"):
        return []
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
ALL = (TF32, THREADS, AUTOTUNER, DETERMINISM)
