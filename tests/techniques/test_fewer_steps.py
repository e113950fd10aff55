"""`steps`, `average` and `table_lr_factor` in real runs. The expected values are worked out by hand."""

import math

import numpy as np
import pytest
import toys
from safetensors.torch import load_file
from torch.testing import assert_close

import rampup


def weights(workload, out, **changes):
    rampup.train(workload, out=out, quiet=True, **changes)
    return load_file(out / "model.safetensors")


def falling():
    """Its one weight starts at 1, and falls by 0.1 with each step."""
    return rampup.Workload(
        model=toys.scalar_model,
        train={"x": np.ones((4, 1))},
        loss=lambda model, batch: model(batch["x"])[:, 0],
        recipe=rampup.Recipe(optimizer="sgd", lr=0.1, batch_size=1),
    )


def test_steps_count_an_epochs_short_last_batch_as_one(tmp_path):
    result = rampup.train(toys.mlp(rows=100), steps=7, out=tmp_path, quiet=True)
    assert result["steps"] == 7
    assert result["samples"] == 2 * 100 + 48


def test_the_average_weighs_the_steps_by_their_age_and_is_what_is_saved(tmp_path):
    expected = np.average([0.9, 0.8, 0.7, 0.6], weights=[math.exp(-age / 2) for age in (3, 2, 1, 0)])
    assert weights(falling(), tmp_path, average=0.5)["weight"].item() == pytest.approx(expected)


def test_scoring_the_average_leaves_the_training_as_it_was(tmp_path):
    curves = [
        rampup.train(toys.mlp(valid_rows=40), average=average, out=tmp_path / str(average), quiet=True)["curve"]
        for average in (None, 0.5)
    ]
    assert [point["train_loss"] for point in curves[1]] == pytest.approx([point["train_loss"] for point in curves[0]])
    assert [point["quality"] for point in curves[1]] != [point["quality"] for point in curves[0]]


def test_only_the_tables_take_their_own_rate(tmp_path):
    one_step = {"optimizer": "sgd", "steps": 1}
    start = weights(toys.tables(), tmp_path / "start", lr=1e-30, **one_step)
    plain, faster = (weights(toys.tables(), tmp_path / str(f), table_lr_factor=f, **one_step) for f in (1, 3))
    expected = {name: value + (1 if "head" in name else 3) * (plain[name] - value) for name, value in start.items()}
    assert_close(faster, expected)


def test_a_table_rate_without_a_table_is_refused(tmp_path):
    with pytest.raises(rampup.InputError, match=r"needs an nn\.Embedding"):
        rampup.train(toys.mlp(), table_lr_factor=3, out=tmp_path, quiet=True)


@pytest.mark.usefixtures("shared_launcher")
def test_a_workloads_own_option_named_steps_stays_its_own(toys_file, tmp_path):
    imports = f"import sys\nsys.path.append({str(toys_file.parent)!r})\nimport toys\n"
    (tmp_path / "own.py").write_text(f"{imports}def workload(steps=1):\n    return toys.mlp(rows=48 * steps)\n")
    (tmp_path / "hidden.py").write_text("from own import workload\n")
    assert rampup.train(tmp_path / "own.py", steps=2, epochs=1, out=tmp_path / "a", quiet=True)["samples"] == 96
    with pytest.raises(rampup.InputError, match="both a recipe key and a parameter"):
        rampup.train(tmp_path / "hidden.py", steps=2, out=tmp_path / "b", quiet=True)
