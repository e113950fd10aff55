import json

import pytest

BROKEN = {
    "syntax.py": "def workload(:\n",
    "imports.py": "import rampup\nimport no_such_package\n",
    "nameless.py": "x = 1\n",
    "number.py": "workload = 3\n",
    "exits.py": "raise SystemExit(0)\n",
}


def test_json_is_alone_on_stdout_and_the_engine_says_what_it_picked(rampup_command, toys_file, tmp_path):
    done = rampup_command("train", f"{toys_file}:improvable", "--batch-size", 64, "--set", "lr_scaling=sqrt", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0
    assert result["status"] == "completed"
    assert result["resumed_from_step"] is None
    assert "Learning rate 0.002 = 0.001 x sqrt(64/16), by the square-root rule." in done.stderr
    assert "Running on 1 x cpu" in done.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    assert {"result.json", "model.safetensors", "metrics.jsonl"} <= {path.name for path in folder.iterdir()}


def test_a_dry_run_stores_nothing(quick_command, tmp_path):
    done = quick_command("train", "ncf", "--recipe", "fast", "--set", "factors=8", "--dry-run")
    assert done.returncode == 0
    assert list(tmp_path.iterdir()) == []
    assert "Data: synthetic log" in done.stdout


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("train missing.py", "'missing.py' does not exist"),
        ("scale ncf --data nowhere", "data 'nowhere' does not exist"),
        ("train ncf --data ~nobody-at-all/log.csv", "does not exist"),
        ("train ncf --recipe quick", "no recipe file 'quick'"),
        ("train nfc", "Did you mean 'ncf'"),
        ("train ncf --set factor=8", "Did you mean 'factors'"),
        ("scale ncf --set factors=many", "factors='many' is not valid"),
        ("train ncf --set warmup", "KEY=VALUE"),
        ("train ncf --nonsense", "No such option"),
        ("train ncf --precision fp8", "precision='fp8' is not valid"),
        ("train ncf --precision tf32", "does not support precision tf32"),
        ("train ncf --devices 0", "devices=0 is not valid"),
        ("train ncf --devices 5000", "over the limit"),
        ("scale ncf --budget soon", "not a length of time"),
        ("scale ncf --recipe fast", "starts from the prototype"),
        ("train syntax.py", "syntax.py, line 1: SyntaxError"),
        ("scale imports.py", "imports.py, line 2: ModuleNotFoundError"),
        ("check nameless.py", "defines no 'workload'"),
        ("train number.py", "must give a rampup.Workload"),
        ("train exits.py", "cannot be loaded"),
        ("train TOYS:mlp --set form=matrix", "one value per row"),
        ("scale TOYS:mlp", "Add valid="),
    ],
)
def test_bad_input_exits_with_2_and_leaves_nothing(quick_command, toys_file, tmp_path, words, message):
    for name, text in BROKEN.items():
        (tmp_path / name).write_text(text)
    done = quick_command(*(word.replace("TOYS", str(toys_file)) for word in words.split()), "--out", "new/run")
    assert done.returncode == 2, done.stderr
    assert message in done.stderr
    assert "Traceback" not in done.stderr
    assert not (tmp_path / "new").exists()


def test_an_out_that_holds_anything_else_is_left_untouched(quick_command, toys_file, tmp_path):
    def contents():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    workload = f"{toys_file}:mlp"
    assert quick_command("train", workload, "--out", "run").returncode == 0
    before = contents()
    for words, message in [
        (["train", workload, "--out", "run"], "already holds a run"),
        (["train", workload, "--out", "run", "--resume", "--lr", "1"], "it had lr=0.01"),
        (["scale", workload, "--out", "run", "--resume"], "a run of `rampup train`"),
        (["train", workload, "--out", "."], "not empty"),
        (["train", workload, "--out", "run/result.json"], "Cannot use"),
    ]:
        done = quick_command(*words)
        assert done.returncode == 2, done.stderr
        assert message in done.stderr
    assert "already complete" in quick_command("train", workload, "--out", "run", "--resume").stderr
    assert contents() == before


@pytest.mark.parametrize(("form", "status", "code"), [("rows", "passed", 0), ("centred", "failed", 1)])
def test_check_ignores_dropout_and_catches_rows_that_depend_on_their_batch(
    quick_command, toys_file, form, status, code
):
    options = [f"form={form}", "dropout=0.5", "normed=true", "double=false", "valid_rows=50"]
    done = quick_command("check", f"{toys_file}:mlp", "--devices", 3, "--json", *(f"--set={each}" for each in options))
    assert json.loads(done.stdout)["status"] == status
    assert done.returncode == code


def test_report_sets_runs_side_by_side_with_the_settings_that_differ(quick_command, train):
    runs = [train("mlp", valid_rows=9, lr=lr).path for lr in (0.25, 0.125)]
    lines = [line.split() for line in quick_command("report", *runs).stdout.splitlines()]
    assert ["lr", "0.25", "0.125"] in lines
    assert [line[0] for line in lines].count("batch_size") == 0
    assert "only runs, or only sweeps" in quick_command("report", runs[0], ".").stderr


def test_ncf_passes_the_check(quick_command):
    assert "Passed" in quick_command("check", "ncf", "--recipe", "fast", "--batch-size", 4096).stdout
