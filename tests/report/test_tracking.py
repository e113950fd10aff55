import json
import socket
import struct

import pytest

KEY = "0123456789abcdef0123456789abcdef01234567"


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name in ("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path / "wandb-home"))
    monkeypatch.setenv("WANDB_MODE", "offline")


def wandb_values(folder, kind):
    """What the client's log holds, which is in LevelDB's format."""
    from wandb.proto.wandb_internal_pb2 import Record

    (path,) = folder.glob("wandb/offline-run-*/*.wandb")
    content, place, pending, found = path.read_bytes(), 7, b"", []
    while place + 7 <= len(content):
        length, part = struct.unpack_from("<HB", content, place + 4)
        pending, place = pending + content[place + 7 : place + 7 + length], place + 7 + length
        place += left if (left := -place % 2**15) < 7 else 0
        if part in (1, 4):
            record, pending = Record.FromString(pending), b""
            found += record.history.item if kind == "history" else record.summary.update
    return {item.key or item.nested_key[0]: json.loads(item.value_json) for item in found}


def test_both_trackers_get_a_trainings_metrics(quick_command, toys_file, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    flags = ["--set=valid_rows=50", "--out=run", "--track=wandb", "--track=tensorboard", "--json"]
    result = json.loads(quick_command("train", f"{toys_file}:mlp", *flags).stdout)
    scalars = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload().Scalars("valid/accuracy")
    assert [(each.step, each.value) for each in scalars] == [
        (each["step"], pytest.approx(each["quality"])) for each in result["curve"]
    ]
    assert wandb_values(tmp_path / "run", "history")["valid/accuracy"] == result["curve"][-1]["quality"]
    assert wandb_values(tmp_path / "run", "summary")["metrics/valid/accuracy"] == result["metrics"]["valid"]["accuracy"]


def test_a_sweep_reaches_wandb_and_its_key_is_nowhere(rampup_command, tmp_path):
    command = 'env; cat /proc/$$/cmdline /proc/$PPID/cmdline; echo; echo "{\\"throughput\\": ${#WANDB_API_KEY}}"'
    sweep = {"systems": {"s": {"devices-ids": [0]}}, "benchmarks": {"b": {"command": command}}}
    (tmp_path / "a.yml").write_text(
        json.dumps(sweep | {"wandb": {"key": KEY, "project": "p", "additional-tags": ["t"]}})
    )
    done = rampup_command("bench", "a.yml", "--out", "out")
    (folder,) = (tmp_path / "out/runs").iterdir()
    assert wandb_values(folder, "summary")["samples_per_second"] == len(KEY)
    log = (folder / "1/output.log").read_text()
    assert {"WANDB_TAGS=s,b,FP32,t", "WANDB_API_KEY=***"} <= set(log.splitlines())
    (command_lines,) = [line for line in log.splitlines() if "\0" in line]
    assert "***" not in command_lines
    assert KEY not in done.stdout + done.stderr
    assert [path.name for path in tmp_path.rglob("*") if path.is_file() and KEY.encode() in path.read_bytes()] == [
        "a.yml"
    ]


@pytest.mark.slow
def test_a_tracker_that_fails_does_not_fail_the_run(rampup_command, toys_file, monkeypatch, tmp_path):
    (tmp_path / "wandb.py").write_text("raise OSError('broken')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    done = rampup_command("train", f"{toys_file}:mlp", "--track=wandb")
    assert done.returncode == 0
    assert "the run is not in wandb, since it failed: broken" in done.stderr


def test_a_resume_goes_on_as_the_same_run(tmp_path):
    from rampup.runs.folder import RunFolder

    (other := tmp_path / "other").mkdir()
    assert RunFolder(tmp_path).lasting_id() == RunFolder(tmp_path).lasting_id() != RunFolder(other).lasting_id()


@pytest.fixture
def mlflow_runs(monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path}/mlflow.db")
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")

    def read():
        from mlflow import MlflowClient

        client = MlflowClient()
        return client, client.search_runs([client.get_experiment_by_name("rampup").experiment_id])

    return read


def test_a_resume_continues_the_same_mlflow_run(quick_command, toys_file, mlflow_runs):
    words = ["train", f"{toys_file}:mlp", "--set=valid_rows=50", "--out=run", "--track=mlflow", "--json"]
    quick_command(*words, "--set=max_steps=20")
    assert quick_command(*words, "--resume", "--lr=0.5").returncode == 2
    assert [run.info.status for run in mlflow_runs()[1]] == ["FINISHED"]
    result = json.loads(quick_command(*words, "--resume").stdout)
    client, (run,) = mlflow_runs()
    history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "valid/accuracy"))
    assert history == [(each["step"], each["quality"]) for each in result["curve"]]
    assert (run.info.status, run.info.run_name, run.data.metrics["steps"]) == ("FINISHED", "run", 50)
    assert (run.data.params["max_steps"], run.data.tags["latest.max_steps"]) == ("20", "None")


def test_what_mlflow_missed_of_a_run_that_crashed_is_sent_once(quick_command, toys_file, mlflow_runs, tmp_path):
    words = ["train", f"{toys_file}:troubled", "--set=trouble=SIGKILL", f"--set=mark={tmp_path}/mark", "--out=run"]
    words += ["--resume", "--set=valid_rows=50", "--set=eval_every=0.5"]
    assert quick_command(*words).returncode == 1
    result = json.loads(quick_command(*words, "--json").stdout)
    assert "already complete" in quick_command(*words, "--track=mlflow").stderr
    client, (run,) = mlflow_runs()
    history = sorted((each.step, each.value) for each in client.get_metric_history(run.info.run_id, "valid/accuracy"))
    assert history == [(each["step"], each["quality"]) for each in result["curve"]]
    assert (run.info.status, run.data.metrics["steps"]) == ("FINISHED", 50)


@pytest.mark.slow
def test_a_search_is_a_parent_with_its_trials_in_mlflow(quick_command, toys_file, mlflow_runs, tmp_path):
    words = ["scale", f"{toys_file}:improvable", "--set=epochs=1", "--out=search", "--track=mlflow", "--json"]
    outcome = json.loads(quick_command(*words).stdout)
    quick_command(*words, "--resume")
    _, runs = mlflow_runs()
    (parent,) = [run for run in runs if "mlflow.parentRunId" not in run.data.tags]
    children = [run for run in runs if run.data.tags.get("mlflow.parentRunId") == parent.info.run_id]
    assert parent.data.tags["verdict"] == outcome["verdict"]
    assert len({run.info.run_name for run in children}) == len(runs) - 1 >= len(outcome["search"]) > 0
    assert {trial["valid"] for trial in outcome["reference"]} <= {
        run.data.metrics.get("metrics/valid/accuracy") for run in children
    }


def test_a_tracker_that_is_down_costs_a_warning_without_its_password(quick_command, toys_file, monkeypatch):
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{KEY}@127.0.0.1:{refusing.getsockname()[1]}")
        done = quick_command("train", f"{toys_file}:mlp", "--track=mlflow", "--json")
    assert json.loads(done.stdout)["status"] == "completed"
    assert "Warning: the run is not in mlflow" in done.stderr
    assert KEY not in done.stderr
