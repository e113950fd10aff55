import json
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
    from rampup.report.trackers import _lasting_id

    (other := tmp_path / "other").mkdir()
    assert _lasting_id(tmp_path) == _lasting_id(tmp_path) != _lasting_id(other)
