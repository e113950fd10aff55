"""Ranks as processes on this machine."""

import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rampup.errors import InputError, RunError
from rampup.faults.root_cause import DISK_FULL, first_failure
from rampup.faults.signals import ALL, stop_requests
from rampup.faults.watchdog import Watchdog
from rampup.launch.supervisor import POLL_SECONDS, relay
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure
from rampup.secrets import kept_secrets

MAX_DEVICES = 64


def require_devices(devices: int) -> None:
    if not 1 <= devices <= MAX_DEVICES:
        side = "over" if devices > 0 else "under"
        raise InputError(f"--devices {devices} is {side} the limit: one machine takes 1 to {MAX_DEVICES}.")


class LocalLauncher:
    """Has the fork server start the ranks of each run. Closing the launcher, or its death, ends them all."""

    def __init__(self) -> None:
        reading, writing = os.pipe()
        self._replies = os.fdopen(reading, "rb")
        # The server inherits this, since Slurm signals every process of a job, and only the ranks should act on it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, ALL)
        self._server = subprocess.Popen(
            # -P keeps a stray `random.py` in the working folder from shadowing the standard library.
            [sys.executable, "-u", "-P", "-m", "rampup.engine", str(writing)],
            stdin=subprocess.PIPE,
            stdout=2,
            bufsize=0,
            pass_fds=[writing],
            start_new_session=True,  # Ctrl-C reaches the ranks through the launcher alone.
        )
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.close(writing)

    def run(self, folder: RunFolder, devices: int, cores: Sequence[int] = (), gpus: Sequence[str] = ()) -> None:
        """Runs the folder's spec, and raises the first failure, if any.

        The ranks see only the `cores` and `gpus`, if there are any. A signal asks the ranks to save and stop.
        A second Ctrl-C ends them at once, and so does a stall.
        """
        require_devices(devices)
        folder.clear_ranks()
        watchdog = Watchdog(folder, devices)
        stall: Failure | None = None
        with stop_requests() as requests:
            asked = relay(requests, impatient=signal.SIGKILL)
            self._send(folder=str(folder.path), devices=devices, cores=cores, gpus=gpus, secrets=kept_secrets())
            while not select.select([self._replies], [], [], POLL_SECONDS)[0]:
                for number in asked():
                    self._send(signal=number)
                if stall is None and (stall := watchdog.verdict()):
                    self._send(signal=signal.SIGKILL)
            stopped = bool(requests)
        if not (reply := self._replies.readline()):
            raise RunError("The process that starts the ranks has ended. If it printed why, that is above.")
        if stall:
            raise stall.error()
        codes = {rank: code for rank, code in enumerate(json.loads(reply)) if code}
        unexplained = [rank for rank, code in codes.items() if code != DISK_FULL and not folder.failure(rank).exists()]
        if stopped and unexplained:  # The signal came before they listened for it, or was the second Ctrl-C.
            raise KeyboardInterrupt
        if failure := first_failure(folder, devices, codes):
            raise failure.error()

    def close(self) -> None:
        self._server.communicate()
        self._replies.close()

    def _send(self, **request: Any) -> None:
        assert self._server.stdin is not None
        with suppress(BrokenPipeError):
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
