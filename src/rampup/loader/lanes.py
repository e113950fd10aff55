"""The order of rows for data that is streamed: a pure function of (seed, epoch, row groups, layout).

The row groups are shuffled and laid end to end, and that line is cut into lanes of equal length. Each lane is shuffled
one window at a time, and the epoch takes a row from each lane in turn. A rank gets neighbouring lanes, so it decodes
only its own stretch of the line.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from rampup.loader.order import Span
from rampup.loader.randomness import hashes, key
from rampup.world import World

Numbers = NDArray[np.int64]

USUAL_LANES = 64  # With fewer, a world size that does not divide them decodes over a tenth of the data twice.
MOST_SCRATCH_BYTES = 16 * 2**30

_MOST_LANES = 256
_WINDOW_ROWS = 4096


class Sized(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def bytes(self) -> int: ...


class Layout(NamedTuple):
    """All that the memory budget decides about the order. It is saved with the position."""

    lanes: int  # a power of two
    window: int  # the rows of one lane that are shuffled together
    # Runs of (the first row group, the rows of a piece). A group that is too large to hold goes to scratch and counts
    # as many groups, its pieces. 0 rows means that groups stay whole.
    cuts: Sequence[Sequence[int]]

    def piece_rows(self, groups: int) -> Numbers:
        firsts, rows = np.array(self.cuts, dtype=np.int64).T
        each: Numbers = rows.repeat(np.diff(firsts, append=groups))
        return each


def plan_layout(groups: Sequence[Sized], budget: int, shuffle: bool) -> Layout | None:
    """None if the data fits the budget, with room to copy it once.

    Otherwise half of the budget holds one row group for each lane, and the rest is for windows and for decoding.
    """
    rows, sizes = np.array([(group.rows, group.bytes) for group in groups]).T
    if 2 * sizes.sum() <= budget:
        return None

    def allowance(lanes: int) -> int:
        return budget // (2 * (lanes + 2))

    def scratch_bytes(lanes: int) -> int:
        """Beyond those of groups that even a single lane could not hold."""
        return int(sizes[(sizes > allowance(lanes)) & (sizes <= allowance(1))].sum())

    lanes = USUAL_LANES if shuffle else 1
    while scratch_bytes(lanes) > MOST_SCRATCH_BYTES:
        lanes //= 2
    while USUAL_LANES <= lanes < _MOST_LANES and len(groups) >= 8 * lanes and sizes.max() <= allowance(2 * lanes):
        lanes *= 2
    window = min(_WINDOW_ROWS, int(budget / 16 / lanes * rows.sum() / sizes.sum()))
    fitting = (rows * (allowance(lanes) / 4 / sizes)).clip(1, _WINDOW_ROWS)
    pieces = np.where(sizes > allowance(lanes), 2 ** np.log2(fitting).astype(np.int64), 0)
    changes = np.flatnonzero(np.diff(pieces, prepend=-1))
    return Layout(lanes, max(1, window), np.column_stack([changes, pieces[changes]]).tolist())


class Piece(NamedTuple):
    """What is decoded in one go: a row group, or one part of a group in scratch."""

    group: int
    part: int
    rows: int  # of each part, or 0 for a whole group
    first: int  # the number of its first row in the source


class Lanes:
    """One epoch's order of some consecutive rows. Without a seed there is one lane, in file order.

    A *place* is `depth * lanes + lane`. The row at a place is in the same window of that lane as `depth` is.
    """

    def __init__(self, group_rows: Numbers, rows: range, layout: Layout, seed: int | None, epoch: int) -> None:
        self.count, self._window, self._seed, self._epoch = layout.lanes, layout.window, seed, epoch
        self._lay_out(group_rows, rows, layout)
        # Lanes take their turns in bit-reversed order. Any run of positions is then spread evenly along the line, and
        # for 2, 4, 8... ranks every W-th position falls in the same stretch of it.
        bits = self.count.bit_length() - 1
        self._turns = np.array([int(f"{lane:0{bits}b}"[::-1], 2) for lane in range(self.count)])
        self._depth, extra = divmod(len(rows), self.count)
        self._lane_edges = np.append(0, (self._depth + (self._turns < extra)).cumsum())

    def _lay_out(self, group_rows: Numbers, rows: range, layout: Layout) -> None:
        piece_rows = layout.piece_rows(len(group_rows))
        parts = np.where(piece_rows, -(-group_rows // piece_rows.clip(min=1)), 1)
        group = np.arange(len(group_rows)).repeat(parts)
        part = np.arange(len(group)) - (parts.cumsum() - parts)[group]
        first = (group_rows.cumsum() - group_rows)[group] + part * piece_rows[group]
        starts, stops = first.clip(min=rows.start), np.append(first[1:], group_rows.sum()).clip(max=rows.stop)
        line = np.flatnonzero(starts < stops)
        if self._seed is not None:
            line = line[hashes(line, key(self._seed, self._epoch, "line")).argsort()]
        self._pieces = np.column_stack([group, part, piece_rows[group], first, starts])[line]
        self._piece_edges = np.append(0, (stops - starts)[line].cumsum())

    def places(self, span: Span, world: World) -> Numbers:
        """A rank's share of a global batch, which is sorted by lane and cut into slices equal to within a row."""
        depths = -((self._turns - span.start) // self.count)
        counts = -((self._turns - span.stop) // self.count) - depths
        edges = np.append(0, counts.cumsum())
        if self.count % world.size == 0:
            each = self.count // world.size
            start, stop = edges[world.rank * each], edges[(world.rank + 1) * each]
        else:
            _, start, stop, _ = Span(0, 0, span.stop - span.start).share(world)
        places: Numbers = ((depths - edges[:-1]) * self.count + np.arange(self.count)).repeat(
            np.diff(edges.clip(start, stop))
        )
        places += np.arange(start * self.count, stop * self.count, self.count)
        return places

    def window_at(self, depth: int) -> range:
        """The depths of the window that holds `depth`. The one row by which some lanes are longer is a window too."""
        if depth >= self._depth:
            return range(self._depth, self._depth + 1)
        start = depth - depth % self._window
        return range(start, min(start + self._window, self._depth))

    def stretches(self, lane: int, window: range) -> list[tuple[Piece, range]]:
        """The rows of one lane's window, by piece, in the order in which the lane comes to them.

        Odd lanes run backwards. Two lanes that share a piece then need it at the same time, and it is decoded once.
        """
        low, high = self._lane_edges[lane : lane + 2].tolist()
        start, stop = (high - window.stop, high - window.start) if lane % 2 else (low + window.start, low + window.stop)
        start, stop = max(start, low), min(stop, high)
        found = []
        while start < stop:
            number = int(self._piece_edges.searchsorted(start, side="right")) - 1
            group, part, piece_rows, first, first_used = self._pieces[number].tolist()
            left, right = self._piece_edges[number : number + 2].tolist()
            rows = range(first_used + start - left, first_used + min(stop, right) - left)
            found.append((Piece(group, part, piece_rows, first), rows))
            start = right
        return found[::-1] if lane % 2 else found

    def shuffle(self, window: range) -> tuple[Numbers, Numbers]:
        """A cycle and each lane's phase: the row at `depth` is number `cycle[depth + phase]` of the lane's window."""
        cycle, phases = np.arange(len(window)), np.zeros(self.count, dtype=np.int64)
        if self._seed is not None:
            drawn = hashes(np.arange(len(window) + self.count), key(self._seed, self._epoch, "window", window.start))
            cycle, phases = drawn[: len(window)].argsort(), (drawn[len(window) :] % len(window)).astype(np.int64)
        return np.tile(cycle, 2), phases - window.start
