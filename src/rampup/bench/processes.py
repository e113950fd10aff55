"""One command on this machine, watched, and never outliving the sweep."""

import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, NamedTuple

import psutil

from rampup.secrets import redacted

_SAMPLE_SECONDS = 0.25
# It reads a pipe that closes when the sweep is done with the command, or is killed.
_GUARD = 'read _; kill -KILL "-$0" 2>/dev/null; {} >/dev/null 2>&1'


class Ended(NamedTuple):
    status: int | None  # None if its time was up
    seconds: float
    peak_memory_bytes: int  # of its hungriest process


def run_watched(
    words: Sequence[str],
    log: Path,
    environment: Mapping[str, str],
    *,
    stop: threading.Event,
    folder: str | None = None,
    cores: Sequence[int] = (),
    timeout_seconds: float | None = None,
    clean_up: Sequence[str] = ("true",),
    sample: Callable[[], None] = lambda: None,
) -> Ended:
    """What it prints goes to `log`, but for any secret."""
    if cores:
        os.sched_setaffinity(0, cores)  # of this thread, which its children inherit
    started, peak = time.monotonic(), 0
    streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(words, cwd=folder, env=environment, start_new_session=True, **streams)  # type: ignore[call-overload]
    guarding = ["sh", "-c", _GUARD.format(shlex.join(clean_up)), str(process.pid)]
    copier = threading.Thread(target=_copy, args=(process.stdout, log), daemon=True)
    copier.start()
    with subprocess.Popen(guarding, stdin=subprocess.PIPE, start_new_session=True):
        while process.poll() is None and not stop.is_set() and time.monotonic() - started < (timeout_seconds or 1e99):
            with suppress(psutil.Error):
                family = [own := psutil.Process(process.pid), *own.children(recursive=True)]
                peak = max(peak, *(each.memory_info().rss for each in family))
            sample()
            with suppress(subprocess.TimeoutExpired):
                process.wait(_SAMPLE_SECONDS)
        ended = Ended(process.returncode, time.monotonic() - started, peak)
    process.wait()
    copier.join(10)
    return ended


def _copy(output: IO[bytes], log: Path) -> None:
    with output, log.open("ab", buffering=0) as file:
        for line in output:
            file.write(os.fsencode(redacted(os.fsdecode(line))))
