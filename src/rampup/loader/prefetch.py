"""Running an iterator ahead of its consumer, in a thread or in worker processes."""

import atexit
import multiprocessing
import signal
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

from rampup.errors import InputError

Item = TypeVar("Item")
Task = TypeVar("Task")


def prefetched(
    items: Iterator[Item], depth: int, size: Callable[[Item], int] = lambda item: 1
) -> Generator[Item, None, None]:
    """Yields `items`, which are made ahead until their sizes add up to `depth`.

    An error arrives where its item would have. Closing the generator, dropping it, or the end of the program ends
    the thread, once it has made the item that it is working on.
    """
    made: SimpleQueue[Any] = SimpleQueue()  # each item with its size, then any error, then None
    taken: SimpleQueue[int | None] = SimpleQueue()  # their sizes, or None to end the thread

    def make() -> None:
        room = max(1, depth)
        try:
            for item in items:
                needed = size(item)
                made.put((item, needed))
                room -= needed
                while room <= 0 or not taken.empty():
                    freed = taken.get()
                    if freed is None:
                        return
                    room += freed
        except BaseException as error:
            made.put(error)
        finally:
            made.put(None)

    def end_thread() -> None:
        taken.put(None)
        if thread.is_alive() and thread is not threading.current_thread():  # In a forked child it is not alive.
            thread.join()

    thread = threading.Thread(target=make, name="rampup-prefetch", daemon=True)
    thread.start()
    stop = weakref.finalize(thread, end_thread)  # This also runs at exit, before Python tears libraries down.
    try:
        while (entry := made.get()) is not None:
            if isinstance(entry, BaseException):
                raise entry
            item, freed = entry
            taken.put(freed)
            yield item
    finally:
        stop()


def read_in_workers(read: Callable[[Task], Item], tasks: Iterable[Task], workers: int) -> Iterator[Item]:
    """`map(read, tasks)`, in order and ahead of the consumer, with torch's `DataLoader` as the pool."""
    import torch

    dataset: Any = _Tasks(read)
    pool = torch.utils.data.DataLoader(
        dataset,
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


class _Tasks:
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
