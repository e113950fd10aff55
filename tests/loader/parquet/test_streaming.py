import json
import os
import subprocess
import sys
import tempfile
import threading
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rampup import InputError, Loader, RunError
from rampup.loader import lanes
from rampup.loader.parquet import scratch
from rampup.loader.parquet.files import ParquetFiles

pytestmark = pytest.mark.filterwarnings("ignore:.*data prepare --shuffle")

HELD_OR_STREAMED = pytest.mark.parametrize("memory_budget", ["2GiB", 4000])


def write(folder, sizes, group_rows=None):
    """Files of these sizes. Row i holds i, and a list of i % 4 times i."""
    for number, (start, stop) in enumerate(pairwise(np.cumsum([0, *sizes]).tolist())):
        lists = pa.array([[row] * (row % 4) for row in range(start, stop)], pa.list_(pa.int32()))
        table = pa.table({"row": np.arange(start, stop), "list": lists})
        pq.write_table(table, Path(folder, f"{number:03}.parquet"), row_group_size=group_rows)
    return folder


def ranks(source, batch_size, world_size, **options):
    return [Loader(source, batch_size, rank=rank, world_size=world_size, **options) for rank in range(world_size)]


def steps(loaders, count=None):
    """The real rows of each global step, once their content and the ranks' shares have been checked."""
    found = []
    for batches in zip(*(islice(loader, count) for loader in loaders), strict=True):
        for batch in batches:
            assert batch["row"].tolist() == batch.index.tolist()
            assert batch["list"].tolist() == [[row] * (row % 4) for row in batch.index.tolist()]
        assert np.ptp([batch.mask.sum() for batch in batches]) <= 1
        found.append(np.concatenate([batch.index[batch.mask] for batch in batches]).tolist())
    return found


def flat(steps):
    return [row for step in steps for row in step]


@pytest.fixture
def decoded(monkeypatch):
    """The row groups that are decoded, one entry each time."""
    groups, by_band = [], ParquetFiles.by_band
    monkeypatch.setattr(ParquetFiles, "by_band", lambda self, *task: groups.append(task[0]) or by_band(self, *task))
    return groups


@settings(max_examples=25)
@given(
    sizes=st.lists(st.integers(0, 150), min_size=1, max_size=5).filter(any),
    group_rows=st.sampled_from([3, 10, 1000]),
    memory_budget=st.sampled_from([2000, 10_000, 30_000, 10**9]),
    scratch_bytes=st.sampled_from([0, 2**30]),
    shuffle=st.booleans(),
    stints=st.lists(st.tuples(st.integers(1, 90), st.integers(1, 5), st.integers(0, 4)), max_size=2),
    last=st.tuples(st.integers(10, 90), st.integers(1, 9)),
)
def test_any_layout_resumed_at_any_size_gives_each_row_once_in_the_step_of_one_process(
    sizes, group_rows, memory_budget, scratch_bytes, shuffle, stints, last
):
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setattr(lanes, "MOST_SCRATCH_BYTES", scratch_bytes)
        write(folder, sizes, group_rows)
        state, taken = Loader(folder, 1, shuffle=shuffle, memory_budget=memory_budget).state_dict(), []
        for batch_size, world_size, limit in [*stints, (*last, None)]:
            if state["epoch"] == 0:
                # The budget is the default from here on, and the saved layout must win.
                one, many = (ranks(folder, batch_size, size, shuffle=shuffle) for size in (1, world_size))
                for loader in one + many:
                    loader.load_state_dict(json.loads(json.dumps(state)))
                found = steps(many, limit)
                assert found == steps(one, limit)
                taken, state = taken + flat(found), many[-1].state_dict()
        assert (sorted(taken) if shuffle else taken) == list(range(sum(sizes)))


@HELD_OR_STREAMED
def test_uneven_files_give_every_rank_66_steps(tmp_path, memory_budget):
    loaders = ranks(write(tmp_path, [900, 1000, 1100, 1200]), 64, 4, memory_budget=memory_budget)
    found = steps(loaders)
    assert len(found) == 66
    assert len(loaders[0]) == 66
    assert len(found[-1]) == 40
    assert sorted(flat(found)) == list(range(4200))


@HELD_OR_STREAMED
@pytest.mark.parametrize("world_size", [1, 3, 8])
def test_one_row_group_gives_every_rank_work(tmp_path, memory_budget, world_size):
    loaders = ranks(write(tmp_path, [1000]), 96, world_size, memory_budget=memory_budget)
    rows = [flat(batch.index[batch.mask] for batch in loader) for loader in loaders]
    assert min(map(len, rows)) >= 1000 // world_size
    assert sorted(flat(rows)) == list(range(1000))


@HELD_OR_STREAMED
@pytest.mark.parametrize("workers", [0, 1, 3])
def test_workers_change_nothing(tmp_path, memory_budget, workers):
    def noisy(batch, rng, training):
        return {**batch, "noise": rng.random()}

    options = {"memory_budget": memory_budget, "transform": noisy}
    alone = np.concatenate([batch["noise"] for batch in Loader(write(tmp_path, [101]), 8, **options)])
    by_rank = [list(loader) for loader in ranks(tmp_path, 8, 4, workers=workers, **options)]
    assert [len(batches) for batches in by_rank] == [13] * 4
    assert flat(batch["noise"][batch.mask] for step in zip(*by_rank, strict=True) for batch in step) == alone.tolist()
    assert len(steps(ranks(tmp_path, 8, 4, last_batch="drop", **options))) == 12


@HELD_OR_STREAMED
def test_without_shuffling_every_epoch_is_in_file_order(tmp_path, memory_budget):
    loaders = ranks(write(tmp_path, [500, 422], 40), 50, 3, shuffle=False, memory_budget=memory_budget)
    assert [flat(steps(loaders)) for _ in range(5)] == [list(range(922))] * 5


@HELD_OR_STREAMED
@pytest.mark.parametrize("taken", [0, 3, 9, None])
def test_a_state_saved_at_any_moment_loses_and_replays_no_epoch(tmp_path, memory_budget, taken):
    write(tmp_path, [120, 90], 7)
    unbroken, first, second = (Loader(tmp_path, 24, memory_budget=memory_budget) for _ in range(3))
    found = steps([first], taken)
    second.load_state_dict(first.state_dict())
    while second.state_dict()["epoch"] < 2:
        found += steps([second])
    assert found == steps([unbroken]) + steps([unbroken])
    assert found[:9] != found[9:]


def test_changed_files_are_refused(tmp_path):
    loader = Loader(write(tmp_path, [50, 50]), 24)
    state = loader.state_dict()
    write(tmp_path, [60, 40])
    with pytest.raises(InputError, match="lost or repeated"):
        Loader(tmp_path, 24).load_state_dict(state)
    with pytest.raises(InputError, match=r"000\.parquet has changed"):
        list(loader)


@pytest.fixture(scope="module")
def many_groups(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("groups"), [9000, 14_000, 4321, 12_679], 200)
    return {"source": folder, "memory_budget": 1_400_000}


@pytest.mark.parametrize("world_size", range(1, 9))
def test_all_ranks_together_decode_little_more_than_the_data(many_groups, decoded, world_size):
    loaders = ranks(batch_size=1000, world_size=world_size, **many_groups)
    assert loaders[0].state_dict()["layout"]["cuts"] == [[0, 0]]
    assert sum(batch.mask.sum() for loader in loaders for batch in loader) == 40_000
    assert 40_000 <= sum(group.rows for group in decoded) <= 40_000 * (1.2 if world_size > 1 else 1.02)


def test_a_resume_does_not_read_the_earlier_rows_again(many_groups, decoded):
    loader = Loader(batch_size=1000, **many_groups)
    loader.load_state_dict(loader.state_dict() | {"position": 30_000})
    rows = np.concatenate([batch.index for batch in loader])
    assert len(rows) == 10_000
    assert sum(group.rows for group in decoded) < 20_000


def test_streamed_batches_mix_the_whole_data_and_differ_between_epochs(many_groups):
    loader = Loader(batch_size=1000, **many_groups)
    first, second = ([batch.index for batch in loader] for _ in range(2))
    assert all(len(np.unique(rows // 4000)) >= 9 for rows in first)
    assert np.mean([len(np.intersect1d(*pair)) for pair in zip(first, second, strict=True)]) < 60


def test_a_huge_row_group_is_decoded_once_for_all_ranks_and_epochs(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    abandoned = tmp_path / f"rampup-scratch-{os.getuid()}" / "of-a-killed-job"
    abandoned.mkdir(parents=True)
    with pytest.warns(UserWarning, match="too large for the memory budget"):
        loaders = ranks(write(tmp_path, [5000]) / "000.parquet", 500, 3, memory_budget=50_000)
    assert [sorted(flat(steps(loaders))) for _ in range(2)] == [list(range(5000))] * 2
    assert len(decoded) == 1
    del loaders
    assert list(abandoned.parent.iterdir()) == []


@pytest.mark.parametrize(("in_memory", "used"), [([], "tmp"), (["tmp"], "var"), (["tmp", "var"], "cache")])
def test_scratch_never_lands_in_memory(tmp_path, monkeypatch, in_memory, used):
    mount_in_memory(tmp_path, monkeypatch, in_memory)
    with pytest.warns(UserWarning, match=f"temporary files under {tmp_path / used}"):
        loader = Loader(write(tmp_path, [5000]) / "000.parquet", 500, memory_budget=50_000)
    next(iter(loader))
    assert {path.relative_to(tmp_path).parts[0] for path in tmp_path.rglob("*.arrow")} == {used}


def test_scratch_is_refused_where_there_is_only_memory(tmp_path, monkeypatch):
    mount_in_memory(tmp_path, monkeypatch, ["tmp", "var", "cache"])
    with pytest.raises(RunError, match="Set TMPDIR to a disk"):
        Loader(write(tmp_path, [5000]), 500, memory_budget=50_000)


def mount_in_memory(root, monkeypatch, names):
    for name in ("tmp", "var"):
        (root / name).mkdir()
    mounts = [SimpleNamespace(mountpoint=str(root / name), fstype="tmpfs") for name in names]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(tempfile, "tempdir", str(root / "tmp"))
    monkeypatch.setattr(scratch, "_LASTING_TMP", root / "var")
    monkeypatch.setattr(scratch, "user_cache_path", lambda name: root / "cache")


@pytest.mark.parametrize(("memory_budget", "group_rows"), [("2GiB", 70), ("600kB", 3), ("600kB", 600)])
def test_a_wide_table_of_every_kind_of_column_keeps_its_rows_together(tmp_path, memory_budget, group_rows):
    kinds = [
        lambda row: row**5,  # It outgrows each narrow type in turn.
        lambda row: -row / 2,
        lambda row: None if row == 400 else row,
        lambda row: [row] * (row % 3),
        lambda row: [row / 2] * (row % 3),
        lambda row: [-row] * (row % 3 + (row == 500)),  # as long as its neighbours, but for one row
        lambda row: [None if row == 301 else row] * (row % 3),
        lambda row: [str(row)] * (row % 3),
        lambda row: row % 2 == 0,
        str,
    ]
    table = pa.table({f"c{n}": [kinds[n % (10 if n < 32 else 3)](row) for row in range(600)] for n in range(50)})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=group_rows)
    for batch in Loader(tmp_path, 250, memory_budget=memory_budget):
        assert list(batch) == table.schema.names
        assert {name: column.tolist() for name, column in batch.items()} == table.take(batch.index).to_pydict()


def test_one_wide_file_sends_only_itself_to_scratch(tmp_path):
    pq.write_table(pa.table({"list": [[1]] * 40_000}), tmp_path / "a.parquet", row_group_size=200)
    pq.write_table(pa.table({"list": [[1] * 2000] * 20}), tmp_path / "b.parquet")
    loader = Loader(tmp_path, 1000, memory_budget=1_400_000)
    assert loader.state_dict()["layout"]["cuts"] == [[0, 0], [200, 1]]
    assert sorted(flat(batch.index for batch in loader)) == list(range(40_020))


def test_data_sorted_by_label_gets_a_warning_only_when_it_is_streamed(tmp_path, recwarn):
    table = pa.table({"id": np.arange(20_000), "label": np.arange(20_000) // 2000, "coin": np.arange(20_000) % 2})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    Loader(tmp_path, 10)
    assert not recwarn
    with pytest.warns(UserWarning, match="sorted by 'label'\\. .* --shuffle"):
        Loader(tmp_path, 10, memory_budget="1MB")


def test_a_loop_that_is_left_leaves_no_thread(many_groups):
    before = threading.active_count()
    for _ in Loader(batch_size=10, **many_groups):
        assert threading.active_count() == before + 1
        break
    assert threading.active_count() == before


def test_a_program_can_end_in_the_middle_of_an_epoch(many_groups):
    code = "import rampup, sys; kept = iter(rampup.Loader(sys.argv[1], 10, memory_budget=1_400_000)); next(kept)"
    done = subprocess.run([sys.executable, "-c", code, many_groups["source"]], capture_output=True, timeout=60)
    assert done.returncode == 0
    assert done.stderr == b""


@HELD_OR_STREAMED
@pytest.mark.parametrize("stick", [False, True])
@pytest.mark.parametrize("shuffle", [False, True])
def test_fixed_shards_have_dalis_boundaries_and_rotation(tmp_path, memory_budget, stick, shuffle):
    options = {"num_shards": 4, "stick_to_shard": stick, "shuffle": shuffle, "memory_budget": memory_budget}
    write(tmp_path, [60, 42], 9)
    loaders = [Loader(tmp_path, 10, shard_id=shard, **options) for shard in range(4)]
    shards = [list(range(*edges)) for edges in pairwise([0, 25, 51, 76, 102])]
    for epoch in range(3):
        for shard, loader in enumerate(loaders):
            batches = list(loader)
            rows = flat(batch["row"][batch.mask] for batch in batches)
            assert sorted(rows) == shards[shard if stick else (shard + epoch) % 4]
            assert len(batches) == 11
            assert (rows != sorted(rows)) == shuffle


@given(st.integers(7, 90), st.integers(1, 7), st.integers(1, 20), st.integers(1, 20), st.integers(0, 5))
def test_fixed_shards_resume_at_another_batch_size(count, shards, before, after, taken):
    rows = []
    for shard in range(shards):
        first, second = (
            Loader({"x": np.arange(count)}, size, shard_id=shard, num_shards=shards) for size in (before, after)
        )
        batches = list(islice(first, min(taken, len(first))))
        second.load_state_dict(first.state_dict())
        rows += flat(batch["x"][batch.mask] for batch in [*batches, *second])
    assert sorted(rows) == list(range(count))


@pytest.mark.slow
def test_a_ddp_job_of_three_processes_finishes_on_uneven_files(rampup_command):
    example = Path(__file__).parents[3] / "examples" / "own_loop.py"
    done = rampup_command("run", "--devices=3", "--", example)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("4,200 rows in 66 steps") == 2
