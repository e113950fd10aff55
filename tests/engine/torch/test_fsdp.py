import pytest
import torch
from marks import slow
from torch.testing import assert_close


def assert_same(many, one):
    assert_close(many.weights, one.weights, rtol=0, atol=1e-9)
    assert_close(many["metrics"], one["metrics"], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "fused": True},
        {"optimizer": "lamb", "weight_decay": 0.01, "clip_norm": 0.1},
        slow({"optimizer": "lars", "lr": 1, "momentum": 0.9, "micro_batch_size": 7}),
    ],
    ids=lambda settings: settings["optimizer"],
)
def test_two_ranks_match_one_process(train, settings):
    assert_same(train("wide", rows=97, devices=2, strategy="fsdp", **settings), train("wide", rows=97, **settings))


def test_checkpoints_pass_between_strategies_and_world_sizes(baseline, train, tmp_path):
    for steps, settings in ((2, {"devices": 2, "strategy": "fsdp"}), (4, {}), (7, {"devices": 3, "strategy": "fsdp"})):
        train("wide", out=tmp_path / "run", optimizer="lamb", max_steps=steps, **settings)
    assert_same(train("wide", out=tmp_path / "run", optimizer="lamb", devices=2), baseline("wide", optimizer="lamb"))


def test_a_table_that_only_one_rank_uses_gets_its_own_gradient(train):
    assert_same(train("tables", optimizer="sgd", devices=2, strategy="fsdp"), train("tables", optimizer="sgd"))


def test_an_overflow_in_one_slice_makes_all_ranks_skip(train):
    assert train("overflowing", precision="fp16", devices=2, strategy="fsdp")["skipped_steps"] == 1


@pytest.mark.slow
def test_a_vision_model_with_its_channels_last_stops_and_resumes(train, tmp_path):
    settings = {"size": "tiny", "workers": 0, "fused": True, "devices": 2, "strategy": "fsdp"}
    train("=resnet50", out=tmp_path / "run", max_steps=2, **settings)
    assert train("=resnet50", out=tmp_path / "run", **settings)["resumed_from_step"] == 2


def test_sgd_of_a_fused_recipe_goes_on_under_fsdp(baseline, train, tmp_path):
    settings = {"optimizer": "sgd", "momentum": 0.9, "fused": True}
    train("wide", out=tmp_path / "run", max_steps=2, **settings)
    resumed = train("wide", out=tmp_path / "run", devices=2, strategy="fsdp", **settings)
    assert_same(resumed, baseline("wide", **settings))


def test_each_rank_writes_its_own_shard_and_a_damaged_one_is_noticed(baseline, train, tmp_path):
    settings = {"out": tmp_path / "run", "optimizer": "lamb", "devices": 2, "strategy": "fsdp"}
    for steps in (2, 4):
        train("wide", max_steps=steps, **settings)
    shards = sorted(tmp_path.glob("run/checkpoints/step-*4-*.shards/*"))
    assert len(shards) == 2
    shards[1].write_bytes(shards[1].read_bytes()[:-1] + b"!")
    resumed = train("wide", **settings)
    assert resumed["resumed_from_step"] == 2
    assert_same(resumed, baseline("wide", optimizer="lamb"))
    assert not (tmp_path / "run" / "checkpoints").exists()


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_match_one(baseline, train):
    assert_same(train("wide", devices=2, strategy="fsdp", optimizer="lamb"), baseline("wide", optimizer="lamb"))
    assert_same(train("looked_up", devices=2, strategy="fsdp", sparse=True), train("looked_up", sparse=True))
