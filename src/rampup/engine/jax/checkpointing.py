"""The weights and the checkpoints of the JAX back end."""

import dataclasses
from typing import Any

import jax

from rampup.engine.backend import LossScale
from rampup.engine.jax import trees
from rampup.engine.jax.step import Carried


@dataclasses.dataclass
class JaxState:
    """Implements `rampup.engine.backend.State`."""

    carried: Carried
    loss_scale: LossScale | None
    skipped_steps: int = 0

    def model(self) -> tuple[Any, Any]:
        """Gives the parameters and the state, with which a workload's functions begin."""
        return self.carried.params, self.carried.state

    def tree(self) -> dict[str, Any]:
        return {"params": self.carried.params, "state": self.carried.state}

    def weights(self) -> dict[str, Any]:
        return self.own_part(trees.named(self.tree()))

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        return trees.named(trees.restored(self.tree(), weights))

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.carried = self.carried._replace(**trees.restored(self.tree(), weights))

    def checkpoint(self) -> dict[str, Any]:
        return {"weights": trees.named(self.tree()), "optimizer": trees.named(self.carried.optimizer)}

    def load_checkpoint(self, saved: dict[str, Any]) -> None:
        self.load_weights(saved["weights"])
        self.carried = self.carried._replace(optimizer=trees.restored(self.carried.optimizer, saved["optimizer"]))

    def on_host(self, tree: Any) -> Any:
        if isinstance(tree, dict):  # `jax.tree.map` would sort it.
            return {name: self.on_host(value) for name, value in tree.items()}
        return trees.to_tensor(tree) if isinstance(tree, jax.Array) else tree
