"""Nothing is lost: rampup deletes only what it wrote, and replaces nothing that it cannot read."""

import json

import pytest
import toys

import rampup
from rampup import InputError
from rampup.runs.folder import claim
from rampup.runs.spec import RunSpec

OWN_FILES = ("notes.txt", "rank-plan.txt", "rank-sizes.json", "plots/a.png", "checkpoints/mine.pt", "checkpoints/.keep")


def train(out, **changes):
    return rampup.train(toys.mlp(), out=out, resume=True, quiet=True, epochs=2, **changes)


def add_own_files(folder):
    for name in OWN_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("mine")


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_bad_input_takes_back_only_rampups_files(tmp_path):
    def refused():
        with claim(tmp_path / "run", RunSpec(workload="ncf")) as folder:
            folder.log(0).touch()
            (folder.path / "plots").mkdir()
            (folder.path / "plots/a.png").touch()
            raise InputError("A mistake.")

    with pytest.raises(InputError):
        refused()
    assert files_in(tmp_path / "run") == {"plots/a.png"}


def test_a_resume_to_the_end_leaves_the_users_files(train, tmp_path):
    train("mlp", out=tmp_path / "run", max_steps=3)
    add_own_files(tmp_path / "run")
    train("mlp", out=tmp_path / "run", checkpoint_seconds=1e-6)
    assert {name for name in files_in(tmp_path / "run") if "/" in name or name in OWN_FILES} == set(OWN_FILES)


@pytest.mark.parametrize("name", ["result.json", "spec.json", "metrics.jsonl", "model.safetensors"])
@pytest.mark.parametrize("content", [b"", b"\0\xff{", None])
def test_a_damaged_or_missing_side_file_does_not_hide_a_checkpoint(tmp_path, name, content):
    train(tmp_path, max_steps=3)
    (tmp_path / name).unlink() if content is None else (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="it had lr"):
        train(tmp_path, lr=0.5)
    assert train(tmp_path)["resumed_from_step"] == 3


def test_a_finished_run_with_a_damaged_result_is_not_trained_over(tmp_path):
    train(tmp_path)
    (tmp_path / "result.json").write_text("")
    with pytest.raises(InputError, match="damaged, and the run is over"):
        train(tmp_path, lr=0.5)


@pytest.mark.parametrize("name", ["result.json", "spec.json"])
def test_a_newer_format_is_not_overwritten(tmp_path, name):
    train(tmp_path, max_steps=3)
    newer = json.dumps(json.loads((tmp_path / name).read_text()) | {"format": 99})
    (tmp_path / name).write_text(newer)
    with pytest.raises(InputError, match="Upgrade rampup"):
        train(tmp_path)
    assert (tmp_path / name).read_text() == newer


def test_a_sweep_of_a_newer_format_is_not_overwritten(tmp_path, quick_command):
    sweep = {"systems": {"box": {"devices-ids": [0], "cpu": True}}, "benchmarks": {"a": {"command": "true"}}}
    (tmp_path / "benchmarks.yml").write_text(json.dumps(sweep))
    (tmp_path / "sweep").mkdir()
    (tmp_path / "sweep/sweep.json").write_text('{"format": 99}')
    assert quick_command("bench", "--out", "sweep").returncode == 2
    assert (tmp_path / "sweep/sweep.json").read_text() == '{"format": 99}'


def test_a_dry_run_of_scale_refuses_the_folder_that_scale_would(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(InputError, match="is not empty and holds no run"):
        rampup.scale("ncf", out=tmp_path, dry_run=True)
