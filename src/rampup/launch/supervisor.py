"""Watching child processes: passing signals on, and ending all when one fails, since the others would wait for it."""

import math
import os
import signal
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import Protocol

POLL_SECONDS = 0.02


class Child(Protocol):
    """The part of `subprocess.Popen` that supervising takes."""

    @property
    def pid(self) -> int: ...

    def poll(self) -> int | None: ...

    def send_signal(self, number: int, /) -> None: ...


def supervise(
    children: Sequence[Child],
    *,
    signals: Callable[[], Iterable[int]] = tuple,
    give_up: Callable[[], bool] = lambda: False,
    linger_seconds: float = 0,
    grace_seconds: float = 0,
    with_groups: bool = False,
) -> list[int | None]:
    """Waits until all children have ended, one has failed or the caller gives up. None is left running, come what may.

    Returns their exit statuses, with None for any that had to be ended.

    Args:
        signals: Is asked at each look for the signals to pass on.
        give_up: Is asked at each look whether to end them all.
        linger_seconds: How long the others may take to end by themselves, once one has failed.
        grace_seconds: How long they then have between TERM and KILL.
        with_groups: Each leads a process group, such as its decode workers, which is killed in the end.
    """
    deadline = math.inf
    try:
        while True:
            codes = [child.poll() for child in children]
            if any(codes):
                deadline = min(deadline, time.monotonic() + linger_seconds)
            if None not in codes or time.monotonic() >= deadline or give_up():
                return codes
            for number in signals():
                _signal_all(children, number)
            time.sleep(POLL_SECONDS)
    finally:
        end(children, grace_seconds, with_groups)


def end(children: Sequence[Child], grace_seconds: float = 0, with_groups: bool = False) -> None:
    """Ends the children that still run, and waits until they are gone."""
    if grace_seconds:
        _signal_all(children, signal.SIGTERM)
        _wait(children, grace_seconds)
    _signal_all(children, signal.SIGKILL)
    if with_groups:
        for child in children:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(child.pid, signal.SIGKILL)
    _wait(children, math.inf)


def relay(requests: Sequence[int], usual: int | None = None, impatient: int | None = None) -> Callable[[], list[int]]:
    """Makes the `signals` of `supervise` from a list that `stop_requests` adds to.

    Each is passed on as it is, or as `usual`. From the second Ctrl-C on it is passed on as `impatient`.
    """
    passed_on = 0

    def signals() -> list[int]:
        nonlocal passed_on
        new = requests[passed_on:]
        passed_on += len(new)
        replacement = impatient if impatient and requests.count(signal.SIGINT) > 1 else usual
        return [replacement or number for number in new]

    return signals


def _signal_all(children: Sequence[Child], number: int) -> None:
    for child in children:
        if child.poll() is None:
            child.send_signal(number)


def _wait(children: Sequence[Child], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while any(child.poll() is None for child in children) and time.monotonic() < deadline:
        time.sleep(POLL_SECONDS)
