from functools import partial
from pathlib import Path

import pytest
from torch.testing import assert_close

from rampup import InputError

FLAX = Path(__file__).parents[3] / "examples" / "flax_digits.py"


def assert_as_in_torch(in_jax, in_torch):
    renamed = {f"params.{name.replace('.', '_')}": value for name, value in in_torch.weights.items()}
    assert_close(in_jax.weights, renamed, rtol=0, atol=1e-9)
    assert in_jax["metrics"]["valid"] == {**in_torch["metrics"]["valid"], "in_order": 1}
    assert in_jax["curve"][-1]["train_loss"] == pytest.approx(in_torch["curve"][-1]["train_loss"])


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        ({"warmup": 0.2, "decay": "cosine", "weight_decay": 0.01}, {}),
        ({"optimizer": "sgd", "momentum": 0.9, "batch_size": 50, "decay": "linear", "grow_batch": 4}, {"devices": 3}),
        (
            {"optimizer": "lamb", "form": "tokens", "clip_norm": 0.1},
            {"devices": 2, "micro_batch_size": 7, "strategy": "fsdp"},
        ),
        ({"lr": 0.03}, {"own": True}),
    ],
    ids=["one device", "three devices", "sharded and accumulated", "own optimizer"],
)
def test_any_devices_give_the_weights_that_torch_gives_with_the_same_recipe(train, recipe, layout):
    assert_as_in_torch(train("jax:mlp", **recipe, **layout), train("mlp", rows=241, valid_rows=31, **recipe))


def test_the_step_is_traced_once_whatever_the_last_batch_is(train, tmp_path):
    train("jax:mlp", log=tmp_path / "traces", devices=1)
    assert (tmp_path / "traces").read_text().split() == [
        "48",
        "48",
    ]  # The first is the rehearsal, which compiles nothing.


def test_fp16_skips_the_steps_that_overflow(train):
    result = train("jax:mlp", form="huge", precision="fp16")
    assert (0 < result["skipped_steps"] < 20, result["metrics"]["valid"]["accuracy"] > 0.7) == (True, True)


def test_a_mean_over_the_batch_is_refused(train):
    with pytest.raises(InputError, match="would count its filler rows"):
        train("jax:mlp", form="scalar")


def test_flax_keeps_its_dropout_and_batch_statistics_through_a_resume_on_other_ranks(train, tmp_path, real_data):
    flax = partial(train, str(FLAX), data=real_data / "mnist", epochs=0.06, optimizer="sgd", lr=0.1)
    flax(out=tmp_path / "run", max_steps=5, devices=2)
    resumed, unbroken = flax(out=tmp_path / "run"), flax()
    assert_close(resumed.weights, unbroken.weights, rtol=0, atol=2e-3)
    assert resumed.weights["state.batch_stats.BatchNorm_0.var"].max() < 0.9
    assert resumed["metrics"]["valid"]["accuracy"] > 0.5


def test_an_nnx_model_learns_and_keeps_its_batch_statistics(train):
    run = train("jax:with_nnx")
    (variance,) = (value for name, value in run.weights.items() if name.startswith("state") and "var" in name)
    assert (variance != 1).all()
    assert run["curve"][-1]["train_loss"] < run["curve"][0]["train_loss"] / 1.5
