import subprocess
import sys
from pathlib import Path

import pytest
import torch

PROGRAM = Path(__file__).parents[1] / "benchmarks" / "gpu_report"


@pytest.fixture
def report(tmp_path):
    def run(*words):
        done = subprocess.run([sys.executable, PROGRAM, *words], cwd=tmp_path, capture_output=True, text=True)
        assert "Traceback" not in done.stdout + done.stderr
        return done.returncode, (tmp_path / "gpu-report.md").read_text()

    return run


def assert_passes(report, parts):
    status, text = report("--rehearse", *parts)
    assert [line.split()[1:3] for line in text.splitlines() if line.startswith("## ")] == [
        [f"{name}:", "passed"] for name in ("machine", *parts)
    ], text
    assert status == 0
    assert all(f"| {side} |" in text for side in ("Plain PyTorch loop", "Hand-tuned loop", "rampup"))


@pytest.mark.slow
def test_a_rehearsal_on_the_cpu_writes_each_kind_of_part(report):
    assert_passes(report, ["tests", "ncf", "scale"])


@pytest.mark.slow
def test_so_do_the_larger_models(report):
    assert_passes(report, ["resnet50", "bert"])


@pytest.mark.parametrize(
    ("machine", "message"),
    [
        ({"gpus": 0}, "There is no GPU to use. NVIDIA's driver lists none"),
        ({"refused": 0}, "The driver refuses GPU 0: Insufficient Permissions."),
        ({}, "GPU 0 is full: other programs hold"),
        pytest.param(
            {"cuda": 11080, "used": 1},
            "Update the driver to 525",
            marks=[pytest.mark.slow, pytest.mark.skipif(not torch.version.cuda, reason="needs torch for CUDA")],
        ),
    ],
)
def test_a_gpu_that_cannot_be_tried_is_named_and_nothing_else_runs(report, driver, machine, message):
    driver(**machine)
    status, text = report()
    assert (status, text.count("## ")) == (1, 1)
    assert message in text
