import json
import subprocess
import sys
from pathlib import Path

import pytest

import rampup
from rampup.world import World


@pytest.mark.parametrize(
    "code",
    [
        "import rampup, numpy; list(rampup.Loader({'x': numpy.arange(5)}, 2))",
        "import rampup.cli.app, rampup.tuning.scale, rampup.tuning.check, rampup.report.page",
    ],
)
def test_the_loader_and_the_planning_side_import_no_framework(code):
    found = subprocess.check_output([sys.executable, "-c", f"{code}; import sys; print('torch' in sys.modules)"])
    assert found.strip() == b"False"


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_scale_with_no_network(tmp_path, monkeypatch, source):
    def run(*words):
        return subprocess.run(words, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True).stdout

    monkeypatch.delenv("PYTHONPATH", raising=False)
    root, pip = Path(__file__).parents[1], "env/bin/pip"
    run(sys.executable, "-m", "venv", "env")
    if source == "wheel":
        run(pip, "wheel", "--no-deps", root)
    run(pip, "install", "--no-compile", *tmp_path.glob("*.whl") if source == "wheel" else [f"git+{root.as_uri()}"])
    offline = ["unshare", "--map-root-user", "--net", "env/bin/rampup"]
    small = ["--set=users=600", "--set=items=400", "--set=interactions=12000", "--margin=20%"]
    outcome = json.loads(run(*offline, "scale", "ncf", *small, "--out=search", "--json"))
    assert outcome["verdict"] == "kept", outcome["summary"]
    assert (tmp_path / "search/report.html").exists()
    assert "#SBATCH" in run(*offline, "submit", "--site=jureca", "--account=a", "--dry-run", "--", "train", "ncf")
    assert "lmdb" in run(pip, "install", "--dry-run", "rampup[images]")


def test_every_public_name_resolves():
    assert [getattr(rampup, name).__name__ for name in rampup.__all__] == rampup.__all__


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, World()),
        ({"RANK": 3, "WORLD_SIZE": 4, "LOCAL_RANK": 1, "SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 2}, World(3, 4, 1)),
        ({"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 2}, World(1, 2)),
        ({"PMI_RANK": 2, "PMI_SIZE": 3, "MPI_LOCALRANKID": 2}, World(2, 3, 2)),
        ({"SLURM_PROCID": 5, "SLURM_STEP_NUM_TASKS": 8, "SLURM_LOCALID": 1}, World(5, 8, 1)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, World()),
    ],
)
def test_the_innermost_launcher_says_who_we_are(monkeypatch, variables, expected):
    monkeypatch.setattr("os.environ", {name: str(value) for name, value in variables.items()})
    assert World.detect() == expected


def test_under_pyxis_a_rank_gets_its_nodes_share_of_the_cores(monkeypatch):
    slurms = {"SLURM_PROCID": "9", "SLURM_STEP_NUM_TASKS": "32", "SLURM_STEP_NUM_NODES": "4", "SLURM_LOCALID": "1"}
    monkeypatch.setattr("os.environ", slurms | {"RANK": "9", "WORLD_SIZE": "32", "LOCAL_RANK": "1"})
    monkeypatch.setattr("rampup.world.usable_cores", lambda: 64)
    assert World.launched().cores == 8
