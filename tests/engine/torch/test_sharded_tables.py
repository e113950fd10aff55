import pytest
from marks import slow
from torch.testing import assert_close

from rampup import InputError

SHARDED = {"devices": 2, "shard_tables": True}


def assert_same(many, one):
    assert_close(many.weights, one.weights, rtol=0, atol=1e-9)
    assert_close(many["metrics"], one["metrics"], rtol=0, atol=1e-7)


@pytest.mark.parametrize(
    ("settings", "sharding"),
    [
        ({"optimizer": "adamw", "weight_decay": 0.1, "clip_norm": 0.1}, SHARDED | {"micro_batch_size": 2}),
        slow({"optimizer": "adamw", "weight_decay": 0.1, "sparse": True, "fused": True}, SHARDED | {"devices": 3}),
        slow({"tied": True, "average": 0.5}, SHARDED),
        ({"sparse": True, "clip_norm": 0.1, "fused": True}, {"devices": 2, "strategy": "fsdp"}),
    ],
)
def test_sharded_tables_give_one_ranks_weights(train, settings, sharding):
    many = train("looked_up", **settings, **sharding)
    assert "2 table(s) sharded by rows" in many.events("note")[0]["text"]
    assert_same(many, train("looked_up", **settings))


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_ranks_need_not_make_the_same_look_ups(baseline, train, strategy):
    """After them the ranks meet in batch norm, and under FSDP in a block."""
    assert_same(train("deep_tables", strategy=strategy, **SHARDED), baseline("deep_tables"))


def test_a_run_resumes_at_any_size_with_its_tables_sharded_or_whole(train, tmp_path):
    stages = {3: SHARDED, 8: SHARDED | {"devices": 3}, 11: {}, 15: {"devices": 2, "strategy": "fsdp"}}
    for steps, sharding in stages.items():
        train("looked_up", out=tmp_path / "run", sparse=True, max_steps=steps, **sharding)
    assert_same(train("looked_up", out=tmp_path / "run", sparse=True, devices=2), train("looked_up", sparse=True))


@pytest.mark.parametrize(
    "options",
    [
        {
            "built_in": "ncf",
            "users": 10_500,
            "items": 300,
            "interactions": 110_000,
            "max_steps": 3,
            "eval_negatives": 5,
        },
        {"built_in": "dlrm", "size": "tiny", "max_steps": 3},
    ],
    ids=lambda options: options["built_in"],
)
@pytest.mark.slow
def test_the_recommenders_shard_their_tables(train, options):
    assert_same(train("in_float64", **options, **SHARDED), train("in_float64", **options))


def test_an_optimizer_that_looks_at_a_whole_table_is_refused(train):
    with pytest.raises(InputError, match="Lamb may look at a whole table"):
        train("looked_up", optimizer="lamb", **SHARDED)


@pytest.mark.parametrize(("misuse", "message"), [("penalty", "through parameters"), ("change", "would be lost")])
def test_a_use_that_a_slice_cannot_serve_is_refused(train, misuse, message):
    with pytest.raises(InputError, match=message):
        train("looked_up", misuse=misuse, **SHARDED)
