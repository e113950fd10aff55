"""What earlier releases stored still opens, whole. Each numbered folder holds what `make.py` wrote at the time."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from formats.make import LOADER, TINY
from safetensors.torch import load_file
from torch.testing import assert_close

import rampup

pytestmark = pytest.mark.usefixtures("shared_launcher")


@pytest.fixture(params=sorted(Path(__file__).parent.glob("[0-9]*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_a_run_is_reported_and_predicts(stored, quick_command):
    (run,) = json.loads(quick_command("report", "run", "--json").stdout)["runs"]
    assert run["metrics"] == json.loads((stored / "run/result.json").read_text())["metrics"]
    assert len(pq.read_table(rampup.predict(stored / "run", top_k=3)["out"])) == TINY["users"]


def test_a_checkpoint_resumes_by_command_to_the_weights_of_the_unbroken_run(stored, quick_command):
    words = ["train", "ncf", *(f"--set={key}={value}" for key, value in TINY.items()), "--out=checkpoint", "--resume"]
    assert quick_command(*words, "--lr", 0.5).returncode == 2
    assert json.loads(quick_command(*words, "--json").stdout)["resumed_from_step"] == 25
    resumed, unbroken = (load_file(stored / name / "model.safetensors") for name in ("checkpoint", "run"))
    assert_close(resumed, unbroken, rtol=0, atol=1e-4)


def test_a_run_that_was_killed_resumes_too_but_not_at_another_batch_size(stored):
    (stored / "checkpoint/result.json").unlink()
    with pytest.raises(rampup.InputError, match="batch_size=64"):
        rampup.train("ncf", **TINY | {"batch_size": 32}, out=stored / "checkpoint", resume=True)
    assert rampup.train("ncf", **TINY, out=stored / "checkpoint", resume=True)["resumed_from_step"] == 25


def test_a_run_of_the_earlier_fast_recipe_on_two_ranks_goes_on_as_it_began(tmp_path):
    run = shutil.copytree(Path(__file__).with_name("1") / "fast-checkpoint", tmp_path / "run")
    began = rampup.Recipe(**json.loads((run / "result.json").read_text())["recipe"])
    options = {key: value for key, value in TINY.items() if key not in rampup.Recipe.model_fields}
    for max_steps in (5, 6):
        result = rampup.train(
            "ncf", **options, recipe="fast", precision="fp32", max_steps=max_steps, out=run, resume=True
        )
    assert result["resumed_from_step"] == 5
    assert rampup.Recipe(**result["recipe"]) == began.replace(batch_norm="local", devices=1, max_steps=6)


@pytest.mark.filterwarnings("ignore:Row groups")
def test_a_loader_state_goes_on_with_the_rows_that_are_left(stored):
    saved = json.loads((stored / "loader.json").read_text())
    (loader := rampup.Loader(stored / "rows.parquet", **LOADER | {"batch_size": 64})).load_state_dict(saved["state"])
    assert saved["state"]["layout"]
    assert sorted(saved["seen"] + [row for batch in loader for row in batch["id"].tolist()]) == list(range(2000))


def test_a_search_is_reported_and_its_recipe_is_its_winner(stored, quick_command):
    (search,) = json.loads(quick_command("report", "search", "--json").stdout)["runs"]
    options = {key: value for key, value in TINY.items() if key not in rampup.Recipe.model_fields}
    plan = rampup.train("ncf", **options, recipe=stored / "search/recipe.yaml", dry_run=True)
    assert search["verdict"] == "reached_target"
    assert plan["recipe"] == search["winner"]


def test_prepared_data_is_what_its_log_gives_today(stored):
    for name, folder, options in (("ncf", "prepared", {"eval_negatives": 5}), ("sessions", "days", {})):
        then, now = (rampup.train(name, data=stored / data, dry_run=True, **options) for data in (folder, "log.csv"))
        assert then["rows"] == now["rows"]


def test_a_sweep_has_nothing_left_to_do(stored, quick_command):
    before = json.loads((stored / "sweep/sweep.json").read_text())["runs"]
    done = quick_command("bench", "--out", "sweep", "--json")
    assert "0 attempt(s) left" in done.stderr
    assert [run["metrics"] for run in json.loads(done.stdout)["runs"]] == [run["metrics"] for run in before]


def test_a_run_on_clicks_in_format_1_keeps_its_even_split(train, quick_command, tmp_path):
    rows = (f"{n % 2},{n},s{n // 4},2024-01-01 10:{n:02}:00" for n in range(60))
    (tmp_path / "ads.csv").write_text("\n".join(["label,I1,C1,time", *rows]))
    asked = {"data": tmp_path / "ads.csv", "size": "tiny", "categorical": "C1", "batch_size": 8}
    run = train("=dlrm", out=tmp_path / "run", **asked, time_column="none", max_steps=2)
    spec = json.loads((run.path / "spec.json").read_text())
    del spec["options"]["time_column"]
    (run.path / "spec.json").write_text(json.dumps(spec | {"format": 1}))
    assert quick_command("predict", "run", "--data", "ads.csv").returncode == 0
    assert "spread evenly" in train("=dlrm", out=run.path, **asked)["data_label"]
