"""One command on this machine, watched, and never outliving the sweep."""

import math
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

from rampup.launch.supervisor import supervise
from rampup.secrets import redacted

_SAMPLE_SECONDS = 0.25
# It reads the command's id from a pipe, which closes when the sweep is done with the command, or is killed.
_GUARD = 'read id; read _; kill -KILL "-$id" 2>/dev/null; {} >/dev/null 2>&1'


class Ended(NamedTuple):
    status: int | None  # None if its time was up
    seconds: float
    peak_memory_bytes: int  # of its largest process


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
    sampled_at, peak = -math.inf, 0

    def give_up() -> bool:
        nonlocal peak, sampled_at
        now = time.monotonic()
        if now - sampled_at >= _SAMPLE_SECONDS:
            peak, sampled_at = max(peak, _largest_process_bytes(process.pid)), now
            sample()
        return stop.is_set() or now - started >= (timeout_seconds or math.inf)

    guarding = ["sh", "-c", _GUARD.format(shlex.join(clean_up))]
    with subprocess.Popen(guarding, stdin=subprocess.PIPE, bufsize=0, start_new_session=True) as guard:
        assert guard.stdin is not None
        pipe = guard.stdin.fileno()
        # The command gives the guard its id before it runs. That write takes no lock, so it is safe beside threads.
        process = subprocess.Popen(
            words,
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            start_new_session=True,
            preexec_fn=lambda: os.write(pipe, b"%d\n" % os.getpid()),
        )
        started = time.monotonic()
        copier = threading.Thread(target=_copy, args=(process.stdout, log), daemon=True)
        copier.start()
        (status,) = supervise([process], give_up=give_up, with_groups=True)
        ended = Ended(status, time.monotonic() - started, peak)
    copier.join(10)
    return ended


def _largest_process_bytes(pid: int) -> int:
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        return max(each.memory_info().rss for each in (leader, *leader.children(recursive=True)))
    return 0


def _copy(output: IO[bytes], log: Path) -> None:
    with output, log.open("ab", buffering=0) as file:
        for line in output:
            file.write(os.fsencode(redacted(os.fsdecode(line))))
