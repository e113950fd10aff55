"""Ranks as processes on this machine."""

import json
import os
import select
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Any

from rampup.errors import InputError, RunError
from rampup.faults.root_cause import DISK_FULL, first_failure
from rampup.faults.signals import ALL, stop_requests
from rampup.faults.watchdog import Watchdog
from rampup.runs.folder import RunFolder
from rampup.secrets import kept_secrets

MAX_DEVICES = 64


def require_devices(devices: int) -> None:
    if not 1 <= devices <= MAX_DEVICES:
        side = "over" if devices > 0 else "under"
        raise InputError(f"--devices {devices} is {side} the limit: one machine takes 1 to {MAX_DEVICES}.")


class LocalLauncher:
    """Has a `server` fork the ranks of each run. Closing the launcher, or its death, ends them all."""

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

    def run(self, folder: RunFolder, devices: int) -> bool:
        """Runs the folder's spec, and raises the first failure, if any. Returns whether it was asked to stop.

        A signal asks the ranks to save and stop. A second Ctrl-C ends them at once, and so does a stall.
        """
        require_devices(devices)
        folder.clear_ranks()
        watchdog, stall = Watchdog(folder, devices), None
        with stop_requests() as requests:
            self._send(folder=str(folder.path), devices=devices, secrets=kept_secrets())
            passed_on = 0
            while not select.select([self._replies], [], [], 0.1)[0]:
                if len(requests) > passed_on:
                    self._send(signal=signal.SIGKILL if requests.count(signal.SIGINT) > 1 else requests[-1])
                    passed_on = len(requests)
                if stall is None and (stall := watchdog.verdict()):
                    self._send(signal=signal.SIGKILL)
            stopped = bool(requests)
        if not (reply := self._replies.readline()):
            raise RunError("The process that starts the ranks has ended. If it printed why, that is above.")
        codes = {rank: code for rank, code in enumerate(json.loads(reply)) if code}
        failure = stall or first_failure(folder, devices, codes)
        if (
            stopped
            and not stall
            and any(not folder.failure(rank).exists() and code != DISK_FULL for rank, code in codes.items())
        ):
            raise KeyboardInterrupt
        if failure:
            raise failure.error()
        return stopped

    def close(self) -> None:
        self._server.communicate()
        self._replies.close()

    def _send(self, **request: Any) -> None:
        assert self._server.stdin is not None
        with suppress(BrokenPipeError):
            self._server.stdin.write(json.dumps(request).encode() + b"\n")
