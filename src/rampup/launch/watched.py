"""One command on this machine, watched, and never outliving rampup."""

import math
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from io import BufferedReader
from pathlib import Path
from typing import NamedTuple

import psutil

from rampup.launch.supervisor import supervise
from rampup.secrets import redacted

_SAMPLE_SECONDS = 0.25
# It reads the command's id from a pipe, which closes when rampup is done with the command, or is killed.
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
    stop: Callable[[], bool],
    folder: str | None = None,
    cores: Sequence[int] = (),
    timeout_seconds: float | None = None,
    clean_up: Sequence[str] = ("true",),
    grace_seconds: float = 0,
    sample: Callable[[list[psutil.Process]], None] = lambda processes: None,
    on_line: Callable[[str, float], None] = lambda line, printed_at: None,
) -> Ended:
    """What it prints goes to `on_line`, and to `log` but for any secret. `sample` gets its processes now and then."""
    if cores:
        os.sched_setaffinity(0, cores)  # of this thread, which its children inherit
    sampled_at, peak = -math.inf, 0

    def give_up() -> bool:
        nonlocal peak, sampled_at
        now = time.monotonic()
        if now - sampled_at >= _SAMPLE_SECONDS:
            processes = _family(process.pid)
            peak, sampled_at = max(peak, _largest_bytes(processes)), now
            sample(processes)
        return stop() or now - started >= (timeout_seconds or math.inf)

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
        copier = threading.Thread(target=_copy, args=(process.stdout, log, on_line), daemon=True)
        copier.start()
        (status,) = supervise([process], give_up=give_up, grace_seconds=grace_seconds, with_groups=True)
        ended = Ended(status, time.monotonic() - started, peak)
    copier.join(10)
    return ended


def _family(pid: int) -> list[psutil.Process]:
    with suppress(psutil.Error):
        leader = psutil.Process(pid)
        return [leader, *leader.children(recursive=True)]
    return []


def _largest_bytes(processes: list[psutil.Process]) -> int:
    with suppress(psutil.Error):
        return max((each.memory_info().rss for each in processes), default=0)
    return 0


def _copy(output: BufferedReader, log: Path, on_line: Callable[[str, float], None]) -> None:
    with output, log.open("ab", buffering=0) as file:
        for line, printed_at in _timed_lines(output):
            on_line(text := os.fsdecode(line), printed_at)
            file.write(os.fsencode(redacted(text)))


def _timed_lines(output: BufferedReader) -> Iterator[tuple[bytes, float]]:
    """A progress bar's line is ended by the carriage return that begins the next, and was printed before that."""
    line, printed_at = b"", time.monotonic()
    while chunk := output.read1():
        for piece in chunk.splitlines(keepends=True):
            line, printed_at = line + piece, time.monotonic() if piece.strip() or not line else printed_at
            if piece.endswith((b"\r", b"\n")):
                yield line, printed_at
                line = b""
    if line:
        yield line, printed_at
