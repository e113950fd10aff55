"""Running an iterator ahead of its consumer, in a thread."""

import threading
import weakref
from collections.abc import Callable, Generator, Iterator
from queue import SimpleQueue
from typing import Any, TypeVar

Item = TypeVar("Item")

_END = object()


def prefetched(
    items: Iterator[Item], depth: int, size: Callable[[Item], int] = lambda item: 1
) -> Generator[Item, None, None]:
    """Yields `items`, which are made ahead until their sizes add up to `depth`.

    An error arrives where its item would have. Closing the generator, dropping it, or the end of the program ends
    the thread, once it has made the item that it is working on.
    """
    made: SimpleQueue[Any] = SimpleQueue()  # the items, then any error, then `_END`
    taken: SimpleQueue[int | None] = SimpleQueue()  # their sizes, or None to end the thread

    def make() -> None:
        room = max(1, depth)
        try:
            for item in items:
                room -= size(item)
                made.put(item)
                while room <= 0 or not taken.empty():
                    freed = taken.get()
                    if freed is None:
                        return
                    room += freed
        except BaseException as error:
            made.put(error)
        finally:
            made.put(_END)

    def end_thread() -> None:
        taken.put(None)
        if thread.is_alive() and thread is not threading.current_thread():  # In a forked child it is not alive.
            thread.join()

    thread = threading.Thread(target=make, name="rampup-prefetch", daemon=True)
    thread.start()
    stop = weakref.finalize(thread, end_thread)  # This also runs at exit, before Python tears libraries down.
    try:
        while (item := made.get()) is not _END:
            if isinstance(item, BaseException):
                raise item
            taken.put(size(item))
            yield item
    finally:
        stop()
