"""`scale` from end to end, with real training."""

import dataclasses
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from functools import partial
from statistics import mean

import pytest
import toys
from snippets import blocks

import rampup

pytestmark = pytest.mark.usefixtures("shared_launcher")


@pytest.fixture(scope="module")
def scaled(toys_file, tmp_path_factory):
    """The manual's own command, interrupted once its reference is done, and then resumed."""
    folder = tmp_path_factory.mktemp("scale")
    (folder / "model.py").write_text(
        f"import sys\nsys.path.append({str(toys_file.parent)!r})\nfrom toys import improvable as workload\n"
    )
    out = folder / "search"
    manuals = blocks("scale", "sh")[0].splitlines()[0].replace("--budget 2h", "")  # which would allow a long search
    command = [sys.executable, "-m", *manuals.split(), "--json", "--devices=2"]
    as_in_a_terminal = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A background job ignores Ctrl-C.
    with subprocess.Popen(command, cwd=folder, stderr=subprocess.PIPE, text=True, preexec_fn=as_in_a_terminal) as first:
        while not any(out.glob("trials/probe-*")) and first.poll() is None:
            time.sleep(0.05)
        first.send_signal(signal.SIGINT)
        assert "Traceback" not in first.communicate()[1]
    assert not (out / "scale.json").exists()
    before = {path: path.stat().st_mtime_ns for path in out.glob("trials/reference-*/result.json")}
    outcome = json.loads(subprocess.check_output([*command, "--resume"], cwd=folder))
    return out, outcome, before


def test_it_ends_kept_on_seeds_that_the_search_never_used(scaled):
    _, outcome, _ = scaled
    assert outcome["verdict"] == "kept"
    assert outcome["speedup"]["low"] > 1
    prototype, winner = (mean(trial["test"] for trial in outcome[stage]) for stage in ("reference", "confirmation"))
    assert winner > 0.98 * prototype > 0.8
    assert outcome["speedup"]["winner_seconds"] <= max(trial["seconds"] for trial in outcome["confirmation"])
    searched, confirmed = ({trial["seed"] for trial in outcome[stage]} for stage in ("search", "confirmation"))
    assert len(confirmed) >= 3
    assert searched & confirmed == set()
    assert {probe["settings"]["devices"] for probe in outcome["probes"]} == {1, 2}


def test_the_search_sees_neither_the_test_rows_nor_the_fast_recipe(scaled):
    results = [json.loads(path.read_text()) for path in scaled[0].glob("trials/search-*/result.json")]
    assert results
    assert all("test" not in result["metrics"] and result["recipe"]["lr"] != 123 for result in results)


def test_a_resume_repeats_no_finished_trial(scaled):
    _, _, before = scaled
    assert len(before) >= 4
    assert {path: path.stat().st_mtime_ns for path in before} == before


def test_train_takes_the_recipe_and_repeats_the_confirmed_score(scaled, toys_file, tmp_path):
    out, outcome, _ = scaled
    confirmed = outcome["confirmation"][0]
    result = rampup.train(f"{toys_file}:improvable", recipe=out / "recipe.yaml", seed=confirmed["seed"], out=tmp_path)
    assert result["metrics"]["test"]["accuracy"] == confirmed["test"]


def test_the_ladder_ends_at_the_winner(scaled):
    _, outcome, _ = scaled
    rungs = outcome["ladder"]
    assert [rung["trial"]["recipe"] for rung in rungs if not rung["aside"]][-1] == outcome["winner"]
    assert {"Fused optimizer", "Prototype's batch, tuned rate"} <= {rung["name"] for rung in rungs}


def test_the_report_shows_everything_in_a_browser_and_keeps_text_as_text(scaled, tmp_path):
    if not (browser := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("needs Chromium")
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --dump-dom" + " --no-sandbox" * (os.geteuid() == 0)
    command = [browser, *flags.split(), f"--user-data-dir={tmp_path}", (scaled[0] / "report.html").as_uri()]
    page = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert scaled[1]["summary"] in page
    assert page.count("<svg") == 4
    assert "synthetic &lt;b&gt;toy&lt;/b&gt;" in page
    assert "<script" not in page
    assert not re.search(r'(src|href)="(?!#|data:)', page)
    assert all(
        part in page
        for part in (
            "Faster, and the quality held",
            "What to do next",
            "From prototype to winner",
            "What each technique gave",
            "Peak memory",
            "Fused optimizer",
            "The machine",
            "--ladder",
        )
    )


@pytest.mark.slow
def test_a_prototype_that_cannot_be_improved_gives_no_gain_and_keeps_its_recipe(tmp_path):
    outcome = rampup.scale(toys.one_step(), out=tmp_path, quiet=True)
    assert outcome["verdict"] == "no_gain"
    assert outcome["workload"]["rows"] == {"train": 8, "valid": 4, "test": 4}
    assert "unchanged" in (tmp_path / "recipe.yaml").read_text()


@pytest.mark.parametrize(
    "trouble", [("improvable", "--set", "random_labels=true"), ("one_step", "--lr", 1e30, "--epochs", 9)]
)
def test_a_prototype_that_does_not_learn_is_reported_as_such(quick_command, toys_file, trouble):
    done = quick_command("scale", f"{toys_file}:{trouble[0]}", *trouble[1:], "--json")
    outcome = json.loads(done.stdout)
    assert done.returncode == 1
    assert outcome["verdict"] == "inconclusive"
    assert outcome["search"] == []
    assert "does not learn" in outcome["summary"]


@pytest.mark.slow
def test_a_target_skips_the_reference_and_running_out_of_memory_is_a_result(tmp_path):
    outcome = rampup.scale(toys.hungry(128), target=0.1, out=tmp_path, quiet=True)
    assert outcome["verdict"] == "reached_target"
    assert outcome["reference"] == []
    assert outcome["speedup"]["estimate"]
    assert "out_of_memory" in {probe["status"] for probe in outcome["probes"]}
    assert outcome["winner"]["batch_size"] <= 128


def test_finished_runs_serve_as_the_reference_only_if_they_are_the_prototype(tmp_path):
    workload = toys.improvable()
    runs = [rampup.train(workload, seed=n, epochs=2, out=tmp_path / str(n), quiet=True)["out"] for n in (5, 6, 7)]
    with pytest.raises(rampup.InputError, match="unlike the prototype it has epochs=2"):
        rampup.scale(workload, reference=runs, out=tmp_path / "out", quiet=True)
    outcome = rampup.scale(workload, reference=runs, epochs=2, budget=0.001, out=tmp_path / "out", quiet=True)
    assert [trial["seed"] for trial in outcome["reference"]] == [5, 6, 7]
    assert outcome["verdict"] == "inconclusive"


@pytest.mark.parametrize(
    ("changes", "asked", "message"),
    [
        ({}, {"epochs": 1000, "budget": "1s"}, "over the budget"),
        ({"valid": None}, {}, "validation rows"),
        ({"metrics": lambda model, batch: {"gap": batch["y"] + 1.0}}, {"target": 0.1}, "higher_is_better"),
    ],
)
def test_a_dry_run_refuses_what_scale_cannot_do(changes, asked, message):
    with pytest.raises(rampup.InputError, match=message):
        rampup.scale(dataclasses.replace(toys.improvable(), **changes), **asked, dry_run=True, quiet=True)
