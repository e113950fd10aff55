"""Against a stand-in for NVIDIA's management library."""

import json

import pytest
import torch

from rampup import InputError
from rampup.api import submit
from rampup.api.request import build_spec
from rampup.engine import gpu_start
from rampup.launch.gpus import find_gpus, refusals
from rampup.launch.wheels import wheel_advice
from rampup.report.live import Display
from rampup.runs.folder import RunFolder


@pytest.mark.parametrize(
    ("visible", "names"),
    [
        (None, ["Card 0", "Card 1", "Card 2"]),
        ("2,0", ["Card 2", "Card 0"]),
        ("GPU-1a", ["Card 1"]),
        ("1,7,0", ["Card 1"]),
        ("", []),
        ("-1", []),
    ],
)
def test_only_visible_gpus_are_found(driver, monkeypatch, visible, names):
    driver(gpus=3)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    assert [gpu.name for gpu in find_gpus()] == names


def test_a_refused_gpu_is_passed_over_as_cuda_does(driver):
    driver(gpus=3, refused=1)
    assert [(gpu.label, gpu.name) for gpu in find_gpus()] == [("0", "Card 0"), ("1", "Card 2")]
    assert refusals() == ["The driver refuses GPU 1: Insufficient Permissions."]


def test_a_sweep_keeps_to_the_visible_gpus(driver, monkeypatch, quick_command, tmp_path):
    driver(gpus=4, refused=0)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "GPU-3abc,1")
    sweep = {
        "systems": {"here": {"devices-ids": [0, 1]}},
        "benchmarks": {"seen": {"command": "echo $CUDA_VISIBLE_DEVICES > seen", "params": {"devices": [2]}}},
    }
    (tmp_path / "sweep.yml").write_text(json.dumps(sweep))
    quick_command("bench", "sweep.yml")
    assert (tmp_path / "seen").read_text() == "GPU-3abc,1\n"


@pytest.mark.parametrize(
    ("built_for", "machine", "advice"),
    [
        ("13.0", {"cuda": 12040}, "driver supports up to 12.4. Install the cu126 wheel"),
        ("13.0", {"capability": 70}, "no kernels for the Card 0 (compute capability 7.0). Install the cu126 wheel"),
        ("12.6", {"capability": 100}, "Install the cu130 wheel"),
        ("13.0", {"cuda": 12080, "capability": 100}, "Update the driver to 580"),
        ("12.6", {"cuda": 11080}, "Update the driver to 525"),
        ("13.0", {"capability": 37}, "No build"),
        (None, {}, "for CPUs only, so it cannot use the Card 0. Install the cu130 wheel"),
    ],
)
def test_the_wheel_that_fits_is_named(driver, built_for, machine, advice):
    driver(**machine)
    assert advice in wheel_advice(built_for)


def test_a_wheel_that_fits_gets_no_advice(driver):
    driver(cuda=12020, capability=80)
    assert wheel_advice("12.6") is None


@pytest.mark.parametrize(
    ("machine", "error", "message"),
    [
        ({}, "CUDA error: out of memory", "GPU 0 is full: other programs hold 7"),
        ({"refused": 0}, "No CUDA GPUs are available", "refuses GPU 0: Insufficient Permissions. Ask for a GPU"),
        ({}, "CUDA error: device(s) is/are busy or unavailable\nSearch for more", "busy or unavailable. See whether"),
    ],
)
def test_a_gpu_that_cannot_start_says_why(driver, monkeypatch, machine, error, message):
    def fail(device):
        raise RuntimeError(error)

    driver(**machine)
    monkeypatch.setattr(torch.cuda, "set_device", fail)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    with pytest.raises(InputError, match=message):
        gpu_start.start(torch.device("cuda", 0))


@pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch for CUDA")
def test_doctor_names_the_wheel_on_an_old_driver(driver, rampup_command):
    driver(cuda=11080)
    done = rampup_command("doctor")
    assert done.returncode == 2
    assert "+cu126" in done.stderr
    assert "Traceback" not in done.stderr


def test_the_check_before_a_submit_leaves_the_login_nodes_gpu_alone(
    shared_launcher, launcher, monkeypatch, toys_file, tmp_path
):
    given, run = [], launcher.run
    monkeypatch.setattr(launcher, "run", lambda *words: given.append(words[-1]) or run(*words))
    submit._load(build_spec(f"{toys_file}:mlp", None, "prototype", 0, None, {}), RunFolder(tmp_path), Display(True))
    assert given == [("",)]
