import json

import pytest


@pytest.mark.parametrize("settings", [["form=rows", "fused=true"], ["form=mean"]])
def test_a_correct_vae_passes_check(quick_command, toys_file, settings):
    done = quick_command("check", f"{toys_file}:autoencoder", *(f"--set={each}" for each in settings), "--json")
    assert done.returncode == 0, done.stdout + done.stderr
    assert json.loads(done.stdout)["status"] == "passed"


def test_a_vae_that_mixes_rows_fails_check(quick_command, toys_file):
    done = quick_command("check", f"{toys_file}:autoencoder", "--set=form=centred", "--json")
    assert json.loads(done.stdout)["status"] == "failed"


def test_a_vae_with_a_summed_loss_is_refused_by_check(quick_command, toys_file):
    assert "adds up the rows" in quick_command("check", f"{toys_file}:autoencoder", "--set=form=sum").stderr
