"""Reading one epoch in lanes."""

from itertools import chain, zip_longest
from typing import Any, NamedTuple

import numpy as np

from rampup.loader.collecting import Collector
from rampup.loader.columns import Columns
from rampup.loader.lanes import Lanes, Layout, Numbers, Piece
from rampup.loader.order import Span
from rampup.loader.parquet.fetching import MOST_GROUPS_AHEAD
from rampup.loader.parquet.folding import Folded
from rampup.loader.parquet.source import Parquet
from rampup.world import World


class _Sheet(NamedTuple):
    """One window of some lanes, side by side."""

    columns: Columns
    rows: Numbers
    starts: Numbers  # where each lane's rows begin, or -1 for a lane that is not here


class LaneReader:
    """Holds the current window of the lanes that it is asked for, and the piece that each of them is in."""

    def __init__(self, source: Parquet, rows: range, layout: Layout, seed: int | None, epoch: int) -> None:
        self._source = source
        self._lanes = Lanes(source.group_rows, rows, layout, seed, epoch)
        self._window = range(0)
        self._sheets: list[_Sheet] = []
        self._used = np.zeros(layout.lanes, dtype=np.bool_)  # in this window
        self._expected = self._used.copy()
        self._pieces: dict[Piece, Folded] = {}
        self._current: dict[int, Piece] = {}  # by lane

    def places(self, span: Span, world: World) -> Numbers:
        return self._lanes.places(span, world)

    def read(self, places: Numbers) -> tuple[dict[str, Any], Numbers]:
        depths, lanes = places >> (self._lanes.count.bit_length() - 1), places & (self._lanes.count - 1)
        parts = []
        pending = np.arange(len(places))
        while len(pending):
            self._move_to(self._lanes.window_at(int(depths.min())))
            here: Any = slice(None) if depths.max() < self._window.stop else depths < self._window.stop
            parts += self._from_window(depths[here], lanes[here], pending[here])
            later: Any = slice(0) if isinstance(here, slice) else ~here
            depths, lanes, pending = depths[later], lanes[later], pending[later]
        if len(parts) == 1:
            return parts[0][:2]
        batches, rows, positions = zip(*parts, strict=True)
        order = np.concatenate(positions).argsort()
        joined = Collector(len(places))
        for batch in batches:
            joined.add(batch)
        return joined.finish().take(order), np.concatenate(rows)[order]

    def _move_to(self, window: range) -> None:
        if window != self._window:
            self._window, self._sheets = window, []
            self._cycle, self._phases = self._lanes.shuffle(window)
            self._expected, self._used = self._used, np.zeros_like(self._used)
            for lane in [lane for lane in self._current if not self._expected[lane]]:
                self._leave(lane)

    def _from_window(
        self, depths: Numbers, lanes: Numbers, positions: Numbers
    ) -> list[tuple[dict[str, Any], Numbers, Numbers]]:
        self._used[lanes] = True
        missing = self._used | self._expected
        for sheet in self._sheets:
            missing &= sheet.starts < 0
        if (missing & self._used).any():
            self._sheets.append(self._sheet(np.flatnonzero(missing).tolist()))
        within = self._cycle.take(depths + self._phases.take(lanes))
        parts = []
        for sheet in self._sheets:
            starts = sheet.starts.take(lanes)
            here: Any = slice(None) if len(self._sheets) == 1 else starts >= 0
            if len(chosen := starts[here] + within[here]):
                parts.append((sheet.columns.take(chosen), sheet.rows.take(chosen), positions[here]))
        return parts

    def _read_ahead(self, lanes: list[int]) -> None:
        """Asks for this window's groups in the order of their decoding, and then for each lane's next ones in turn."""
        files, stop = self._source.files, self._window.stop
        rows = min(
            MOST_GROUPS_AHEAD * self._source.group_rows.mean(), files.read_ahead.most_bytes / self._source.row_bytes
        )
        later = range(stop, stop + max(len(self._window), int(rows / len(lanes))))
        now = chain(*(self._lanes.stretches(lane, self._window) for lane in lanes))
        then = chain(*zip_longest(*(self._lanes.stretches(lane, later) for lane in lanes)))
        pieces = (each[0] for each in chain(now, then) if each)
        files.expect(files.groups[piece.group] for piece in pieces if not piece.rows and piece not in self._pieces)

    def _sheet(self, lanes: list[int]) -> _Sheet:
        if self._source.files.has_objects:
            self._read_ahead(lanes)
        stretches = [(lane, *each) for lane in lanes for each in self._lanes.stretches(lane, self._window)]
        sizes = np.zeros(self._lanes.count, dtype=np.int64)
        for lane, _, rows in stretches:
            sizes[lane] += len(rows)
        columns = self._source.joined((self._stretch(*each) for each in stretches), len(stretches), int(sizes.sum()))
        numbers = np.concatenate([np.arange(rows.start, rows.stop) for _, _, rows in stretches])
        return _Sheet(columns, numbers, np.where(sizes, sizes.cumsum() - sizes, -1))

    def _stretch(self, lane: int, piece: Piece, rows: range) -> Folded:
        """The last rows of a whole group are copied, so that it is freed before the lane's next one is decoded."""
        decoded, start, stop = self._enter(lane, piece), rows.start - piece.first, rows.stop - piece.first
        is_last = start == 0 if lane % 2 else stop == len(decoded.numbers)
        return decoded.between(start, stop, copy=is_last and not piece.rows)

    def _enter(self, lane: int, piece: Piece) -> Folded:
        if self._current.get(lane) != piece:
            self._leave(lane)
            self._current[lane] = piece
        if piece not in self._pieces:
            self._pieces[piece] = self._source.decode(piece)
        return self._pieces[piece]

    def _leave(self, lane: int) -> None:
        if (piece := self._current.pop(lane, None)) and piece not in self._current.values():
            del self._pieces[piece]
