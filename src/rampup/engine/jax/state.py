"""The state of the JAX back end: pytrees on the devices, and as the named host tensors that checkpoints hold."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax.experimental.multihost_utils import process_allgather
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rampup.engine.backend import LossScale
from rampup.engine.jax.step import Carried
from rampup.errors import InputError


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
        return self.own_part(named(self.tree()))

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        return named(_restored(self.tree(), weights))

    def load_weights(self, weights: dict[str, Any]) -> None:
        self.carried = self.carried._replace(**_restored(self.tree(), weights))

    def checkpoint(self) -> dict[str, Any]:
        return {"weights": named(self.tree()), "optimizer": named(self.carried.optimizer)}

    def load_checkpoint(self, saved: dict[str, Any]) -> None:
        self.load_weights(saved["weights"])
        self.carried = self.carried._replace(optimizer=_restored(self.carried.optimizer, saved["optimizer"]))

    def on_host(self, tree: Any) -> Any:
        if isinstance(tree, dict):  # `jax.tree.map` would sort it.
            return {name: self.on_host(value) for name, value in tree.items()}
        return _to_tensor(tree) if isinstance(tree, jax.Array) else tree


def named(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    found = {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}
    if len(found) < len(leaves):
        raise InputError("Two of the model's arrays have one name once their paths are joined by dots. Rename one.")
    return found


def _restored(model: Any, saved: dict[str, Any]) -> Any:
    """A copy of `saved` with the structure and the shardings of `model`."""
    own = named(model)
    for name in sorted(own.keys() ^ saved.keys()):
        raise InputError(f"The saved weights do not fit this model: only one has {name}. Use the same model options.")
    return jax.tree.unflatten(jax.tree.structure(model), [_like(leaf, name, saved[name]) for name, leaf in own.items()])


def _like(leaf: Any, name: str, saved: Any) -> Any:
    if isinstance(saved, jax.Array):
        return jnp.copy(saved)
    array = saved.view(torch.int16).numpy().view(jnp.bfloat16) if saved.dtype == torch.bfloat16 else saved.numpy()
    if array.shape != _raw(leaf).shape:
        raise InputError(f"The saved weights do not fit this model: {name} has shape {array.shape}, not {leaf.shape}.")
    if _is_key(leaf):
        return jax.random.wrap_key_data(placed(array, leaf.sharding), impl=jax.random.key_impl(leaf))
    return placed(array.astype(leaf.dtype), leaf.sharding)


def _to_tensor(leaf: Any) -> torch.Tensor:
    """The whole array on the host. All ranks must call this together."""
    leaf = _raw(leaf)
    array = np.array(leaf if leaf.is_fully_replicated else process_allgather(leaf, tiled=True))
    if array.dtype == jnp.bfloat16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def placed(leaf: Any, sharding: NamedSharding) -> Any:
    """A new array from one that every rank has whole."""
    if _is_key(leaf):
        return jax.random.wrap_key_data(placed(_raw(leaf), sharding), impl=jax.random.key_impl(leaf))
    array = np.array(leaf)
    return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)


def sharding_of(leaf: Any, mesh: Mesh, sharded: bool) -> NamedSharding:
    """Sharded along the first axis that the ranks divide, if there is one."""
    axis = next((axis for axis, size in enumerate(np.shape(leaf)) if size % mesh.size == 0), None)
    whole = not sharded or axis is None or _is_key(leaf)
    return NamedSharding(mesh, PartitionSpec() if whole else PartitionSpec(*[None] * (axis or 0), *mesh.axis_names))


def _is_key(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def _raw(leaf: Any) -> Any:
    return jax.random.key_data(leaf) if _is_key(leaf) else leaf
