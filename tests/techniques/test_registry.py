"""A package of the test's own adds a technique. Nothing of rampup's is edited or patched."""

import json
import os

import pytest

from rampup import InputError
from rampup.runs.results import Result

SIGN_DESCENT = """
import rampup


def for_torch(groups, recipe):
    import torch

    class SignDescent(torch.optim.Optimizer):
        @torch.no_grad()
        def step(self, closure=None):
            for group in self.param_groups:
                for weight in group["params"]:
                    weight.sub_(weight.grad.sign(), alpha=group["lr"])

    return SignDescent(groups, {"lr": recipe.peak_lr})


technique = rampup.OptimizerTechnique(
    title="Sign descent", for_torch=for_torch, start_from=lambda recipe, workload: recipe.replace(optimizer="sign")
)
"""


@pytest.fixture
def install(tmp_path, monkeypatch):
    def write(source):
        (metadata := tmp_path / "site/signs-1.dist-info").mkdir(parents=True)
        (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: signs\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[rampup.techniques]\noptimizer.sign = signs:technique\n")
        (tmp_path / "site/signs.py").write_text(source)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path / "site"), prepend=os.pathsep)

    return write


def test_train_takes_an_installed_optimizer(install, rampup_command, toys_file):
    install(SIGN_DESCENT)
    result = json.loads(rampup_command("train", f"{toys_file}:mlp", "--optimizer", "sign", "--json").stdout)
    assert (result["status"], result["recipe"]["optimizer"]) == ("completed", "sign")


@pytest.mark.slow
def test_scale_trains_with_an_installed_optimizer(install, rampup_command, toys_file):
    install(SIGN_DESCENT)
    done = rampup_command("scale", f"{toys_file}:improvable", "--target", 0.8, "--json")
    trials = [trial for trial in json.loads(done.stdout)["search"] if trial["recipe"]["optimizer"] == "sign"]
    assert "completed" in {trial["status"] for trial in trials}


@pytest.mark.parametrize(
    ("source", "message"), [("import no_such_library", "cannot be loaded"), ("technique = 1", "is no rampup.Optimizer")]
)
def test_a_broken_technique_is_named_before_anything_runs(
    install, rampup_command, toys_file, tmp_path, source, message
):
    install(source)
    done = rampup_command("scale", f"{toys_file}:improvable")
    assert done.returncode == 2
    assert f"optimizer.sign {message}" in done.stderr
    assert not (tmp_path / "runs").exists()


def test_a_run_whose_optimizer_is_not_installed_says_so(tmp_path):
    stored = {"format": 2, "status": "completed", "recipe": {"optimizer": "sign"}}
    (tmp_path / "result.json").write_text(json.dumps(stored))
    with pytest.raises(InputError, match="install the package"):
        Result.read(tmp_path / "result.json")
