"""Devices do not change the answer. Every test here runs real ranks over gloo."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import toys
from marks import slow
from torch.testing import assert_close

import rampup


def assert_same_weights(first, second):
    assert_close(first.weights, second.weights, rtol=0, atol=1e-9)


def test_one_rank_gives_the_weights_of_a_plain_pytorch_loop(train):
    torch.manual_seed(0)
    model = toys.network().double()
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    loader = rampup.Loader(toys.classes(250, 0), 48, to="torch")
    for _ in range(10):
        for batch in loader:
            optimizer.zero_grad()
            toys.cross_entropy(model, batch).mean().backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.2)
            optimizer.step()
    for fused in (False, True):
        assert_close(train("mlp", rows=250, clip_norm=0.2, fused=fused).weights, model.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("devices", [2, 3, slow(4)])
def test_fifty_steps_agree_at_any_world_size(baseline, train, devices):
    many = train("mlp", devices=devices)
    assert many["steps"] == 50
    assert many["world_size"] == devices
    assert_same_weights(many, baseline("mlp"))


@pytest.mark.parametrize("form", ["rows", "scalar", "tokens", "token_mean"])
@pytest.mark.parametrize(
    "split", [slow({"devices": 4}), slow({"micro_batch_size": 5}), {"devices": 3, "micro_batch_size": 3}]
)
def test_a_last_batch_smaller_than_the_world_has_the_gradient_of_one_process(baseline, train, form, split):
    settings = {"rows": 26, "batch_size": 24, "epochs": 3, "optimizer": "sgd", "lr": 0.5, "clip_norm": 1, "form": form}
    many = train("mlp", **settings, **split)
    assert many["steps"] == 6
    assert_same_weights(many, baseline("mlp", **settings))


@pytest.mark.parametrize("optimizer", ["adamw", "lars", "lamb"])
def test_other_optimizers_and_a_growing_batch_agree_too(baseline, train, optimizer):
    settings = {"optimizer": optimizer, "weight_decay": 0.01, "decay": "cosine", "grow_batch": 4, "noise": 0.1}
    assert_same_weights(train("mlp", devices=2, **settings), baseline("mlp", **settings))


def test_an_augmented_dataset_with_its_own_collator_agrees_across_ranks_and_workers(train):
    assert_same_weights(train("dataset", devices=3, workers=1, epochs=3), train("dataset", epochs=3))


@pytest.mark.parametrize("split", [{}, {"devices": 2}, {"micro_batch_size": 1}])
def test_tokens_are_counted_over_all_ranks_and_divided_once(train, split):
    run = train("two_sentences", **split)
    assert run.events("train")[0]["loss"] == 1.0
    assert run.weights["weight"].item() == 0.75


def test_a_step_with_no_weight_is_skipped(train):
    run = train("mlp", form="no_tokens", devices=2, epochs=1, weight_decay=0.5)
    torch.manual_seed(0)
    assert run["skipped_steps"] == 5
    assert_close(run.weights, toys.network().double().state_dict())


def test_filler_and_stray_rows_neither_crash_nor_move_local_batch_norm(train):
    run = train("mlp", rows=26, batch_size=24, epochs=1, normed=True, batch_norm="local", devices=4)
    assert run["steps"] == 2
    assert run.weights["1.num_batches_tracked"].item() == 1


@pytest.mark.parametrize(
    ("case", "devices", "expected"),
    [
        ("one_of_five", 4, {"accuracy": 0.2, "count": 5}),
        ("three_rows", 4, {"accuracy": 2 / 3, "count": 3}),
        ("auc", 2, {"auc": 0.75}),
        ("predictions", 4, {"tied": 1, "count": 103}),
    ],
)
def test_metrics_are_those_of_one_process(train, case, devices, expected):
    assert train("given_scores", case=case, devices=devices, epochs=1)["metrics"]["valid"] == expected


def test_ranks_decide_on_the_target_together(train):
    missed = train("given_scores", case="unequal_ranks", devices=2, epochs=3, target=0.8)
    assert missed["metrics"]["valid"]["accuracy"] == 0.7
    assert missed["steps"] == 3
    assert missed["stopped_by"] == "epochs"
    assert "without reaching the target" in missed["warnings"][0]
    reached = train("given_scores", case="unequal_ranks", devices=2, epochs=3, target=0.7)
    assert reached["steps"] == 1
    assert reached["stopped_by"] == "target"


@pytest.mark.parametrize(("devices", "micro_batch_size"), [(1, 16), slow(2, 4), slow(4, 1)])
def test_the_rate_trace_depends_on_neither_ranks_nor_accumulation(train, tmp_path, devices, micro_batch_size):
    train("rate_trace", log=tmp_path / "rates", devices=devices, micro_batch_size=micro_batch_size)
    expected = [0.01 * (n + 1) / 100 for n in range(100)] + [0.01 * (900 - n) / 900 for n in range(900)]
    assert [float(line) for line in (tmp_path / "rates").read_text().split()] == pytest.approx(expected)


@pytest.mark.parametrize(
    "settings",
    [
        {"native": True, "optimizer": "sgd", "momentum": 0.9},
        {"native": True, "own": True},
        {"sparse": True, "fused": True, "clip_norm": 0.5, "optimizer": "adamw", "weight_decay": 0.1},
        {"sparse": True, "optimizer": "lamb"},
        {"sparse": True, "tied": True},
    ],
)
def test_sparse_tables_get_the_update_of_one_process_and_untouched_rows_stay(baseline, train, settings):
    many = train("tables", devices=2, micro_batch_size=3, **settings)
    assert_same_weights(many, baseline("tables", **settings))
    torch.manual_seed(0)
    initial = toys.Tables(False, False).double().state_dict()
    moved = {name: (many.weights[name] != initial[name]).any(1).nonzero()[:, 0].tolist() for name in list(initial)[:2]}
    assert moved == {"common.weight": list(range(8)), "rare.weight": [0]}


def test_sparse_adam_is_dense_adam_when_every_step_touches_the_same_rows(train):
    assert_same_weights(train("tables", batch_size=40, sparse=True, fused=True), train("tables", batch_size=40))


def test_streamed_ragged_parquet_trains_alike_on_any_ranks_and_across_a_resume(train, tmp_path):
    rng = np.random.default_rng(0)
    (folder := tmp_path / "data").mkdir()
    for number, rows in enumerate([310, 90, 0, 177]):
        items = [rng.integers(50, size=length) for length in rng.integers(6, size=rows)]
        table = pa.table({"items": items, "y": rng.normal(size=rows)})
        pq.write_table(table, folder / f"{number}.parquet", row_group_size=25)
    one = train("parquet_sessions", folder=folder)
    train("parquet_sessions", out=tmp_path / "run", folder=folder, devices=3, max_steps=4)
    many = train("parquet_sessions", out=tmp_path / "run", folder=folder, devices=2)
    assert_same_weights(one, many)
    assert many["metrics"]["valid"]["loss"] == pytest.approx(one["metrics"]["valid"]["loss"], abs=1e-9)
