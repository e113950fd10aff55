"""A run's last few checkpoints. Each is one file, whose name holds its step and the checksum of its bytes."""

import re
import zlib
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from rampup.engine.storage import save_tree
from rampup.errors import InputError
from rampup.runs.files import writing
from rampup.runs.folder import RunFolder

KEPT = 3

_CHUNK_BYTES = 2**24


class CheckpointWriter:
    """Writes in a thread, so that training pauses only for the copy that it is given."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="rampup-checkpoint")
        self._pending: Future[None] | None = None

    @property
    def busy(self) -> bool:
        """Raises the error, if the last write ended with one."""
        if self._pending and self._pending.done():
            self.wait()
        return self._pending is not None

    def start(self, step: int, tree: Any) -> None:
        """Nothing may change `tree` from now on."""
        self.wait()
        self._pending = self._pool.submit(self._write, step, tree)

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def close(self) -> None:
        self._pool.shutdown()

    def _write(self, step: int, tree: Any) -> None:
        folder = self._folder.checkpoints
        with writing(folder):
            folder.mkdir(exist_ok=True)
            for abandoned in folder.glob(".*unnamed*"):
                abandoned.unlink()
            save_tree(unnamed := folder / ".unnamed", tree)
            unnamed.replace(folder / f"step-{step:09}-{_checksum(unnamed)}.safetensors")
            for old in self._folder.saved_checkpoints()[:-KEPT]:
                old.unlink()


def newest_sound(folder: RunFolder) -> tuple[Path | None, list[str]]:
    """The newest checkpoint that matches its checksum, and a note on each newer one, which is set aside."""
    saved = folder.saved_checkpoints()
    sound = next((path for path in reversed(saved) if re.search(rf"-{_checksum(path)}\.", path.name)), None)
    if saved and sound is None:
        raise InputError(
            f"Every checkpoint in {folder.checkpoints} is damaged. Restore one, or remove them to start from step 0."
        )
    damaged = saved[saved.index(sound) + 1 :] if sound else []
    for path in damaged:
        path.replace(path.with_suffix(".damaged"))
    return sound, [f"The checkpoint {path.name} is damaged, so an earlier one is used." for path in damaged]


def _checksum(path: Path) -> str:
    value = 0
    try:
        with path.open("rb") as file:
            while chunk := file.read(_CHUNK_BYTES):
                value = zlib.crc32(chunk, value)
    except OSError:
        return "unreadable"
    return f"{value:08x}"
