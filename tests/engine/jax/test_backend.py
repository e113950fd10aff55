from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import toys
from marks import slow
from torch.testing import assert_close

from rampup import InputError, Loader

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
        ({"optimizer": "sgd", "momentum": 0.9, "batch_size": 51, "decay": "linear", "grow_batch": 4}, {"devices": 2}),
        (
            {"optimizer": "lamb", "form": "tokens", "clip_norm": 0.1},
            {"devices": 2, "micro_batch_size": 7, "strategy": "fsdp"},
        ),
        ({"lr": 0.03}, {"own": "adam"}),
        slow({"batch_size": 50}, {"devices": 3}),
    ],
    ids=["one device", "two devices", "sharded and accumulated", "own optimizer", "three devices"],
)
def test_any_devices_give_the_weights_that_torch_gives_with_the_same_recipe(train, recipe, layout):
    assert_as_in_torch(train("jax:mlp", **recipe, **layout), train("mlp", rows=241, valid_rows=31, **recipe))


def plain_loop_with_batch_norm(splits, batches):
    """SGD in torch, whose batch norm is its own. Returns the weights and the validation loss."""
    first = torch.arange(24.0, dtype=torch.float64).sin().reshape(6, 4).requires_grad_()
    last, mean = torch.zeros(4, 3, dtype=torch.float64, requires_grad=True), torch.zeros(4, dtype=torch.float64)

    def losses(split, rows, mean):
        hidden = torch.as_tensor(split["x"][rows]) @ first
        scores = F.batch_norm(hidden, mean, torch.ones_like(mean), training=True).tanh() @ last
        return F.cross_entropy(scores, torch.as_tensor(split["y"][rows]), reduction="none")

    optimizer = torch.optim.SGD([first, last], lr=0.5)
    for rows in batches:
        optimizer.zero_grad()
        losses(splits["train"], rows, mean).mean().backward()
        optimizer.step()
    scored = torch.cat([losses(splits["valid"], rows, mean.clone()) for rows in (slice(9), slice(9, 13))])
    return {"params.first": first.detach(), "params.last": last.detach(), "state": mean}, scored.mean().item()


@pytest.mark.parametrize("devices", [slow(1), 2])
def test_batch_norm_sees_no_filler_in_a_short_batch_or_one_that_the_ranks_do_not_divide(train, devices):
    run = train("jax:normalized", devices=devices, eval_every=2)
    splits = {"train": toys.classes(23, 0, "float64"), "valid": toys.classes(13, 1, "float64")}
    loader = Loader(splits["train"], 9)
    weights, valid_loss = plain_loop_with_batch_norm(splits, [batch.index for _ in range(2) for batch in loader])
    assert_close(run.weights, weights, rtol=0, atol=1e-9)
    assert run["metrics"]["valid"]["loss"] == pytest.approx(valid_loss, abs=1e-9)


@pytest.mark.parametrize("stateful", [True, False])
def test_micro_batches_that_would_change_batch_norm_are_refused(train, stateful):
    with pytest.raises(InputError, match="batch_norm=local"):
        train("jax:normalized", stateful=stateful, micro_batch_size=3)


def test_local_batch_norm_takes_micro_batches(train):
    assert train("jax:normalized", micro_batch_size=3, batch_norm="local", epochs=1)["steps"] == 3


def test_a_dataset_is_read_for_training_alone(train, tmp_path):
    train("jax:counted", log=tmp_path / "reads", epochs=1)
    assert sorted(map(int, (tmp_path / "reads").read_text().split())) == list(range(12))


def test_an_own_optimizer_is_recorded_as_own_and_gives_way_to_one_that_is_named(baseline, train):
    own, named = (
        train("jax:mlp", own="sgd", momentum=0.9, epochs=1),
        train("jax:mlp", own="sgd", optimizer="adam", epochs=1),
    )
    assert own["recipe"]["optimizer"] == "own"
    assert named["recipe"]["optimizer"] == "adam"
    plain = partial(baseline, "mlp", rows=241, valid_rows=31, epochs=1)
    assert_as_in_torch(own, plain(optimizer="sgd", momentum=0.9))
    assert_as_in_torch(named, plain())


def test_a_setting_that_an_own_optimizer_ignores_is_refused(train):
    with pytest.raises(InputError, match="ignores weight_decay"):
        train("jax:mlp", own="sgd", weight_decay=0.1)


def test_fp16_skips_the_steps_that_overflow(train):
    result = train("jax:mlp", form="huge", precision="fp16")
    assert 0 < result["skipped_steps"] < 20
    assert result["metrics"]["valid"]["accuracy"] > 0.7


def test_a_scalar_loss_trains_as_it_stands(baseline, train):
    assert_as_in_torch(train("jax:mlp", form="scalar", epochs=1), baseline("mlp", rows=241, valid_rows=31, epochs=1))


def test_a_scalar_loss_is_not_cut_into_micro_batches(train):
    with pytest.raises(InputError, match="one number for the batch"):
        train("jax:mlp", form="scalar", micro_batch_size=8)


@pytest.mark.slow
def test_flax_keeps_its_dropout_and_batch_statistics_through_a_resume_on_other_ranks(train, tmp_path, real_data):
    flax = partial(train, str(FLAX), data=real_data / "mnist", epochs=0.06, optimizer="sgd", lr=0.1)
    flax(out=tmp_path / "run", max_steps=5, devices=2)
    resumed, unbroken = flax(out=tmp_path / "run"), flax()
    assert_close(resumed.weights, unbroken.weights, rtol=0, atol=2e-3)
    assert resumed.weights["state.batch_stats.BatchNorm_0.var"].max() < 0.9
    assert resumed["metrics"]["valid"]["accuracy"] > 0.5


@pytest.mark.slow
def test_random_draws_go_on_through_a_resume_on_other_ranks(train, tmp_path):
    noisy = partial(train, "jax:mlp", form="dropout", rows=96, epochs=2)
    noisy(out=tmp_path / "run", max_steps=1, devices=2)
    assert_close(noisy(out=tmp_path / "run").weights, noisy().weights, rtol=0, atol=1e-9)


def test_a_small_first_period_does_not_let_a_scalar_loss_be_cut(train):
    with pytest.raises(InputError, match="one number for the batch"):
        train("jax:growing", micro_batch_size=8)


def test_an_nnx_model_learns_and_keeps_its_batch_statistics(train):
    run = train("jax:with_nnx")
    (variance,) = (value for name, value in run.weights.items() if name.startswith("state") and "var" in name)
    assert (variance != 1).all()
    assert run["curve"][-1]["train_loss"] < run["curve"][0]["train_loss"] / 1.5
