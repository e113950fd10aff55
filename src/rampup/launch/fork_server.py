"""A process that has imported the framework once, and forks the ranks of one run after another.

Importing torch takes seconds, often longer than a trial. A fork takes milliseconds and still gives each rank a
process of its own, with no memory, settings or devices left over from an earlier run.

The launcher writes one JSON object a line: with `folder`, `devices`, `cores`, `gpus` and `secrets` to start a run, and
with `signal` to pass a signal on. When a run has ended the server answers with the ranks' exit codes, null for any that
it had to end.
"""

import atexit
import errno
import json
import os
import select
import signal
import socket
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from rampup.distributed.rendezvous import LOOPBACK, loopback_interface
from rampup.faults.root_cause import DISK_FULL
from rampup.faults.signals import ALL, NOTICES, stop_requests
from rampup.launch.supervisor import end, supervise
from rampup.runs.folder import RunFolder
from rampup.world import World

RankMain = Callable[[RunFolder, World, socket.socket], int]

_LINGER_SECONDS = 0.3  # A rank that was killed can take longer to go than the others take to miss it.


def serve(rank_main: RankMain, replies: int) -> None:
    """Serves until the launcher closes its pipe or dies. No rank outlives that."""
    with suppress(EOFError, BrokenPipeError):
        while True:
            if "folder" in (request := _next_request()):
                os.environ.update(request["secrets"])
                codes = _run(rank_main, request, replies)
                os.write(replies, json.dumps(codes).encode() + b"\n")


def _next_request() -> Any:
    line = b""
    while not line.endswith(b"\n"):  # Unbuffered, so that `select` sees whatever is left.
        if not (byte := os.read(0, 1)):
            raise EOFError
        line += byte
    return json.loads(line)


def _signals() -> Iterator[int]:
    while select.select([0], [], [], 0)[0]:
        yield _next_request()["signal"]


@dataclass
class _Forked:
    pid: int
    code: int | None = None

    def poll(self) -> int | None:
        if self.code is None:
            ended, status = os.waitpid(self.pid, os.WNOHANG)
            self.code = os.waitstatus_to_exitcode(status) if ended else None
        return self.code

    def send_signal(self, number: int) -> None:
        os.kill(self.pid, number)


def _run(rank_main: RankMain, request: dict[str, Any], replies: int) -> list[int | None]:
    folder, devices = RunFolder(Path(request["folder"])), request["devices"]
    ranks: list[_Forked] = []
    with socket.create_server((LOOPBACK, 0)) as rendezvous:  # Held from the start, so no other job can take the port.
        try:
            for rank in range(devices):
                if not (pid := os.fork()):
                    os.close(replies)
                    _keep_to(request["cores"], request["gpus"])
                    _be_rank(rank_main, folder, World(rank, devices, rank, devices), rendezvous)
                ranks.append(_Forked(pid))
        except OSError:
            end(ranks, with_groups=True)
            raise
        return supervise(ranks, signals=_signals, linger_seconds=_LINGER_SECONDS, with_groups=True)


def _keep_to(cores: list[int], gpus: list[str]) -> None:
    if cores and hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, cores)
    if gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)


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
