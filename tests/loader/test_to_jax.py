import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rampup import InputError, Loader

jax.config.update("jax_num_cpu_devices", 6)

ROWS = {"row": np.arange(103), "image": np.arange(103 * 4, dtype=np.float32).reshape(103, 2, 2)}


def sharding(shape, *spec):
    return NamedSharding(Mesh(np.reshape(jax.devices("cpu"), shape), ["data", "model"]), PartitionSpec(*spec))


@pytest.mark.parametrize(
    ("layout", "shape"),
    [(None, (20,)), ("pmap", (6, 4)), (((3, 2), "data", "model"), (21,)), (((3, 2), ("data", "model")), (24,))],
)
def test_every_row_comes_once_in_one_shape_even_if_the_devices_do_not_divide_the_batch(layout, shape):
    layout = sharding(*layout) if isinstance(layout, tuple) else layout
    batches = list(Loader(ROWS, 20, to="jax", sharding=layout))
    assert {batch["image"].shape for batch in batches} == {(*shape, 2, 2)}
    found = [np.asarray(batch["row"])[np.asarray(batch.mask)].tolist() for batch in batches]
    assert found == [batch["row"].tolist() for batch in Loader(ROWS, 20)]
    assert not isinstance(layout, NamedSharding) or batches[0]["image"].sharding == layout
    count = (jax.pmap if layout == "pmap" else jax.jit)(lambda batch: batch.mask.sum())
    assert sum(int(count(batch).sum()) for batch in batches) == 103


def test_lists_are_padded_to_one_width_and_never_cut():
    lists = {"items": [[1, 2], [3], [4, 5, 6]]}
    (batch,) = Loader(lists, 3, shuffle=False, to="jax", list_length=4)
    assert batch["items"].tolist() == [[1, 2, 0, 0], [3, 0, 0, 0], [4, 5, 6, 0]]
    assert batch["items_mask"].sum(1).tolist() == [2, 1, 3]
    with pytest.raises(InputError, match="lists of up to 3"):
        list(Loader(lists, 3, to="jax", list_length=2))


@pytest.mark.parametrize("column", [[1, 2**40], np.uint64([1, 2**63]), [0.1, 0.5], ["a", "b"], [1, None]])
def test_no_value_is_changed_on_the_way(column):
    with pytest.raises(InputError, match="Column 'x'"):
        list(Loader({"x": column}, 2, to="jax"))


def test_wide_types_pass_if_their_values_fit_or_jax_keeps_them():
    assert next(iter(Loader({"x": [0.5, np.nan]}, 2, shuffle=False, to="jax")))["x"][0] == 0.5
    with jax.enable_x64(True):
        assert next(iter(Loader({"x": [2**40]}, 1, to="jax")))["x"].tolist() == [2**40]
