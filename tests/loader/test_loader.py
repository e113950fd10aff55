import json
import random
import subprocess
import sys
import threading
from decimal import Decimal
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rampup import InputError, Loader
from rampup.loader.prefetch import prefetched
from rampup.loader.sources import byte_size


def ranks(source, batch_size, world_size, **options):
    return [Loader(source, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def steps(loaders, count=None):
    """The real rows of each global step. It fails if the ranks take different numbers of steps."""
    together = zip(*(islice(loader, count) for loader in loaders), strict=True)
    return [np.concatenate([batch.index[batch.mask] for batch in batches]).tolist() for batches in together]


def numbers(count):
    return {"x": np.arange(count)}


@given(st.integers(1, 200), st.integers(1, 40), st.integers(1, 7), st.sampled_from(["partial", "pad"]))
def test_every_row_comes_once_and_in_the_step_that_one_process_gives_it(count, batch_size, world_size, last_batch):
    loaders = ranks(numbers(count), batch_size, world_size, last_batch=last_batch)
    found = steps(loaders)
    assert found == steps(ranks(numbers(count), batch_size, 1))
    assert sorted(row for step in found for row in step) == list(range(count))
    assert len(found) == len(loaders[0])


@given(st.integers(1, 120), st.lists(st.tuples(st.integers(1, 30), st.integers(1, 5), st.integers(0, 6)), max_size=4))
def test_a_resume_at_any_size_gives_exactly_the_remaining_rows(count, stints):
    state, taken = Loader(numbers(count), 1).state_dict(), []
    for batch_size, world_size, limit in [*stints, (7, 2, None)]:
        loaders = ranks(numbers(count), batch_size, world_size)
        for loader in loaders:
            loader.load_state_dict(json.loads(json.dumps(state)))
        if state["epoch"] == 0:
            taken += [row for step in steps(loaders, limit) for row in step]
            state = loaders[0].state_dict()
    assert taken == steps([Loader(numbers(count), count)])[0]
    assert state["epoch"] == 1
    assert state["position"] == 0


def test_set_epoch_after_a_resume_replays_nothing():
    first, second = Loader(numbers(10), 4), Loader(numbers(10), 4)
    next(iter(first))
    second.load_state_dict(first.state_dict())
    second.set_epoch(0)
    assert [len(batch["x"]) for batch in second] == [4, 2]


def epoch(number, count=10, batch_size=4):
    loader = Loader(numbers(count), batch_size)
    loader.set_epoch(number)
    return steps([loader])


@pytest.mark.parametrize("batch_size", [4, 10])
def test_a_look_at_the_first_batch_changes_nothing(batch_size):
    loader = Loader(numbers(10), batch_size)
    for number in range(2):
        next(iter(loader))
        next(kept := iter(loader))
        assert steps([loader]) == epoch(number, batch_size=batch_size)
        kept.close()


def test_a_loop_that_was_left_later_is_followed_by_the_whole_next_epoch():
    loader = Loader(numbers(10), 4)
    steps([loader], 2)
    assert loader.state_dict()["position"] == 8
    assert steps([loader]) == epoch(1)


def test_set_epoch_goes_back_to_the_start_of_an_epoch_that_was_left():
    loader = Loader(numbers(10), 4)
    steps([loader], 2)
    loader.set_epoch(0)
    assert steps([loader]) == epoch(0)


def test_a_loaded_state_outlasts_a_look_and_serves_one_loop():
    loader = Loader(numbers(10), 4)
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "position": 4})
    next(iter(loader))
    loader.set_epoch(3)
    assert steps([loader]) == epoch(3)[1:]
    assert steps([loader]) == epoch(4)


def test_a_look_from_within_a_loop_moves_neither_the_loop_nor_its_state():
    loader, states = Loader(numbers(10), 4), []
    for _ in loader:
        next(iter(loader))
        states.append([loader.state_dict()[name] for name in ("epoch", "position")])
    assert states == [[0, 4], [0, 8], [0, 10]]
    assert steps([loader]) == epoch(1)


def test_a_state_for_other_data_is_refused():
    with pytest.raises(InputError, match="lost or repeated"):
        Loader({"x": np.arange(10) + 1}, 2).load_state_dict(Loader(numbers(10), 2).state_dict())


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 101

    def __getitem__(self, index):
        return index, np.array([random.random(), np.random.rand(), torch.rand(()).item()])


@pytest.mark.parametrize("workers", [0, 1, 3])
def test_a_dataset_gives_the_same_rows_and_noise_with_any_ranks_and_workers(workers):
    alone = list(Loader(Noisy(), 8))
    by_rank = [list(loader) for loader in ranks(Noisy(), 8, 4, workers=workers)]
    assert [len(batches) for batches in by_rank] == [13] * 4
    for (_, noise), *shares in zip(alone, *by_rank, strict=True):
        assert np.array_equal(noise, np.concatenate([share[1][share.mask] for share in shares]))
    assert len(np.unique(np.concatenate([noise for _, noise in alone]))) == 303


def test_reading_a_dataset_leaves_the_global_generators_alone():
    def draws():
        return random.random(), np.random.rand(), torch.rand(()).item()

    def seeded(action):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        action()
        return draws()

    assert seeded(lambda: list(Loader(Noisy(), 50))) == seeded(lambda: None)


def test_drop_and_pad_give_batches_of_one_shape():
    dropping, padding = (ranks(numbers(101), 8, 4, last_batch=last)[3] for last in ("drop", "pad"))
    assert [len(batch["x"]) for batch in dropping] == [2] * 12 == [2] * len(dropping)
    assert [batch.mask.tolist() for batch in padding] == [[True, True]] * 12 + [[True, False]]


def test_without_shuffling_every_epoch_is_in_file_order():
    loaders = ranks(numbers(922), 50, 3, shuffle=False)
    for _ in range(5):
        assert [row for step in steps(loaders) for row in step] == list(range(922))


@pytest.mark.parametrize("kind", [dict, pd.DataFrame, pa.table])
def test_columns_keep_their_types(kind):
    columns = {"a": np.arange(4), "b": np.ones(4, np.float32), "c": np.ones(4, bool), "unused": np.zeros(4)}
    (batch,) = Loader(kind(columns), 4, columns=["a", "b", "c"], to="torch")
    assert {name: value.dtype for name, value in batch.items()} == {
        "a": torch.int64,
        "b": torch.float32,
        "c": torch.bool,
    }
    assert torch.equal(batch["a"], batch.index)


def test_rows_made_from_a_range_are_the_same_at_any_batch_size():
    def make(numbers, rng, training):
        return {"number": numbers, "noise": rng.random()}

    def epoch(batch_size):
        batches = list(Loader(range(0, 20_000, 2), batch_size, transform=make))
        assert all(np.array_equal(batch["number"], 2 * batch.index) for batch in batches)
        return np.concatenate([batch["noise"] for batch in batches])

    assert np.array_equal(epoch(7), epoch(10_000))


@pytest.mark.parametrize(
    ("source", "options", "message"),
    [
        ({"x": np.arange(3), "y": np.arange(4)}, {}, "'x' has 3, 'y' has 4"),
        ({"x": np.arange(0)}, {}, "no rows"),
        ((np.arange(3), np.arange(3)), {}, "Name the columns"),
        (iter([1]), {}, "not a source"),
        (numbers(3), {"memory_budget": "2 gigs"}, "not a size"),
        ({"x": [2**63 + 1, -1]}, {}, "'x' has whole numbers that a float would round"),
        ({"x": [2**60 + 1, 0.5]}, {}, "'x' has whole numbers that a float would round"),
        (numbers(3), {"columns": ["xx"]}, "Did you mean 'x'"),
        (numbers(3), {"rank": 2, "world_size": 2}, "does not fit"),
        (numbers(1), {"last_batch": "drop"}, "leaves nothing"),
    ],
)
def test_bad_input_is_named(source, options, message):
    with pytest.raises(InputError, match=message):
        Loader(source, 2, **options)


@pytest.mark.parametrize(("text", "size"), [("2GiB", 2**31), ("1.5 kB", 1500), ("4m", 4_000_000), (1e9, 10**9), (7, 7)])
def test_a_budget_is_bytes_or_a_size(text, size):
    assert byte_size(text) == size


def test_prefetching_keeps_the_order_passes_errors_on_and_leaves_no_thread():
    def failing():
        yield from range(5)
        raise KeyError("row 5")

    before, found = threading.active_count(), []
    with pytest.raises(KeyError, match="row 5"):
        found.extend(prefetched(failing(), depth=2))
    assert found == [0, 1, 2, 3, 4]
    assert threading.active_count() == before


@pytest.mark.parametrize("workers", [0, 1])
def test_a_transform_that_uses_a_global_generator_follows_the_seed(workers):
    def noise(seed):
        loader = Loader(numbers(8), 4, seed=seed, workers=workers, transform=lambda *_: {"noise": torch.rand(4)})
        return np.concatenate([batch.noise for batch in loader]).tolist()

    assert noise(0) == noise(0)
    assert len({*noise(0), *noise(1)}) == 16


def test_a_packed_sequence_stays_whole():
    def collate(rows):
        return {"packed": torch.nn.utils.rnn.pack_sequence([torch.ones(2) for _ in rows])}

    (batch,) = Loader(numbers(3), 3, collate=collate, to="torch")
    assert batch.to("meta").packed.batch_sizes.tolist() == [3, 3]


def test_a_loop_that_takes_just_the_epochs_batches_is_followed_by_the_next_epoch():
    counted, plain = (Loader({"x": np.arange(10)}, 4) for _ in range(2))
    for _ in range(3):
        assert [batch["x"].tolist() for batch in islice(counted, 3)] == [batch["x"].tolist() for batch in plain]


@pytest.mark.parametrize("column", [[1, None, 3], np.ma.masked_equal([1, 2, 3], 2), [Decimal(1), None, Decimal(3)]])
def test_nulls_in_memory_stay_nulls(column):
    assert next(iter(Loader({"x": column}, 3, shuffle=False)))["x"].tolist() == [1, None, 3]
    assert next(iter(Loader({"x": column}, 3, shuffle=False, fill_nulls={"x": 7})))["x"].tolist() == [1, 7, 3]


def test_shared_draws_are_the_same_on_every_rank_and_differ_between_steps():
    def transform(batch, rng, training):
        return {"drawn": rng.shared.random(3)}

    loaders = (Loader({"x": np.arange(9)}, 4, rank=rank, world_size=2, transform=transform) for rank in range(2))
    first, second = ([tuple(batch["drawn"]) for _ in range(2) for batch in loader] for loader in loaders)
    assert first == second
    assert len(set(first)) == 6


def test_a_program_that_handles_term_can_end_while_its_workers_are_alive():
    code = "import rampup, signal; signal.signal(15, print); next(kept := iter(rampup.Loader([1, 2, 3], 1, workers=1)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=120).returncode == 0


def test_rows_of_different_sizes_name_the_way_out():
    with pytest.raises(InputError, match="collate that resizes"):
        list(Loader([{"image": np.zeros((side, side))} for side in (2, 3)], 2))
