"""Parquet in a bucket. A request is slow to begin, so many are made at once, and before their bytes are needed."""

import os
import threading
from collections import deque
from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import NamedTuple

import pyarrow.parquet as pq

from rampup.buckets import REQUESTS_AT_ONCE, Address, Object

MOST_GROUPS_AHEAD = 4 * REQUESTS_AT_ONCE

_USUAL_FOOTER_BYTES = 2**16
_JOINED_GAP_BYTES = 2**16  # To read so few bytes between two columns is quicker than a second request.


class Ends(NamedTuple):
    source: Object
    head: bytes
    tail: bytes  # the footer, and some bytes before it
    footer: bytes  # with the length and the mark that end the file


def read_ends(address: Address, sampled: int) -> Ends:
    source = Object(address)
    size = source.size
    (tail,) = source.read_any_version([range(max(0, size - sampled - _USUAL_FOOTER_BYTES), size)])
    footer_bytes = 8 + int.from_bytes(tail[-8:-4], "little") * tail.endswith(b"PAR1")
    if len(tail) < min(size, footer_bytes + sampled):
        (tail,) = source.read_any_version([range(max(0, size - footer_bytes - sampled), size)])
    head = tail[:sampled] if len(tail) == size else source.read_any_version([range(sampled)])[0]
    return Ends(source, head, tail, tail[-footer_bytes:])


class Chunks(NamedTuple):
    """Where the chosen columns of one row group lie."""

    source: Object
    spans: tuple[range, ...]

    @classmethod
    def of(cls, source: Object, group: pq.RowGroupMetaData, columns: Iterable[int]) -> "Chunks":
        chunks = map(group.column, columns)
        places = [(each.dictionary_page_offset or each.data_page_offset, each.total_compressed_size) for each in chunks]
        spans: list[range] = []
        for start, size in sorted(places):
            joins = spans and start - spans[-1].stop < _JOINED_GAP_BYTES
            spans.append(range(spans.pop().start if joins else start, start + size))
        return cls(source, tuple(spans))

    @property
    def size(self) -> int:
        return sum(map(len, self.spans))

    def fetch(self) -> dict[int, bytes]:
        return dict(zip((span.start for span in self.spans), self.source.read(self.spans), strict=True))


class ReadAhead:
    """Fetches row groups in the order in which they are expected, and holds at most so many bytes of them."""

    def __init__(self, most_bytes: int) -> None:
        self.most_bytes, self._process, self._lock = most_bytes, os.getpid(), threading.Lock()
        self._waiting: deque[Chunks] = deque()
        self._begun: dict[Chunks, Future[dict[int, bytes]]] = {}

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return ReadAhead, (self.most_bytes,)

    def expect(self, groups: Sequence[Chunks]) -> None:
        """Whatever else was expected before is dropped."""
        wanted = dict.fromkeys(each for each in groups if each.size <= self.most_bytes)
        with self._own_lock():
            for each in self._begun.keys() - wanted.keys():
                self._begun.pop(each).cancel()
            self._waiting = deque(each for each in wanted if each not in self._begun)
            self._begin_more()

    def take(self, group: Chunks) -> dict[int, bytes]:
        """Gives nothing of a group that is too large to hold, which is then read as it is decoded."""
        with self._own_lock():
            begun = self._begun.pop(group, None)
            if not begun and group in self._waiting:
                self._waiting.remove(group)
            self._begin_more()
        try:
            return begun.result() if begun else group.fetch() if group.size <= self.most_bytes else {}
        except BaseException:
            self.expect([])
            raise

    def _begin_more(self) -> None:
        room = self.most_bytes - sum(each.size for each in self._begun)
        while self._waiting and len(self._begun) < MOST_GROUPS_AHEAD and (room := room - self._waiting[0].size) >= 0:
            group = self._waiting.popleft()
            self._begun[group] = _pool(self._process).submit(group.fetch)

    def _own_lock(self) -> threading.Lock:
        """A forked process has none of its parent's threads, so it starts anew."""
        if self._process != os.getpid():
            vars(self).update(vars(ReadAhead(self.most_bytes)))
        return self._lock


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(REQUESTS_AT_ONCE, thread_name_prefix="rampup-read-ahead")
