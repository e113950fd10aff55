"""How a rank that another launcher started ends with the others, so that the cause is told once and nothing lingers.

No process of rampup's stands above such ranks, so they agree through the run folder: the first to create
`failure.json` tells the cause, and all others leave in silence.
"""

import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import NoReturn

from rampup.errors import InputError, RunError, silenced
from rampup.faults.exceptions import as_failure
from rampup.faults.root_cause import first_failure
from rampup.faults.signals import stop_requests
from rampup.faults.watchdog import Watchdog
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure
from rampup.world import World


@contextmanager
def ending_together(folder: RunFolder, world: World) -> Iterator[None]:
    member = _Member(folder, world, os.dup(2))
    # A launcher sends TERM to the others as soon as one rank is gone, and they have yet to say which it was.
    with _output_kept_apart(folder, world), stop_requests([signal.SIGTERM]):
        threading.Thread(target=member.watch, name="rampup-watch", daemon=True).start()
        try:
            yield
        except Exception as error:
            member.leaving.acquire()
            raise member.settle(as_failure(error, world, folder)) from error
        finally:
            member.done.set()


class _Member:
    def __init__(self, folder: RunFolder, world: World, terminal: int) -> None:
        self._folder, self._world, self._terminal = folder, world, terminal
        self._poll_seconds = min(2, max(0.15, world.size / 50))  # Large jobs go easy on the shared disk.
        self.done, self.leaving = threading.Event(), threading.Lock()

    def watch(self) -> None:
        """The main thread may be stuck in a collective for good, so this one ends the process."""
        world, folder = self._world, self._folder
        watchdog = Watchdog(folder, world.size) if world.rank in (0, world.size - 1) else None
        while not self.done.wait(self._poll_seconds):
            failure = watchdog and watchdog.verdict()
            if folder.trouble.exists() or not folder.spec.exists():
                failure = Failure(kind="lost_peer", message="Another rank has failed.", time=time.time())
            if failure and not self.done.wait(self._poll_seconds) and self.leaving.acquire(blocking=False):
                self._exit(self.settle(failure))

    def settle(self, failure: Failure) -> Exception:
        folder = self._folder
        with suppress(RunError, OSError):
            failure.write(folder.failure(self._world.rank))
            folder.trouble.touch()
        if failure.kind == "lost_peer":
            time.sleep(3 * self._poll_seconds)  # Whoever has not spoken by then is dead.
            with suppress(InputError):
                failure = first_failure(folder, self._world.size) or failure
        try:
            os.close(os.open(folder.cause, os.O_CREAT | os.O_EXCL))
            failure.write(folder.cause)
        except (FileExistsError, FileNotFoundError):
            time.sleep(0.5)  # A launcher ends all ranks when one exits, and the cause must be out by then.
            return silenced(failure.error())
        except (RunError, OSError):
            pass
        return failure.error()

    def _exit(self, error: Exception) -> NoReturn:
        if not getattr(error, "silent", False):
            os.write(self._terminal, f"Error: {error}\n".encode(errors="replace"))
        os._exit(2 if isinstance(error, InputError) else 1)


@contextmanager
def _output_kept_apart(folder: RunFolder, world: World) -> Iterator[None]:
    """What rank 0 prints goes to stderr, which leaves stdout to the result, and what the others print to their logs."""
    with ExitStack() as stack:
        target = stack.enter_context(folder.log(world.rank).open("ab")).fileno() if world.rank else 2
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            stack.callback(os.close, kept := os.dup(number))
            stack.callback(os.dup2, kept, number)
            stack.callback(stream.flush)
            os.dup2(target, number)
        yield
