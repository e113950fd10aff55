"""Turning signals into requests to stop at the next safe point."""

import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

# A scheduler's notice that time is nearly up. By default these would end the process at once.
NOTICES = (signal.SIGUSR1, signal.SIGUSR2)
ALL = (signal.SIGINT, signal.SIGTERM, *NOTICES)

_requests: list[int] = []
_listeners = 0


@contextmanager
def stop_requests(numbers: Sequence[signal.Signals] = ALL, impatient: bool = False) -> Iterator[list[int]]:
    """A list that gains an entry with each signal, and that holds those which an enclosing call has noted.

    If `impatient`, a second Ctrl-C raises `KeyboardInterrupt`.
    """
    global _listeners

    def note(number: int, frame: object) -> None:
        if impatient and number == signal.SIGINT and number in _requests:
            raise KeyboardInterrupt
        _requests.append(number)

    numbers = numbers if threading.current_thread() is threading.main_thread() else ()
    previous = {number: signal.signal(number, note) for number in numbers}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
    _listeners += 1
    try:
        yield _requests
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
        if not (_listeners := _listeners - 1):
            _requests.clear()


def is_preemption(requests: Sequence[int]) -> bool:
    """Whether a scheduler, and not a person at a terminal, asked."""
    return any(number != signal.SIGINT for number in requests)
