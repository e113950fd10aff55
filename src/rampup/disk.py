"""Sharing a disk with other processes, any of which may be killed at any moment."""

import fcntl
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_POLL_SECONDS = 0.01  # A rank may be waiting for its next rows.


def expanded(path: str | os.PathLike[str]) -> Path:
    """With `~` spelt out. As in a shell, a `~name` that is nobody's home stays as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def making(target: Path, is_whole: Callable[[Path], bool] = Path.exists) -> Iterator[Path | None]:
    """A path at which to make a file or folder that becomes `target` once it is whole. None if it is so already.

    Of several processes that ask at once, one makes it and the others wait. The path's parent is a private folder
    for other work in progress.
    """
    if is_whole(target):
        yield None
        return
    from filelock import FileLock  # It takes a tenth of a second to import, and most commands make nothing.

    target.parent.mkdir(parents=True, exist_ok=True)
    # The soft lock is a mere file, which a holder that was killed on another machine would leave for ever.
    guard = FileLock(target.with_name(f".{target.name}.lock"), poll_interval=_POLL_SECONDS, fallback_to_soft=False)
    with suppress(OSError):  # Some network file systems have no locks. Then each process makes its own.
        guard.acquire()
    try:
        if is_whole(target):
            yield None
            return
        prefix = f".{target.name}.partial-"
        for abandoned in [entry for entry in target.parent.iterdir() if entry.name.startswith(prefix)]:
            remove_unless_held(abandoned)
        with tempfile.TemporaryDirectory(prefix=prefix, dir=target.parent) as work, holding(Path(work)):
            yield Path(work, "whole")
            if target.exists() and not is_whole(target):
                target.rename(Path(work, "damaged"))
            _publish(Path(work, "whole"), target)
    finally:
        Path(guard.lock_file).unlink(missing_ok=True)
        guard.release()


@contextmanager
def holding(folder: Path) -> Iterator[None]:
    """Marks a folder as in use, for as long as this process lives."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_SH)
        yield
    finally:
        os.close(handle)


def remove_unless_held(folder: Path) -> None:
    """Where there are no locks, the folder stays."""
    with suppress(OSError):
        handle = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(handle, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(folder)
        finally:
            os.close(handle)


def _publish(made: Path, target: Path) -> None:
    try:
        made.rename(target)
    except OSError:
        if not target.exists():  # Otherwise another process was faster, and made the same.
            raise
