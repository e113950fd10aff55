"""Decoding in worker processes, with torch's `DataLoader` as the pool."""

import atexit
import multiprocessing
import signal
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import torch
from torch.utils.data import DataLoader, Dataset

from rampup.errors import InputError

Task = TypeVar("Task")
Result = TypeVar("Result")


def read_in_workers(read: Callable[[Task], Result], tasks: Iterable[Task], workers: int) -> Iterator[Result]:
    """`map(read, tasks)`, in order and ahead of the consumer."""
    pool: DataLoader[Any] = DataLoader(
        _Tasks(read),
        sampler=tasks,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=workers,
        worker_init_fn=_ignore_term if callable(signal.getsignal(signal.SIGTERM)) else None,
        generator=torch.Generator(),  # Otherwise starting the pool would draw from the model's generator.
        # Forked workers inherit the source, so lambdas and local classes need no pickling.
        multiprocessing_context="fork" if "fork" in multiprocessing.get_all_start_methods() else None,
    )
    results: Any = iter(pool)
    # Left to the garbage collector, they could still be there at exit, where Python sends them TERM and waits.
    atexit.register(stop := results._shutdown_workers)
    try:
        for result in results:
            if isinstance(result, InputError):
                raise result
            yield result
    finally:
        atexit.unregister(stop)
        stop()


class _Tasks(Dataset[Any]):
    def __init__(self, read: Callable[[Any], Any]) -> None:
        self._read = read

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._read(index)
        except InputError as error:  # The pool would put a whole stack into its message.
            return error


def _unchanged(result: Any) -> Any:
    return result


def _ignore_term(worker: int) -> None:
    """Slurm signals every process. A parent that handles TERM still needs its workers to reach a safe point."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
