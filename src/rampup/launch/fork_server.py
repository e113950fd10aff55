"""A process that has imported the framework once, and forks the ranks of one run after another.

Importing torch takes seconds, often longer than a trial. A fork takes milliseconds and still gives each rank a
process of its own, with no memory, settings or devices left over from an earlier run.

The launcher writes one JSON object a line: `{"folder": ..., "devices": ..., "secrets": ...}` to start a run, and
`{"signal": ...}` to pass a signal on. When a run has ended the server answers with the ranks' exit codes, null for any
that it had to end.
"""

import atexit
import errno
import json
import math
import os
import select
import signal
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn

from rampup.distributed.rendezvous import loopback_interface
from rampup.faults.root_cause import DISK_FULL
from rampup.faults.signals import ALL, NOTICES, stop_requests
from rampup.runs.folder import RunFolder
from rampup.world import World

RankMain = Callable[[RunFolder, World, socket.socket], int]

_POLL_SECONDS, _LAST_SECONDS = 0.01, 0.3


def serve(rank_main: RankMain, replies: int) -> None:
    """Serves until the launcher closes its pipe or dies. No rank outlives that."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            if "folder" in (request := _next_request()):
                os.environ.update(request["secrets"])
                codes = _supervise(rank_main, RunFolder(Path(request["folder"])), request["devices"], replies)
                os.write(replies, json.dumps(codes).encode() + b"\n")


def _next_request() -> Any:
    line = b""
    while not line.endswith(b"\n"):  # Unbuffered, so that `select` sees whatever is left.
        if not (byte := os.read(0, 1)):
            raise EOFError
        line += byte
    return json.loads(line)


def _supervise(rank_main: RankMain, folder: RunFolder, devices: int, replies: int) -> list[int | None]:
    """Ends all ranks as soon as one fails, since the others would wait for it for ever.

    It waits a moment first, because a rank that was killed can take longer to go than the others take to miss it.
    """
    pids: list[int] = []
    codes: dict[int, int] = {}
    with socket.create_server(
        ("127.0.0.1", 0)
    ) as rendezvous:  # Held from the start, so no other job can take the port.
        try:
            for rank in range(devices):
                if not (pid := os.fork()):
                    os.close(replies)
                    _be_rank(rank_main, folder, World(rank, devices, rank, devices), rendezvous)
                pids.append(pid)
            deadline = math.inf
            while len(codes) < devices and time.monotonic() < deadline:
                number = _next_request()["signal"] if select.select([0], [], [], _POLL_SECONDS)[0] else None
                for pid in set(pids) - set(codes):
                    if number:
                        os.kill(pid, number)
                    ended, status = os.waitpid(pid, os.WNOHANG)
                    if ended:
                        codes[pid] = os.waitstatus_to_exitcode(status)
                        deadline = min(deadline, time.monotonic() + _LAST_SECONDS if codes[pid] else math.inf)
        finally:
            for pid in pids:
                if pid not in codes:
                    os.kill(pid, signal.SIGKILL)
                    os.waitpid(pid, 0)
                with suppress(ProcessLookupError, PermissionError):
                    os.killpg(pid, signal.SIGKILL)  # Its decode workers.
    return [codes.get(pid) for pid in pids]


def _be_rank(rank_main: RankMain, folder: RunFolder, world: World, rendezvous: socket.socket) -> NoReturn:
    code = 1
    try:
        os.setpgrp()
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        log = os.open(folder.log(world.rank), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(RANK=str(world.rank), LOCAL_RANK=str(world.local_rank), WORLD_SIZE=str(world.size))
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
        with stop_requests(NOTICES):
            signal.pthread_sigmask(signal.SIG_UNBLOCK, ALL)
            code = rank_main(folder, world, rendezvous)
        if code == 0:  # After a failure, an orderly exit could wait for ever on ranks that are inside a collective.
            atexit._run_exitfuncs()
    except OSError as error:
        code = DISK_FULL if error.errno in (errno.ENOSPC, errno.EDQUOT) else code
    finally:
        os._exit(code)
