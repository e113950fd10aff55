"""Running an iterator ahead of its consumer, in a thread."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Generator, Iterator
from typing import Generic, TypeVar

Item = TypeVar("Item")


def prefetched(
    items: Iterator[Item], depth: int, size: Callable[[Item], int] = lambda item: 1
) -> Generator[Item, None, None]:
    """Yields `items`, which are made ahead until their sizes add up to `depth`.

    An error arrives where its item would have. Closing the generator, dropping it, or the end of the program ends
    the thread, once it has made the item that it is working on.
    """
    ahead = _Ahead(items, depth, size)
    stop = weakref.finalize(ahead, ahead.stop)  # This also runs at exit, before Python tears libraries down.
    try:
        yield from ahead
    finally:
        stop()


class _Ahead(Generic[Item]):
    def __init__(self, items: Iterator[Item], depth: int, size: Callable[[Item], int]) -> None:
        self._ready: deque[tuple[Item, int]] = deque()
        self._room = max(1, depth)
        self._ended = False
        self._error: BaseException | None = None
        self._changed = threading.Condition()
        self._thread = threading.Thread(target=self._make, args=(items, size), name="rampup-prefetch", daemon=True)
        self._thread.start()

    def __iter__(self) -> Iterator[Item]:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._ready or self._ended)
                if not self._ready:
                    break
                item, size = self._ready.popleft()
                self._room += size
                self._changed.notify()
            yield item
        if self._error:
            raise self._error

    def stop(self) -> None:
        if self._thread.is_alive():  # In a forked child it is not.
            self._end()
            if self._thread is not threading.current_thread():
                self._thread.join()

    def _make(self, items: Iterator[Item], size: Callable[[Item], int]) -> None:
        try:
            for item in items:
                with self._changed:
                    self._ready.append((item, size(item)))
                    self._room -= self._ready[-1][1]
                    self._changed.notify()
                    self._changed.wait_for(lambda: self._room > 0 or self._ended)
                    if self._ended:
                        return
        except BaseException as error:
            self._error = error
        finally:
            self._end()

    def _end(self) -> None:
        with self._changed:
            self._ended = True
            self._changed.notify_all()
