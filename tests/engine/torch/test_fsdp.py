import pytest
import torch
from torch.testing import assert_close

from rampup import InputError


def assert_same(many, one):
    assert_close(many.weights, one.weights, rtol=0, atol=1e-9)
    assert_close(many["metrics"], one["metrics"], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    "settings",
    [
        {"optimizer": "adamw", "fused": True},
        {"optimizer": "lamb", "weight_decay": 0.01, "clip_norm": 0.1},
        {"optimizer": "lars", "lr": 1, "momentum": 0.9, "micro_batch_size": 7},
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


def test_row_sparse_tables_are_refused(train):
    with pytest.raises(InputError, match="cannot shard row-sparse"):
        train("tables", native=True, devices=2, strategy="fsdp")


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_two_gpus_match_one(baseline, train):
    assert_same(train("wide", devices=2, strategy="fsdp", optimizer="lamb"), baseline("wide", optimizer="lamb"))
