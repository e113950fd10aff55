"""Of all that went wrong on all ranks, the one thing that was the cause."""

import errno
import json
import signal
import time
from collections.abc import Mapping
from contextlib import suppress

from rampup.faults.heartbeat import read_beats
from rampup.faults.watchdog import last_stack
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure

DISK_FULL = errno.ENOSPC  # The exit status of a rank that had no room even to say so.


def first_failure(folder: RunFolder, size: int, codes: Mapping[int, int] | None = None) -> Failure | None:
    """A rank's own error comes before the complaints of those that lost it. `codes` are exit statuses, if known."""
    if folder.cause.exists() and folder.cause.stat().st_size:
        return Failure.read(folder.cause)
    failures = {rank: Failure.read(folder.failure(rank)) for rank in range(size) if folder.failure(rank).exists()}
    for rank, code in (codes or {}).items():
        if code and rank not in failures:
            return _death(folder, size, rank, code)
    first = min(failures.values(), key=lambda failure: (failure.kind == "lost_peer", failure.time), default=None)
    # A rank that is alive would have noticed the loss and said so, as its peers did.
    dead = [rank for rank in range(size) if not folder.failure(rank).exists()]
    if first and first.kind == "lost_peer" and dead:
        return _death(folder, size, dead[0], None)
    return first


def _death(folder: RunFolder, size: int, rank: int, code: int | None) -> Failure:
    if code == DISK_FULL:
        message = f"The disk that holds {folder.path} is full. Free some space, and repeat the command with --resume."
        return Failure(kind="failed", message=message, time=time.time())
    beat = read_beats(folder, size).get(rank)
    who = beat.who if beat else f"Rank {rank}"
    when = f"after step {max(_last_step(folder), beat.step - 1 if beat else 0):,}"
    if code == -signal.SIGKILL:
        message = f"{who} was killed {when}, most likely for want of memory. Try a smaller micro_batch_size."
        return Failure(kind="out_of_memory", message=message, time=time.time())
    how = "died" if code is None else f"ended with exit status {code}"
    if code is not None and code < 0:
        how = f"ended with signal {-code} ({signal.strsignal(-code)})"
    stack = last_stack(folder, rank) or " It left no stack, as when it is killed for want of memory."
    return Failure(kind="failed", message=f"{who} {how} {when}. See {folder.log(rank)}.{stack}", time=time.time())


def _last_step(folder: RunFolder) -> int:
    with suppress(OSError), folder.events.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 2**14))
        for line in reversed(file.read().splitlines()):
            with suppress(ValueError, KeyError, TypeError):
                return int(json.loads(line)["step"])
    return 0
