"""Batches as JAX arrays of one shape, on one device, laid out for a sharding, or stacked for `pmap`."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec, SingleDeviceSharding
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.batch import Batch, Share, TupleBatch, as_numpy, to_batch
from rampup.loader.ragged import Ragged
from rampup.world import World


def _rebuilt(batch: Any, mask: Any, index: Any) -> Any:
    batch.mask, batch.index = mask, index
    return batch


# So that `mask` and `index` pass through `jit` and `pmap` with the batch.
jax.tree_util.register_pytree_node(
    Batch,
    lambda batch: ((dict(batch), batch.mask, batch.index), None),
    lambda _, parts: _rebuilt(Batch(parts[0]), *parts[1:]),
)
jax.tree_util.register_pytree_node(
    TupleBatch,
    lambda batch: ((tuple(batch), batch.mask, batch.index), None),
    lambda _, parts: _rebuilt(TupleBatch(parts[0]), *parts[1:]),
)


def host_batch(share: Share, rows: int, list_length: int | None = None) -> Any:
    """NumPy arrays of `rows` rows, in types that JAX takes as they are. Filler repeats the last row."""
    data = _with_dense_lists(share.data, list_length) if isinstance(share.data, Mapping) else share.data
    if not isinstance(data, Mapping) and type(data) not in (tuple, list):
        raise InputError(
            f"A batch for JAX must be a dict or a tuple, to carry its mask, and not a {type(data).__name__}."
        )
    count = len(share.rows)
    places = None if count == rows else np.arange(rows).clip(max=count - 1)

    def fitted(name: str, leaf: Any) -> Any:
        if isinstance(leaf, Ragged) or (array := np.asanyarray(as_numpy(leaf))).shape[:1] != (count,):
            raise InputError(
                f"{name} needs one entry for each of its {count} rows, to be padded and shared among devices."
            )
        return _exactly(name, array if places is None else array[places])

    if isinstance(data, Mapping):
        data = {key: jax.tree.map(lambda leaf: fitted(f"Column {key!r}", leaf), data[key]) for key in data}  # noqa: B023
    else:
        data = tuple(jax.tree.map(lambda leaf: fitted("Each array of the batch", leaf), part) for part in data)
    return to_batch(Share(data, fitted("The rows' numbers", share.rows), share.real), lambda leaf: leaf)


def _with_dense_lists(data: Mapping[str, Any], length: int | None) -> dict[str, Any]:
    dense = dict(data)
    for name, column in data.items():
        if isinstance(column, Ragged):
            if (longest := int(column.lengths.max(initial=0))) > (length or -1):
                raise InputError(
                    f"Column {name!r} has lists of up to {longest} values, and JAX needs one shape. In a transform, "
                    "use the column's .padded(length). A Loader also takes a list_length that holds them."
                )
            if f"{name}_mask" in data:
                raise InputError(f"The mask of the lists in {name!r} would replace '{name}_mask'. Rename that column.")
            dense |= {name: column.padded(length), f"{name}_mask": column.mask(length)}
    return dense


def _exactly(name: str, array: NDArray[Any]) -> NDArray[Any]:
    """Unless 64-bit types are on, JAX would narrow them, and wrap or round the values without a word."""
    if np.ma.is_masked(array):
        raise InputError(f"{name} has nulls, which a JAX array cannot hold. Give their value with fill_nulls=.")
    if array.dtype.kind in "OSUMm":
        raise InputError(
            f"{name} holds text or times, which a JAX array cannot. Convert it in a transform, or leave it out."
        )
    array = np.asarray(array, None if array.dtype.isnative else array.dtype.newbyteorder("="))
    if (kind := jax.dtypes.canonicalize_dtype(array.dtype)) == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrow = array.astype(kind)
    if not np.array_equal(narrow, array, equal_nan=array.dtype.kind in "fc"):
        raise InputError(
            f"{name} is {array.dtype}, and JAX's {kind} would change its values. Convert it in a transform if that is "
            'meant, or call jax.config.update("jax_enable_x64", True).'
        )
    return narrow


class Placement:
    """Which rows this process reads, and where they go.

    Attributes:
        world: The processes that read different rows. Those whose devices hold the same rows are one rank.
        slices: Into how many equal parts this process's rows are cut.
    """

    def __init__(self, sharding: Any, given: World | None) -> None:
        self._sharding, self.slices = sharding, 1
        own = World(jax.process_index(), jax.process_count())
        self.world = given or (own if own.size > 1 else World.detect())
        self.put: Callable[[Any], Any] = lambda leaf: jax.device_put(leaf, sharding)
        if isinstance(sharding, NamedSharding):
            world, self.slices = _readers(sharding)
            if self.world.size > 1 and own.size == 1:
                world = self.world  # Processes that do not know of each other, each with a mesh of its own
            elif given not in (None, world):
                raise InputError(f"The sharding makes this process rank {world.rank} of {world.size}. Leave rank= out.")
            self.world, self.put = world, self._sharded
        elif isinstance(sharding, str) and sharding == "pmap":
            self.slices = jax.local_device_count()
            stacked = NamedSharding(Mesh(jax.local_devices(), ["devices"]), PartitionSpec("devices"))
            self.put = lambda leaf: jax.device_put(leaf.reshape(self.slices, -1, *leaf.shape[1:]), stacked)
        elif not isinstance(sharding, SingleDeviceSharding | None):
            raise InputError(f'sharding={sharding!r} must be a NamedSharding, a SingleDeviceSharding or "pmap".')

    def rows(self, batch_size: int) -> int:
        """Of each of this process's batches, filler included."""
        return math.ceil(batch_size / self.world.size / self.slices) * self.slices

    def _sharded(self, leaf: NDArray[Any]) -> Any:
        """A sharding for images also serves their labels, which have fewer axes."""
        fitting = self._sharding.update(spec=PartitionSpec(*self._sharding.spec[: leaf.ndim]))
        rows = len(leaf) * (1 if fitting.is_fully_addressable else self.world.size)
        return jax.make_array_from_process_local_data(fitting, leaf, (rows, *leaf.shape[1:]))


def _readers(sharding: NamedSharding) -> tuple[World, int]:
    rows_only = sharding.update(spec=PartitionSpec(*sharding.spec[:1]))
    starts: dict[int, set[int]] = {}
    device: Any
    for device, (rows,) in rows_only.devices_indices_map((sharding.num_devices,)).items():
        starts.setdefault(device.process_index, set()).add(rows.start or 0)
    groups = sorted({tuple(sorted(each)) for each in starts.values()})
    own = tuple(sorted(starts.get(jax.process_index(), ())))
    if own not in groups or len(own) * len(groups) != len(set().union(*groups)) or len(set(map(len, groups))) > 1:
        raise InputError(
            "The sharding must give every process equally many rows, and two the same rows or none of them."
        )
    return World(groups.index(own), len(groups)), len(own)
