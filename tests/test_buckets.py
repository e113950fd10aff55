"""Parquet and mirrors in a bucket, against servers that the tests start themselves."""

import json
import pickle
import shutil
import subprocess
import sys
import time
from itertools import islice

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from marks import slow
from safetensors.torch import load_file
from stores import SECRET, serving

import rampup
from rampup import InputError, Loader, RunError
from rampup.buckets import address_of, listing
from rampup.loader.parquet.fetching import ReadAhead

pytestmark = pytest.mark.filterwarnings("ignore:.*data prepare --shuffle")

WORKLOAD = """
import os, time
from pathlib import Path
import torch, rampup

def loss(model, batch):
    time.sleep(float(os.environ.get("STEP_SECONDS", 0)))
    return (model(batch["x"][:, None])[:, 0] - batch["x"].sin()).square()

def workload(data: Path):
    valid = data / "valid" if (data / "valid").exists() else None
    recipe = rampup.Recipe(lr=0.01, batch_size=10, epochs=10, checkpoint_seconds=0.01)
    rows = {"train": data / "train", "valid": valid, "columns": ["x"]}
    return rampup.Workload(model=lambda: torch.nn.Linear(1, 1).double(), loss=loss, recipe=recipe, **rows)
"""


@pytest.fixture(scope="module")
def server():
    with serving("s3") as store:
        yield store


@pytest.fixture(autouse=True)
def store(server, monkeypatch):
    for name, value in server.variables.items():
        monkeypatch.setenv(name, value)
    server.order(busy=0)
    return server


def write(folder, files, rows, name="part {:04}+%20é.parquet", first=0, **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(files):
        row = first + number * rows + np.arange(rows)
        table = pa.table({"row": row, "x": np.cos(row), "text": [f"row {each}" for each in row]})
        pq.write_table(table, folder / name.format(number), **options)
    return folder


def batches(loader, count=None):
    return [{name: column.tolist() for name, column in batch.items()} for batch in islice(loader, count)]


@pytest.mark.parametrize("files", [12, slow(1010)])
def test_the_batches_equal_those_from_disk(store, tmp_path, files):
    write(tmp_path / "shop=7", files, 30)
    write(tmp_path / "shop=8", 1, 30_000, "without an ending", row_group_size=20_000)
    (tmp_path / "_SUCCESS").touch()
    store.put(tmp_path, f"my data {files}")
    for options in ({}, {"memory_budget": "1MB", "rank": 1, "world_size": 2}):
        disk, bucket = (Loader(place, 500, **options) for place in (tmp_path, f"s3://bucket/my data {files}/"))
        assert batches(disk, 5) == batches(bucket, 5)
        disk.load_state_dict(state := disk.state_dict()), bucket.load_state_dict(state)
        assert batches(disk) == batches(bucket)


def test_a_pattern_some_columns_and_workers(store, tmp_path):
    write(tmp_path / "train/day=1", 3, 50), write(tmp_path / "train/day=2", 2, 50), write(tmp_path / "test/day=x", 1, 5)
    store.put(tmp_path, "pattern")
    options = {"columns": ["x", "day"], "workers": 1, "memory_budget": 3000}
    expected = batches(Loader(tmp_path / "train/**/*1+*.parquet", 16, **options))
    assert batches(Loader("s3://bucket/pattern/train/**/*1+*.parquet", 16, **options)) == expected
    assert set(expected[0]["day"]) <= {"1", "2"}  # They are text, as the other split's is.


def test_google_storage_gives_the_same_batches(tmp_path, monkeypatch):
    with serving("gs") as google:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", google.url)
        google.put(write(tmp_path, 3, 40), "my data")
        loader = Loader("gs://bucket/my data", 16, memory_budget=3000)
        assert batches(loader) == batches(Loader(tmp_path, 16, memory_budget=3000))
        loader = Loader("gs://bucket/my data", 16)
        google.put(tmp_path, "my data")
        with pytest.raises(InputError, match="has changed"):
            list(loader)


def test_streaming_finds_its_groups_fetched_and_holds_no_more_than_its_share(store, tmp_path, monkeypatch):
    store.put(write(tmp_path, 2, 20_000, row_group_size=1000), "ahead")
    take, seen = ReadAhead.take, []

    def watched(self, group):
        seen.append((group in self._begun, sum(each.size for each in self._begun)))
        return take(self, group)

    monkeypatch.setattr(ReadAhead, "take", watched)
    list(Loader("s3://bucket/ahead", 500, memory_budget=1_600_000, shuffle=False))
    were_begun, held = zip(*seen, strict=True)
    assert were_begun == (True,) * 40
    assert 100_000 < max(held) <= 200_000
    assert pickle.loads(pickle.dumps(ReadAhead(7))).most_bytes == 7


def test_a_passing_error_is_tried_again(store, tmp_path):
    store.put(write(tmp_path, 1, 40), "busy")
    loader = Loader("s3://bucket/busy", 16, columns=["x"])
    store.order(busy=1)
    assert batches(loader) == batches(Loader(tmp_path, 16, columns=["x"]))


@pytest.mark.parametrize(("rows", "first"), [(40, 1), (2, 0)], ids=["at once and as large", "shorter"])
def test_an_object_that_changed_is_noticed(store, tmp_path, rows, first):
    store.put(write(tmp_path, 2, 40, compression=None), "changed")
    loader = Loader("s3://bucket/changed", 16, columns=["text"])
    store.put(write(tmp_path, 1, rows, first=first, compression=None), "changed")
    with pytest.raises(InputError, match=r"s3://bucket/changed/part 0000.* has changed since it was opened"):
        list(loader)


@pytest.mark.parametrize(
    ("place", "message"),
    [
        ("s3://bucket/denied.parquet", "Access to s3://bucket/denied.parquet is denied. Check AWS_PROFILE"),
        ("s3://absent/data", "There is no bucket s3://absent"),
        ("s3://bucket/nothing", "There is no object at s3://bucket/nothing"),
        ("s3://bucket/bad/cut.parquet", "s3://bucket/bad/cut.parquet is cut short"),
        ("s3://bucket/bad/empty.parquet", "s3://bucket/bad/empty.parquet is cut short"),
        ("s3://bucket/bad/table/day=1", "s3://bucket/bad/table belongs to a table in the Delta Lake format"),
        (f"s3://testing:{SECRET}@bucket/data", "Credentials go in AWS_PROFILE"),
        (f"s3://bucket/data?secret_key={SECRET}", "Credentials go in AWS_PROFILE"),
    ],
)
def test_what_cannot_be_read_is_named(store, tmp_path, place, message):
    (whole,) = write(tmp_path / "table/day=1", 1, 40).iterdir()
    write(tmp_path / "table/_delta_log", 1, 1, "0.json")
    (tmp_path / "cut.parquet").write_bytes(whole.read_bytes()[:-20])
    (tmp_path / "empty.parquet").touch()
    store.put(tmp_path, "bad")
    with pytest.raises(InputError, match=message) as error:
        Loader(place, 16)
    assert SECRET not in str(error.value)


@pytest.mark.slow
def test_a_built_in_workload_and_the_data_commands_take_a_bucket(store, tmp_path, quick_command):
    rng = np.random.default_rng(0)
    log = {"user": rng.integers(30, size=600), "item": rng.integers(400, size=600), "timestamp": np.arange(600)}
    (folder := tmp_path / "log").mkdir()
    pq.write_table(pa.table(log), folder / "a b.parquet")
    store.put(folder, "log")
    assert json.loads(quick_command("data", "inspect", "s3://bucket/log", "--json").stdout)["rows"] == 600
    from rampup.workloads.ncf import workload

    spec = {"dry_run": True, "quiet": True}
    code = f"import rampup; print(rampup.train('ncf', data='s3://bucket/log', **{spec})['data_label'])"
    label = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert label.strip() == workload(folder).data_label


def names_at(place):
    return [each.address.name for each in listing(address_of(place))]


def test_a_killed_run_resumes_from_its_mirror_elsewhere(store, tmp_path, rampup_command, monkeypatch):
    store.put(write(tmp_path / "data/train", 3, 40).parent, "rows")
    (tmp_path / "w.py").write_text(WORKLOAD)
    words = ["train", "w.py", "--data=s3://bucket/rows", "--mirror-to=s3://bucket/runs/a b"]
    with monkeypatch.context() as slowly:
        slowly.setenv("STEP_SECONDS", "0.2")
        first = psutil.Popen([sys.executable, "-m", "rampup", *words, "--out=first"], cwd=tmp_path)
    while not any(name.startswith("step-") for name in names_at("s3://bucket/runs/a b")):
        assert first.poll() is None
        time.sleep(0.2)
    for process in (first, *first.children(recursive=True)):
        process.kill()
    first.wait()
    shutil.rmtree(tmp_path / "first")
    assert "already holds a run" in rampup_command(*words, "--out=second").stderr
    result = json.loads(rampup_command(*words, "--out=second", "--resume", "--json").stdout)
    assert result["resumed_from_step"] > 0
    exec(WORKLOAD, scope := {})
    rampup.train(scope["workload"](tmp_path / "data"), out=tmp_path / "whole", quiet=True)
    torch.testing.assert_close(*(load_file(tmp_path / run / "model.safetensors") for run in ("second", "whole")))
    kept = [".tracking-id", "metrics.jsonl", "model.safetensors", "result.json", "spec.json"]
    assert names_at("s3://bucket/runs/a b") == kept
    assert not [path for path in (tmp_path / "second").iterdir() if SECRET.encode() in path.read_bytes()]


def test_a_mirror_is_never_mixed_with_anything_else(store, tmp_path):
    from toys import mlp

    def train(out, mirror_to, **more):
        return rampup.train(mlp(), out=tmp_path / out, mirror_to=f"s3://bucket/{mirror_to}", quiet=True, **more)

    store.put(write(tmp_path / "data", 1, 4), "taken")
    train("a", "a", max_steps=2), train("b", "b", max_steps=3)
    before = listing(address_of("s3://bucket/a"))
    for out, mirror_to, more, message in [
        ("c", "taken", {}, "is not empty and holds no run"),
        ("c", "denied", {}, "is denied"),
        ("b", "a", {}, "holds another run"),
        ("c", "a", {"seed": 1}, "seed"),
    ]:
        with pytest.raises(InputError, match=message):
            train(out, mirror_to, resume=True, **more)
    assert [each[:2] for each in listing(address_of("s3://bucket/a"))] == [each[:2] for each in before]
    assert train("d", "a", resume=True)["resumed_from_step"] == 2
    weights = (model := tmp_path / "d/model.safetensors").read_bytes()
    model.write_bytes(b"")
    train("d", "a", resume=True)
    assert model.read_bytes() == address_of("s3://bucket/a/model.safetensors").read_bytes() == weights
    (tmp_path / "live").mkdir()
    (tmp_path / "live/.tracking-id").write_text("of a run before its first checkpoint")
    store.put(tmp_path / "live", "live")
    with pytest.raises(InputError, match="already holds a run"):
        train("e", "live")
    with pytest.raises(InputError, match="lies within --data"):
        train("e", "taken/run", data="s3://bucket/taken")


def test_a_name_with_brackets_is_no_pattern(store, tmp_path):
    write(tmp_path / "v[1]", 1, 4), write(tmp_path / "v1", 1, 4, first=1000)
    store.put(tmp_path, "brackets")
    assert batches(Loader("s3://bucket/brackets/v[1]", 4)) == batches(Loader(tmp_path / "v[1]", 4))


def test_a_server_that_stops_loses_nothing(tmp_path, monkeypatch, store):
    from toys import mlp

    with serving("s3") as failing, monkeypatch.context() as patch:
        for name, value in failing.variables.items():
            patch.setenv(name, value)
        failing.put(write(tmp_path / "data", 2, 40), "rows")
        loader = Loader("s3://bucket/rows", 16)
        workload = rampup.Workload(**vars(mlp()) | {"after_step": lambda *_: failing.process.kill()})
        with pytest.raises(RunError, match=r"The run is safe in .*run, but its mirror is behind\. Cannot reach s3://"):
            rampup.train(workload, out=tmp_path / "run", mirror_to="s3://bucket/late", quiet=True)
        with pytest.raises(RunError, match="Cannot reach s3://bucket/rows/part"):
            list(loader)
    again = {"resume": True, "same_code": True, "quiet": True}
    assert rampup.train(mlp(), out=tmp_path / "run", mirror_to="s3://bucket/late", **again)["status"] == "completed"
    assert "model.safetensors" in names_at("s3://bucket/late")
