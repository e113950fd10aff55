"""How far a loop has come through a loader's epochs."""

import copy
from dataclasses import dataclass

from rampup.errors import InputError


@dataclass
class Cursor:
    rows: int
    batch_size: int
    drops_last: bool
    epoch: int = 0
    position: int = 0
    spent: bool = False  # The epoch's last batch was handed out, but the loop did not ask for another.
    ahead: bool = False  # A pipeline has read an unknown way ahead of the loop.
    origin: tuple[int, int] = (0, 0)  # the epoch and position that the user last set

    def starts(self, position: int) -> range:
        """Of an epoch's batches from `position` on."""
        end = self.rows - (self.batch_size - 1 if self.drops_last else 0)
        return range(position, end, self.batch_size)

    def go_to(self, epoch: int, position: int = 0) -> None:
        self.epoch, self.position, self.spent = epoch, position, False

    def set_origin(self, epoch: int, position: int) -> None:
        self.go_to(epoch, position)
        self.origin, self.ahead = (epoch, position), False

    def pass_batch(self, start: int) -> None:
        self.position = min(start + self.batch_size, self.rows)
        self.spent = not self.starts(self.position)

    def advance(self) -> None:
        """Passes the next batch, which may be the next epoch's first."""
        if not self.starts(self.position):
            self.go_to(self.epoch + 1)
        self.pass_batch(self.position)

    def follow(self, reader: "Cursor") -> None:
        """Moves to where a pipeline has read, which is an unknown way ahead of its loop."""
        self.ahead = True
        self.epoch, self.position, self.spent = reader.epoch, reader.position, reader.spent

    def of_loop(self, steps: int | None) -> "Cursor":
        """Where the loop is, if it has taken `steps` batches since the origin."""
        if steps is None and self.ahead:
            raise InputError(
                "A tf.data pipeline reads this loader ahead of your loop, so a state from here could skip rows. Give "
                "state_dict(steps=N), the batches used since the loader was built, loaded or set to an epoch's start."
            )
        if steps is None:
            return self
        cursor = copy.copy(self)
        cursor.go_to(*self.origin)
        for _ in range(steps):
            cursor.advance()
        return cursor
