"""How far a loop has come through a loader's epochs, and where the next loop starts."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import NamedTuple

from rampup.errors import InputError
from rampup.loader.order import Span


class Point(NamedTuple):
    epoch: int = 0
    position: int = 0


_START = Point()


@dataclass
class Cursor:
    rows: int
    batch_size: int
    drops_last: bool
    at: Point = _START  # after the last batch that was handed out
    next_loop: Point = _START  # an epoch's start, or a loaded state
    origin: Point = _START  # what the user last set
    ahead: bool = False  # A pipeline has read an unknown way ahead of the loop.
    open_loops: int = 0

    def starts(self, position: int) -> range:
        """Of an epoch's batches from `position` on."""
        end = self.rows - (self.batch_size - 1 if self.drops_last else 0)
        return range(position, end, self.batch_size)

    def spans(self, first: Point) -> Iterator[Span]:
        for start in self.starts(first.position):
            yield Span(first.epoch, start, min(start + self.batch_size, self.rows), start)

    def set_origin(self, point: Point) -> None:
        self.at = self.next_loop = self.origin = point
        self.ahead = False

    def loop(self) -> Iterator[None]:
        """Moves on by a batch for each item that is taken.

        A loop that is left after its first batch was only a look, and the next one starts where it did. Any other
        uses up its epoch, so that loops of a fixed number of steps do not see the same rows for ever.
        """
        first, outer = self.next_loop, self.at if self.open_loops else None
        next_epoch, reached = Point(first.epoch + 1), None
        self.open_loops += 1
        try:
            for span in self.spans(first):
                if reached:
                    self.next_loop = next_epoch
                self.at = reached = Point(span.epoch, span.stop)
                yield
            self.at = self.next_loop = next_epoch
        finally:
            self.open_loops -= 1
            if outer and self.at is reached and self.next_loop is first:  # A look from within another loop
                self.at = outer

    def follow(self, reader: "Cursor") -> None:
        """Moves to where a pipeline has read, which is an unknown way ahead of its loop."""
        self.at, self.next_loop, self.ahead = reader.at, reader.next_loop, True

    def of_loop(self, steps: int | None) -> Point:
        """Where the loop is, if it has taken `steps` batches since the origin."""
        if steps is None and self.ahead:
            raise InputError(
                "A tf.data pipeline reads this loader ahead of your loop, so a state from here could skip rows. Give "
                "state_dict(steps=N), the batches used since the loader was built, loaded or set to an epoch's start."
            )
        if steps is None:
            return self.at
        later_epochs = (self.spans(Point(epoch)) for epoch in count(self.origin.epoch + 1))
        point = self.origin
        for span in islice(chain(self.spans(self.origin), chain.from_iterable(later_epochs)), steps):
            point = Point(span.epoch, span.stop)
        return point
