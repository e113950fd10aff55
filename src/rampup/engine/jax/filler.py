"""Batches with the filler that makes the ranks' shares equal, which the workload's functions never see."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """A global batch. Its true size is static, so a function is compiled once for each."""

    batch: Any
    rows: int = field(metadata={"static": True})
    by_row: NamedSharding = field(metadata={"static": True})

    def real(self) -> Any:
        """The batch at its true size. XLA shares rows among ranks that do not divide them, if inside `jit`."""
        if self.rows == len(self.batch.mask):
            return self.batch
        (places,) = jnp.nonzero(self.batch.mask, size=self.rows)
        return jax.lax.with_sharding_constraint(jax.tree.map(lambda leaf: leaf[places], self.batch), self.by_row)

    def spread(self, column: Any) -> Any:
        """Values of the real rows, each on the rank and in the place where its row was read."""
        if self.rows != len(self.batch.mask):
            column = column[jnp.cumsum(self.batch.mask) - 1]
        return jax.lax.with_sharding_constraint(column, self.by_row)
