"""Trying something in a forked process that is thrown away, so that it leaves no trace in this one."""

import fcntl
import os
import signal
import stat
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NoReturn, TypeVar

Value = TypeVar("Value")


def run_aside(function: Callable[[], Value], seconds: float) -> Value | None:
    """What `function` returns in a copy of this process. None if it raises, crashes or takes over `seconds`.

    Like a `DataLoader`'s worker, the copy has one thread and cannot use a GPU that this process has used.
    """
    receiver, sender = Pipe(duplex=False)
    if not (child := os.fork()):
        _answer(function, sender, seconds)
    sender.close()
    try:
        with receiver, suppress(EOFError):
            answer: Value | None = receiver.recv() if receiver.poll(seconds) else None
            return answer
        return None
    finally:
        os.kill(child, signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(child, 0)


def _answer(function: Callable[[], object], sender: Connection, seconds: float) -> NoReturn:
    try:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_REAL, seconds)  # In case the parent is killed meanwhile.
        _let_go_of_files()
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(1)  # OpenMP's threads are not forked, and would be waited for.
            torch.distributed.group.WORLD = None  # The connections to the other ranks are the parent's.
        sender.send(function())
    finally:
        os._exit(0)


def _let_go_of_files() -> None:
    """Output goes nowhere, and a file that is open for reading gets a position that the parent does not share."""
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    for path in list(Path("/proc/self/fd").glob("*")):
        with suppress(OSError):
            handle = int(path.name)
            if not stat.S_ISREG(os.fstat(handle).st_mode):
                continue
            access = fcntl.fcntl(handle, fcntl.F_GETFL) & os.O_ACCMODE
            if access == os.O_WRONLY:
                os.dup2(nowhere, handle)
                continue
            own = os.open(path, access)
            os.lseek(own, os.lseek(handle, 0, os.SEEK_CUR), os.SEEK_SET)
            os.dup2(own, handle)
            os.close(own)
