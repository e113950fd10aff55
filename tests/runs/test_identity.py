"""Changed work is never reused, and moved work is."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch import nn

import rampup
from rampup import InputError
from rampup.engine.identity.configuration import watching_files
from rampup.runs.modules import module_digests
from rampup.runs.spec import OBJECT, RunSpec

pytestmark = pytest.mark.usefixtures("shared_launcher")

MODEL = """
from pathlib import Path
import torch, rampup

def workload(data: Path, scale: float = 1.0, table: Path | None = None):
    def model():
        from parts.layers import network
        return network()

    return rampup.Workload(
        model=model,
        train=data,
        loss=lambda model, batch: scale * model(batch["x"][:, None])[:, 0] ** 2,
        recipe=rampup.Recipe(lr=0.01, batch_size=20_000),
    )
"""
LAYERS = "from torch import nn\nfrom .sizes import WIDTH\n\ndef network():\n"
LAYERS += "    return nn.Sequential(nn.Linear(1, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1))\n"


def write_rows(path, changed_row=None):
    """Uncompressed, so that one value in the middle changes neither the size nor the footer."""
    x = np.linspace(0, 1, 100_000, dtype=np.float32)
    if changed_row:
        x[changed_row] = 0.25
    pq.write_table(pa.table({"x": x}), path, compression="none", use_dictionary=False)


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project/parts").mkdir(parents=True)
    (folder / "layers.py").write_text(LAYERS)
    (folder / "sizes.py").write_text("WIDTH = 4\n")
    (folder.parent / "model.py").write_text(MODEL)
    (folder.parent / "table.txt").write_text("a")
    write_rows(folder.parent / "rows.parquet")
    return folder.parent


def train(project, **changes):
    changes = {"data": project / "rows.parquet", "table": project / "table.txt", **changes}
    return rampup.train(project / "model.py", out=project / "run", resume=True, quiet=True, **changes)


CHANGES = {
    "the code in the workload's file": lambda project: edit(project / "model.py", "** 2", "** 4"),
    "the code in parts.layers": lambda project: edit(project / "parts/layers.py", "Tanh", "ReLU"),
    "name or shape": lambda project: edit(project / "parts/sizes.py", "4", "16"),
    "it had lr=0.01": lambda project: edit(project / "model.py", "lr=0.01", "lr=0.5"),
    "it had scale=1": lambda project: edit(project / "model.py", "= 1.0", "= 1.0") or {"scale": 2},
    "it had seed=0": lambda project: {"seed": 1},
    "the data has changed, in train": lambda project: write_rows(project / "rows.parquet", changed_row=50_000),
    "the file that table names": lambda project: edit(project / "table.txt", "a", "b"),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_resume_of_changed_work_is_refused_and_loses_nothing(project, message):
    train(project, max_steps=2)
    before = {path: path.read_bytes() for path in project.glob("run/**/*") if path.suffix in (".json", ".safetensors")}
    with pytest.raises(InputError, match=message):
        train(project, **CHANGES[message](project) or {})
    assert {path: path.read_bytes() for path in before} == before


def test_a_finished_run_is_no_answer_for_changed_work(project):
    train(project)
    edit(project / "parts/layers.py", "Tanh", "ReLU")
    with pytest.raises(InputError, match=r"parts\.layers"):
        train(project)


def test_the_same_work_resumes_after_a_move_a_comment_and_another_spelling(project, tmp_path):
    train(project, max_steps=2, scale=2.0)
    moved = shutil.move(project, tmp_path / "elsewhere")
    (moved / "rows.parquet").rename(moved / "renamed.parquet")
    edit(moved / "model.py", "import torch, rampup", "import torch, rampup  # as ever")
    assert train(moved, data=moved / "renamed.parquet", scale="2", lr="1e-2")["resumed_from_step"] == 2


def test_same_code_vouches_for_the_code_and_for_nothing_else(project):
    train(project, max_steps=2)
    edit(project / "model.py", "    def model():", "    print('loading')\n\n    def model():")
    with pytest.raises(InputError, match="it had lr"):
        train(project, same_code=True, lr=0.5)
    assert train(project, same_code=True)["resumed_from_step"] == 2


def test_predict_follows_a_moved_project_and_refuses_changed_code(project, tmp_path):
    train(project)
    moved = shutil.move(project, tmp_path / "elsewhere")
    assert rampup.predict(moved / "run", quiet=True)["rows"] == 100_000
    edit(moved / "parts/layers.py", "Tanh", "ReLU")
    with pytest.raises(InputError, match=r"parts\.layers.*--same-code"):
        rampup.predict(moved / "run", out=tmp_path / "again.parquet", quiet=True)


def test_a_configuration_file_counts_and_a_cache_that_loading_makes_does_not(project):
    loading = "import json\nHERE = Path(__file__).parent\nPOWER = json.loads((HERE / 'config.json').read_text())\n"
    loading += "cache = HERE / 'words.json'\ncache.read_text() if cache.exists() else cache.write_text('[]')\n"
    edit(project / "model.py", "def workload", loading + "def workload")
    (project / "config.json").write_text("2")
    train(project, max_steps=1)
    assert train(project, max_steps=2)["resumed_from_step"] == 1
    (project / "config.json").write_text("4")
    with pytest.raises(InputError, match=r"the configuration in config\.json"):
        train(project)


def test_an_option_may_name_a_file_that_the_run_makes(project, monkeypatch):
    edit(project / "model.py", "table: Path | None = None", "table: str = '', log: str = ''")
    monkeypatch.chdir(project)
    train(project, max_steps=1, log="losses.txt")
    (project / "losses.txt").write_text("0.5")
    assert train(project, log="losses.txt")["resumed_from_step"] == 1


def test_a_format_1_spec_with_a_token_or_of_an_object_asks_for_the_same(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    now = RunSpec(workload="/new/model.py", options={"hf_token": "${RAMPUP_SECRET_HF_TOKEN}"})
    assert now.conflict(RunSpec(format=1, workload="/old/model.py", options={"hf_token": "made-up-1234"})) == ""
    assert now.replace(options={}).conflict(RunSpec(format=1, workload=OBJECT)) == ""


def test_what_only_predict_uses_is_no_part_of_the_code(project):
    before = module_digests(project / "model.py")
    edit(project / "model.py", "train=data,", "train=data, predict=doubled,")
    with (project / "model.py").open("a") as file:
        file.write("def doubled(model, batch):\n    return 2\n\nif __name__ == '__main__':\n    print(1)\n")
    assert module_digests(project / "model.py") == before


@pytest.mark.slow
def test_a_sweep_measures_again_what_changed_and_only_that(project, tmp_path, quick_command):
    (project / "script.py").write_text("import parts.sizes\n")
    benchmarks = {
        "model": {"workload": "model.py", "data": "rows.parquet", "seconds": 0.1, "repeats": 1},
        "script": {"command": "python3 script.py"},
    }
    sweep = {"systems": {"box": {"devices-ids": [0], "cpu": True}}, "benchmarks": benchmarks}
    (project / "benchmarks.yml").write_text(json.dumps(sweep))

    def bench(folder):
        return quick_command("bench", folder / "benchmarks.yml", "--out", folder / "sweep").stderr

    bench(project)
    moved = shutil.move(project, tmp_path / "elsewhere")
    assert "0 attempt(s) left" in bench(moved)
    edit(moved / "parts/sizes.py", "4", "16")
    assert "2 attempt(s) left" in bench(moved)
    assert len(list(moved.glob("sweep/earlier/*/*/1/attempt.json"))) == 2


# Workloads that are objects


class Rows(torch.utils.data.Dataset):
    """It counts its reads and caches its rows, which is no change to the data."""

    def __init__(self, values, folder=None):
        self.values, self.folder = values, folder
        self.reads, self.cache = 0, {}

    def __len__(self):
        return len(self.values)

    def __getitem__(self, row):
        self.reads += 1
        if row not in self.cache:
            value = self.values[row] if self.folder is None else float((self.folder / f"{row}.txt").read_text())
            self.cache[row] = torch.tensor([value], dtype=torch.float32)
        return {"x": self.cache[row]}


class Files(torch.utils.data.Dataset):
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, row):
        return {"x": torch.tensor([float(self.paths[row].read_text())])}


def squared(model, batch, factor=1.0):
    return factor * model(batch["x"])[:, 0] ** 2


def resumed(tmp_path, rows, loss=squared, **changes):
    workload = rampup.Workload(
        model=lambda: nn.Linear(1, 1), train=rows, loss=loss, recipe=rampup.Recipe(batch_size=50)
    )
    return rampup.train(workload, out=tmp_path / "run", resume=True, quiet=True, **changes)["resumed_from_step"]


SOURCES = {
    "array": lambda values: {"x": values[:, None].astype(np.float32)},
    "dataset": Rows,
    "list": lambda values: Rows(values.tolist()),
    "subset": lambda values: torch.utils.data.Subset(Rows(values), range(1, 199)),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_one_changed_value_in_any_source_is_noticed(tmp_path, kind):
    values = np.arange(200.0)
    rows = SOURCES[kind](values.copy())
    resumed(tmp_path, rows, max_steps=1)
    assert resumed(tmp_path, rows, max_steps=2) == 1
    values[101] = -1
    with pytest.raises(InputError, match="the data has changed"):
        resumed(tmp_path, SOURCES[kind](values))


@pytest.mark.parametrize("knows_its_files", [True, False])
def test_a_datasets_files_go_by_their_content(tmp_path, knows_its_files):
    def rows(folder):
        return Files([folder / f"{row}.txt" for row in range(200)]) if knows_its_files else Rows(range(200), folder)

    (folder := tmp_path / "rows").mkdir()
    for row in range(200):
        (folder / f"{row}.txt").write_text(str(row))
    resumed(tmp_path, rows(folder), max_steps=1)
    moved = folder.rename(tmp_path / "moved")
    assert resumed(tmp_path, rows(moved), max_steps=2) == 1
    (moved / "101.txt").write_text("102")
    with pytest.raises(InputError, match=r"the data .*has changed"):
        resumed(tmp_path, rows(moved))


@pytest.mark.parametrize("other", [lambda model, batch: squared(model, batch) ** 2, partial(squared, factor=0.5)])
def test_an_objects_changed_function_is_noticed(tmp_path, other):
    rows = SOURCES["array"](np.arange(200.0))
    resumed(tmp_path, rows, max_steps=1)
    with pytest.raises(InputError, match="the workload's code has changed"):
        resumed(tmp_path, rows, other)


def test_an_objects_changed_entry_of_a_dict_is_noticed(tmp_path):
    rows, settings = SOURCES["array"](np.arange(200.0)), {"factor": 0.5, "note": "first"}

    def loss(model, batch):
        return squared(model, batch, settings["factor"])

    resumed(tmp_path, rows, loss, max_steps=1)
    settings |= {"note": "second"}
    assert resumed(tmp_path, rows, loss, max_steps=2) == 1
    settings |= {"factor": 0.25}
    with pytest.raises(InputError, match="the workload's code has changed"):
        resumed(tmp_path, rows, loss)


def test_what_another_thread_reads_meanwhile_is_no_configuration(tmp_path):
    for name in ("own.json", "beat.json"):
        (tmp_path / name).write_text("{}")
    with watching_files() as opened, ThreadPoolExecutor() as pool:
        (tmp_path / "own.json").read_text()
        pool.submit((tmp_path / "beat.json").read_text).result()
    assert list(opened) == [tmp_path / "own.json"]
