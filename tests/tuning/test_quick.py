"""`scale --quick`, with real training."""

import json
import time

import pytest
import torch
import toys

import rampup


class SlowRows(torch.utils.data.Dataset):
    def __init__(self):
        self.columns = toys.classes(20_000, 0)

    def __len__(self):
        return 20_000  # so that no probe reaches the second epoch

    def __getitem__(self, index):
        time.sleep(0.0005)
        return {name: column[index] for name, column in self.columns.items()}


def slow_to_read(**changes):
    recipe = rampup.Recipe(lr=0.01, batch_size=32, epochs=30)
    return rampup.Workload(**vars(toys.mlp()) | {"train": SlowRows(), "recipe": recipe} | changes)


def test_it_finds_cheaper_steps_with_the_same_result_and_never_trains_the_prototype(tmp_path, monkeypatch):
    monkeypatch.setattr("torch._dynamo.config.disable", True)  # Trying compilation would take most of the time.
    outcome = rampup.scale(slow_to_read(), quick=True, out=tmp_path, quiet=True)
    assert outcome["verdict"] == "same_result"
    assert outcome["speedup"]["estimate"]
    assert "resident: true" in (tmp_path / "recipe.yaml").read_text()
    assert {"loss", "weight updates"} <= {each["what"] for each in outcome["differences"]}
    assert "train" not in {json.loads(path.read_text())["kind"] for path in tmp_path.glob("trials/*/spec.json")}
    assert "Rounding explains" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_setting_that_changes_the_steps_is_left_out_and_named(tmp_path):
    def loss(model, batch):
        """It depends on whether denormals are flushed."""
        return toys.cross_entropy(model, batch) * (1 + (torch.tensor(1e-40) * 1 > 0))

    outcome = rampup.scale(slow_to_read(loss=loss), quick=True, out=tmp_path, quiet=True)
    assert not outcome["winner"]["fused"]
    assert [each["title"] for each in outcome["contributions"] if each["basis"] == "failed"] == ["Fused kernels"]


def test_flags_about_quality_are_refused():
    with pytest.raises(rampup.InputError, match="--margin"):
        rampup.scale(slow_to_read(), quick=True, margin="1%")
