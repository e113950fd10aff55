"""Fixed contiguous shards, with DALI's boundaries and rotation."""

from dataclasses import dataclass

from rampup.loader.order import Span
from rampup.world import World


@dataclass(frozen=True)
class Shards:
    """Shard k of S holds rows `k * N // S` up to `(k + 1) * N // S`. The epoch takes a row from each shard in turn."""

    stick: bool

    def rows(self, count: int, world: World, epoch: int) -> range:
        shard = self._shard(world, epoch)
        return range(shard * count // world.size, (shard + 1) * count // world.size)

    def share(self, count: int, world: World, span: Span) -> Span:
        """A rank's part of a global batch, as positions within its shard."""
        shard = self._shard(world, span.epoch)
        # The shards that are a row longer go first, so that the last round has no gaps.
        longer_before = shard * (count % world.size) // world.size
        is_longer = len(self.rows(count, world, span.epoch)) > count // world.size
        turn = longer_before if is_longer else count % world.size + shard - longer_before
        return Span(span.epoch, -((turn - span.start) // world.size), -((turn - span.stop) // world.size))

    def _shard(self, world: World, epoch: int) -> int:
        return world.rank if self.stick else (world.rank + epoch) % world.size
