import itertools
import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rampup.api import data
from rampup.loader.parquet.files import ParquetFiles
from rampup.readers import shuffling


def sessions(path, count=20_000):
    rows = np.arange(count)
    columns = {"row": rows, "label": rows // 2000, "items": [[row] * (row % 3) for row in range(count)]}
    pq.write_table(pa.table(columns | {"nested": [[[1]]] * count}), path, row_group_size=1000)
    return pq.read_table(path).to_pylist()


def test_inspect_warns_of_sorted_data_and_shuffle_mends_it(tmp_path, quick_command):
    def inspect(path):
        return json.loads(quick_command("data", "inspect", path, "--memory-budget", "1MB", "--json").stdout)

    rows = sessions(tmp_path / "a.parquet")
    before = inspect("a.parquet")
    assert before["rows"] == 20_000
    assert before["row_groups"]["count"] == 20
    assert before["sorted_by"] == ["label"]
    assert before["columns"][2]["lengths"] == {"min": 0, "mean": 19_999 / 20_000, "max": 2}
    assert ["sorted by 'label'" in each or "'nested'" in each for each in before["warnings"]] == [True, True]

    assert quick_command("data", "prepare", "a.parquet", "--shuffle", "--out", "mixed").returncode == 0
    mixed = pq.read_table(tmp_path / "mixed").to_pylist()
    assert sorted(mixed, key=lambda row: row["row"]) == rows != mixed
    again = quick_command("data", "prepare", "a.parquet", "--shuffle", "--out", "mixed")
    assert again.returncode == 2
    assert "Choose another --out" in again.stderr


def test_a_shuffle_through_many_buckets_gives_the_order_of_one(tmp_path, monkeypatch):
    sessions(tmp_path / "a.parquet")
    orders = []
    for bucket_bytes in (2**30, 100_000):
        monkeypatch.setattr(shuffling, "_BUCKET_BYTES", bucket_bytes)
        (folder := tmp_path / str(bucket_bytes)).mkdir()
        shuffling.write_shuffled(ParquetFiles([tmp_path / "a.parquet"]), folder, tmp_path, seed=0)
        orders.append(pq.read_table(folder)["row"].to_pylist())
    assert orders[0] == orders[1]
    assert abs(np.corrcoef(orders[0], np.arange(20_000))[0, 1]) < 0.03


def test_raw_and_prepared_data_train_alike(tmp_path, quick_command):
    lines = [f"{user};{(7 * user + n * n) % 150};{n + 1}" for user in range(60) for n in range(6)]
    (tmp_path / "log.csv").write_text("\n".join(["Customer;thing;Time", *lines, ";5;5"]))
    assert "which column is the item" in quick_command("data", "prepare", "log.csv").stderr
    (tmp_path / "empty").mkdir()
    (tmp_path / "ready").symlink_to("empty")
    done = quick_command("data", "prepare", "log.csv", "--set", "item_column=thing", "--shuffle", "--out", "ready")
    assert "360 rows, 60 users" in done.stdout
    assert "Dropped 1 row(s): no user" in done.stdout
    assert json.loads(quick_command("data", "inspect", "ready", "--json").stdout)["users"] == 60
    raw, prepared = (
        json.loads(quick_command("train", "ncf", "--epochs", 1, "--json", "--data", *data).stdout)
        for data in (["l*.csv", "--set", "item_column=thing"], ["ready"])
    )
    assert raw["metrics"] == prepared["metrics"]
    assert "1 row(s) dropped: 1 no user" in raw["data_label"]


@pytest.mark.parametrize("renames", range(5))
def test_a_prepare_that_was_cut_off_can_be_repeated(tmp_path, renames):
    (tmp_path / "log.csv").write_text("user,item\n1,2\n")
    (out := tmp_path / "out").mkdir()
    prepare = partial(data.prepare, [str(tmp_path / "log.csv")], {}, shuffle=False, seed=0)
    prepare(out=None)
    if not (child := os.fork()):
        rename, counted = Path.rename, itertools.count()
        Path.rename = lambda *paths: os._exit(0) if next(counted) == renames else rename(*paths)
        try:
            prepare(out=out)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    assert prepare(out=out)["rows"] == 1
    assert {path.name for path in out.iterdir()} == {
        "_items.parquet",
        "_users.parquet",
        "_prepared.json",
        "interactions.parquet",
    }
