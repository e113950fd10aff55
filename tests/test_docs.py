"""Every snippet runs, on synthetic stand-ins for the files that it names. Those for a cluster run in test_guide.py."""

import gzip
import re
import runpy
import shutil
import subprocess
import tomllib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pictures
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import toys
from snippets import PAGES, ROOT, blocks, commands, needs_a_cluster
from stores import serving
from typer.main import get_command

import rampup
from rampup.cli.app import app
from rampup.launch.local import LocalLauncher
from rampup.launch.sites import load_site
from rampup.recipe.recipe import optimizer_names

pytestmark = pytest.mark.usefixtures("shared_launcher")

SLOW_PAGES = ("buckets", "images", "models", "ncf", "sessions", "trackers")
SAMPLES = ROOT / "tests/formats/1"


def write(path, **columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path)


@pytest.fixture(autouse=True)
def files(tmp_path, cache, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.py").write_text(blocks("first-search", "python")[0])
    (tmp_path / "longer.yaml").write_text(*blocks("no-gain", "yaml"))
    for name, sample in {"days": "days", "runs/old": "sweep", "runs/new": "sweep", "search": "search"}.items():
        shutil.copytree(SAMPLES / sample, tmp_path / name)
    log = (SAMPLES / "log.csv").read_text()
    for name in ("clicks.csv", "2019-Oct.csv"):
        (tmp_path / name).write_text(log)
    (tmp_path / "clicks").mkdir()
    (tmp_path / "clicks/1.csv.gz").write_bytes(gzip.compress(log.replace("item", "sku").encode()))
    for name in ("ml-1m", "mnist", "fashion-mnist"):  # as if they had been fetched
        (cache / name).mkdir(parents=True)
        if name != "ml-1m":
            pictures.save_idx(cache / name)
    (cache / "ml-1m/ratings.dat").write_text("".join(f"{n // 5}::{n % 199}::4::{10**9 + n}\n" for n in range(400)))
    pictures.save_folders(tmp_path / "photos")
    write(tmp_path / "sessions/0.parquet", items=[[1, 2], [3]] * 5, y=[0, 1] * 5)
    write(tmp_path / "images.parquet", image=list(map(pictures.png, pictures.PIXELS)))
    x, y = toys.classes(64, 0, np.float32).values()
    for name in ("valid", "rows", "monday", "tuesday", "wednesday"):
        write(tmp_path / name / "0.parquet", x=pa.FixedSizeListArray.from_arrays(x.ravel(), 6), y=y)


@pytest.fixture
def bucket(cache, monkeypatch):
    with serving("s3") as store:
        for name, value in store.variables.items():
            monkeypatch.setenv(name, value)
        store.put(cache / "ml-1m", "ml-1m")
        monkeypatch.setattr("rampup.launch.executor.LocalLauncher", LocalLauncher)  # Its ranks have those variables.
        yield


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=[pytest.mark.slow] * (Path(page).stem in SLOW_PAGES))
        for page in PAGES
        if blocks(page, "sh")
    ],
)
def test_the_commands_of_a_page_run(page, quick_command, tmp_path, request):
    if any("s3://" in block for block in blocks(page, "sh")):
        request.getfixturevalue("bucket")
    lines = [words for words in commands(page) if not needs_a_cluster(words)]
    for words in lines:
        if words[0] == "make":  # CI calls `make test` itself.
            assert subprocess.run(["make", "--dry-run", *words[1:]], cwd=ROOT, capture_output=True).returncode == 0
        elif words[0] in ("python3", "pip"):  # CI installs in the same way.
            assert subprocess.run(["bash", "-n"], input=" ".join(words), text=True).returncode == 0
        else:
            if words[1:] == ["bench"]:  # One brief run of the file that --init wrote
                text = Path("benchmarks.yml").read_text().replace("AMP: true", "AMP: false").partition("  mnist:")[0]
                text = re.sub(r"\[(\d+), .*\]", r"[\1]", text).replace("seconds: 5", "seconds: 0.1\n    repeats: 1")
                Path("benchmarks.yml").write_text(text)
            if "prepare" in words:
                shutil.rmtree(tmp_path / words[-1], ignore_errors=True)
            done = quick_command(*words[1:])
            assert words[0] == "rampup"
            assert done.returncode == 0, (words, done.stderr)


def ran(page, number, **names):
    exec(blocks(page, "python")[number], names := {"rampup": rampup, **names})
    return names


def trains(tmp_path, before, page):
    """In a process of its own, since the framework has to be chosen before it is imported."""
    (tmp_path / "own.py").write_text(f"import os\nos.chdir({str(tmp_path)!r})\n" + before + blocks(page, "python")[0])
    return rampup.train(tmp_path / "own.py", epochs=1, out=tmp_path / "run")["metrics"]["valid"].keys() == {"accuracy"}


ROWS = "import rampup, pyarrow.parquet as pq, numpy as np\n"
ROWS += "x, y = x_valid, y_valid = [np.stack(each.to_numpy()) for each in pq.read_table('rows')]\n"


def test_the_tutorials_workload_learns(tmp_path):
    assert rampup.train(tmp_path / "model.py", epochs=1, out=tmp_path / "run")["metrics"]["valid"]["accuracy"] > 0.8


def test_the_keras_workload_trains(tmp_path):
    build = "import keras\nbuild = lambda: keras.Sequential([keras.Input((6,)), keras.layers.Dense(3, 'softmax')])\n"
    assert trains(tmp_path, ROWS + build, "frameworks")


def test_the_jax_workload_trains(tmp_path):
    model = "import optax\ninit = lambda key: np.zeros((6, 3), 'f')\nforward = lambda params, x: x @ params\n"
    assert trains(tmp_path, ROWS + model, "jax")


def test_the_jax_loop_sees_every_row():
    import jax
    from jax.sharding import NamedSharding, PartitionSpec

    given = {"NamedSharding": NamedSharding, "PartitionSpec": PartitionSpec, "params": 0}
    mesh, step = jax.sharding.Mesh(jax.devices(), "data"), jax.jit(lambda count, batch: count + batch.mask.sum())
    assert ran("jax", 1, **given, mesh=mesh, step=step)["params"] == 64


def test_the_dali_loader_decodes():
    from nvidia.dali import fn

    assert next(iter(ran("frameworks", 1, fn=fn)["loader"]))["image"].shape == (102, 224, 224, 3)


def test_the_loaders_loop_has_a_loss_for_each_row():
    import torch

    assert ran("loader", 0, F=torch.nn.functional, model=lambda items: items.float())["losses"].shape == (10,)


def test_the_scheduler_peaks_at_the_prototypes_rate():
    from torch.optim.lr_scheduler import OneCycleLR

    assert ran("workloads", 0, OneCycleLR=OneCycleLR)["schedule"](0.299) == pytest.approx(1, abs=1e-3)


def test_the_periods_train(tmp_path):
    periods = ran("workloads", 1, pairwise=pairwise, days=["monday", "tuesday", "wednesday"])["periods"]
    workload = rampup.Workload(**vars(toys.mlp(double=False, valid_rows=5)) | {"valid": None, "periods": periods})
    assert [each["name"] for each in rampup.train(workload, out=tmp_path / "run")["periods"]] == [
        "tuesday",
        "wednesday",
    ]


def test_the_lightning_line_gives_the_loaders_batch():
    from lightning_toys import Module, loaders

    train, valid = loaders()
    assert ran("trainers", 0, Module=Module, loader=train, valid_loader=valid)["workload"].recipe.batch_size == 16


def test_the_trainers_line_gives_its_arguments():
    import trainer_toys
    from transformers import Trainer

    own = trainer_toys.trainer()
    given = {"arguments": own.args, "collator": own.data_collator, "build_model": trainer_toys.model}
    names = ran("trainers", 1, Trainer=Trainer, **given, train_rows=own.train_dataset, valid_rows=own.eval_dataset)
    assert names["workload"].recipe.lr == 0.01


def test_the_own_loop_has_a_batch_for_each_of_the_schedulers_steps():
    from torch.utils.data import DataLoader

    names = ran("own-code", 0, model=toys.network(), dataset=range(1000), DataLoader=DataLoader)
    assert len(list(names["loader"])) == names["scheduler"].total_steps


def test_the_technique_builds_its_optimizer_and_is_registered_as_one():
    import torch

    built = ran("own-technique", 0)["technique"].for_torch([{"params": [torch.zeros(1)]}], rampup.Recipe(lr=0.5))
    assert built.param_groups[0]["lr"] == 0.5
    assert list(tomllib.loads(*blocks("own-technique", "toml"))["project"]["entry-points"]["rampup.techniques"]) == [
        "optimizer.nadam"
    ]


def test_the_site_loads(tmp_path):
    (tmp_path / "lab.toml").write_text(*blocks("clusters", "toml"))
    assert load_site("lab.toml").gpus_per_node == 8


def test_the_scripts_pattern_finds_the_last_score_of_its_output():
    (words,) = commands("scripts")
    assert re.findall(words[words.index("--valid") + 1], *blocks("scripts", "text"))[-1] == "0.947"


@pytest.mark.slow
def test_the_first_search_goes_as_the_tutorial_shows(quick_command):
    done = quick_command("scale", "model.py", "--out", "first")
    assert "kept: " in done.stdout
    for words in ("Rows: 40,000 train", "Reference", "The smallest margin", "Probe", "Search for a", "Confirming"):
        assert words in "".join(blocks("first-search", "text"))
        assert words in done.stdout + done.stderr


def as_built(page):
    hook = runpy.run_path(str(ROOT / "docs/hooks/reference.py"))
    return hook["on_page_markdown"](PAGES[page].read_text())


def test_the_reference_describes_each_recipe_key_once():
    described = re.findall(r"^\| `(\w+)` \| (?:unset|`[^`|]+`) \| \S.*\. \|$", as_built("recipes"), re.MULTILINE)
    assert described == list(rampup.Recipe.model_fields)


def test_the_description_of_optimizer_names_each_built_in_one():
    description = rampup.Recipe.model_fields["optimizer"].description
    assert set(re.findall(r"`(\w+)`", description)) == {*optimizer_names(), "own"}


def test_the_reference_describes_every_command_and_flag():
    sections = dict(section.split("\n", 1) for section in as_built("commands").split("\n## ")[1:])
    waiting = [("rampup", get_command(app))]
    for name, command in waiting:
        inner = getattr(command, "commands", {}).items()
        waiting += [(f"{name} {word}", each) for word, each in inner if not each.hidden]
        assert command.help, name
        for parameter in (each for each in command.params if not each.hidden):
            assert parameter.help, (name, parameter.name)
            assert parameter.help in sections[name].replace("`", ""), (name, parameter.name)
            for flag in (each for each in parameter.opts if each.startswith("-")):
                assert re.search(rf"^\| [^|]*`{flag}[ `]", sections[name], re.MULTILINE), (name, flag)


def test_no_other_snippet_has_been_added():
    """Every `sh` block is run, and a `text` block only shows output."""
    counts = {page: len(blocks(page, r"(?!sh|text)\w+")) for page in PAGES}
    tested = {"first-search": 1, "frameworks": 2, "jax": 2, "loader": 1, "workloads": 2, "clusters": 1}
    tested |= {"trainers": 2, "own-code": 1, "own-technique": 2, "no-gain": 1}
    assert {page: count for page, count in counts.items() if count} == tested


def text_of(path):
    return as_built("commands") if path == PAGES["commands"] else path.read_text()


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [*PAGES.values(), ROOT / "CONTRIBUTING.md"]:
        for name, heading in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            titles = re.findall(r"^#+ (.*)", text_of(target), re.MULTILINE) if heading else [""]
            assert heading in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in titles], page
