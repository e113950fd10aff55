import json
import math
import shutil
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from marks import slow
from safetensors.torch import load_file
from torch.testing import assert_close

import rampup
from rampup.workloads import sessions
from rampup.workloads.sessions import scoring


def random_sessions(count, seed, items=40):
    rng = np.random.default_rng(seed)
    return [(1000 + 7 * (rng.random(rng.integers(2, 9)) ** 2 * items).astype(int)).tolist() for _ in range(count)]


def save(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    lists = pa.list_(pa.int64())
    columns = {
        "item_id-list": pa.array(rows, lists),
        "category-list": pa.array([[item % 3 + 1 for item in row] for row in rows], lists),
        "price-list": pa.array([[item / 10 for item in row] for row in rows], pa.list_(pa.float32())),
    }
    pq.write_table(pa.table(columns), path, row_group_size=16)


def rows_of(paths):
    return [row for path in paths for row in pq.read_table(path)["item_id-list"].to_pylist()]


@pytest.fixture
def days(tmp_path):
    """Uneven days, of which 3 is empty, 5 is missing and 4 has one session. The last has items that no other has."""
    for day, count in {1: 90, 2: 37, 3: 0, 4: 1, 6: 55}.items():
        save(tmp_path / f"days/{day:04}/train.parquet", random_sessions(count, day))
    save(tmp_path / "days/0006/valid.parquet", random_sessions(9, 0))
    save(tmp_path / "days/0007/test.parquet", random_sessions(61, 7, items=50))
    return tmp_path / "days"


@pytest.mark.parametrize(
    "options",
    [
        slow({"memory_budget": 20_000}),
        slow({"training": "masked", "softmax": "sampled", "negatives": 16, "min_count": 9, "micro_batch_size": 5}),
        {"model": "gru", "protocol": "incremental"},
    ],
    ids=["streamed", "masked and sampled", "gru by day"],
)
def test_1_2_and_3_ranks_give_the_same_weights_and_scores(train, days, options):
    one, *others = (train("sessions64", folder=days, devices=devices, **options) for devices in (1, 2, 3))
    for other in others:
        assert_close(other.weights, one.weights, rtol=0, atol=1e-9)
        assert_close(other["metrics"], one["metrics"], rtol=0, atol=1e-9)


@pytest.mark.parametrize("strategy", ["dp", "fsdp"])
def test_other_strategies_give_those_weights_too(train, days, strategy):
    many = train("sessions64", folder=days, devices=2, strategy=strategy)
    assert_close(many.weights, train("sessions64", folder=days).weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize("training", ["causal", "masked"])
def test_the_metrics_match_a_slow_ranking_of_one_session_at_a_time(days, tmp_path, training):
    workload = sessions.workload(days, width=8, training=training)
    result = rampup.train(workload, epochs=2, batch_size=16, out=tmp_path / "run", quiet=True)
    (model := workload.model().eval()).load_state_dict(load_file(tmp_path / "run/model.safetensors"))
    trained = rows_of(workload.train)
    popularity = Counter(item for row in trained for item in row)
    pairs, known = Counter(pair for row in trained for pair in pairwise(row)), sorted(popularity)

    def model_scores(history):
        save(tmp_path / "one.parquet", [[*history, 1]])  # The model is not shown the true last item.
        (batch,) = rampup.Loader(tmp_path / "one.parquet", 1, shuffle=False, transform=workload.transform, to="torch")
        (vector,), changes = model(batch)
        scores = (model.items.weight @ vector + model.item_bias.weight[:, 0]).tolist()
        for number, change in zip(batch["seen"]["item"].tolist(), changes.tolist(), strict=True):
            scores[number] += change
        return dict(zip(known, scores, strict=True))

    expected, tested = Counter(), rows_of(workload.test)
    for *history, target in tested:
        markov = {item: (pairs[history[-1], item], popularity[item]) for item in known}
        expected["unseen_share"] += (target not in known) / len(tested)
        for prefix, scores in {"": model_scores(history), "markov_": markov, "popularity_": popularity}.items():
            rank = sum(scores[item] >= scores[target] for item in known) if target in known else math.inf
            for cutoff in (10, 20):
                for name, gain in {"recall": 1, "ndcg": 1 / math.log2(rank + 1), "mrr": 1 / rank}.items():
                    expected[f"{prefix}{name}@{cutoff}"] += gain * (rank <= cutoff) / len(tested)
    assert result["metrics"]["test"] == pytest.approx(dict(expected))
    assert expected["unseen_share"] > 0


def losses(days, **options):
    workload = sessions.workload(days, dropout=0, **options)
    torch.manual_seed(0)
    torch.nn.init.normal_((model := workload.model()).head.weight, std=0.2)
    batch = next(iter(rampup.Loader(workload.train, 32, transform=workload.transform, to="torch")))
    (totals := workload.loss(model, batch)[0]).sum().backward()
    return totals, model.items.weight.grad


def test_the_sampled_softmax_tends_to_the_full_one_and_parts_give_the_whole(days, monkeypatch):
    full = losses(days)
    assert_close(losses(days, softmax="sampled", negatives=2_000_000), full, rtol=0.01, atol=0.1)
    monkeypatch.setattr(scoring, "MOST_SCORES", 500)
    assert_close(losses(days), full, rtol=1e-4, atol=1e-4)


def test_a_batch_is_padded_only_to_its_longest_row(days):
    workload = sessions.workload(days)
    rows, batches = (rampup.Loader(workload.train, 3, transform=each) for each in (None, workload.transform))
    for plain, batch in zip(rows, batches, strict=True):
        inputs = plain["item_id-list"].lengths - 1
        assert batch["filled"].shape[1] == inputs.max()
        assert len(batch["items"]) == inputs.sum()


def test_the_test_days_change_nothing_that_is_learnt(train, days):
    before = train("sessions64", folder=days, softmax="sampled", negatives=16)
    save(days / "0007/test.parquet", random_sessions(200, 1, items=500))
    assert_close(
        train("sessions64", folder=days, softmax="sampled", negatives=16).weights, before.weights, rtol=0, atol=0
    )


def test_day_by_day_skips_empty_and_missing_days_and_ends_in_both_means_and_a_plot(days, quick_command, tmp_path):
    done = quick_command("train", "sessions", "--data", days, "--set", "protocol=incremental", "--out", "run", "--json")
    result = json.loads(done.stdout)
    names, scores, counts = zip(
        *((each["name"], each["metrics"]["recall@20"], each["weights"]["recall@20"]) for each in result["periods"]),
        strict=True,
    )
    assert names == ("0002", "0004", "0006", "0007")
    assert counts == (37, 1, 64, 61)
    assert result["metrics"]["test"]["recall@20"] == pytest.approx(np.mean(scores))
    assert result["metrics"]["test_weighted"]["recall@20"] == pytest.approx(np.average(scores, weights=counts))
    assert "1 empty day(s); 1 missing day(s)" in result["data_label"]
    assert (tmp_path / "run/periods.png").read_bytes().startswith(b"\x89PNG")


def test_an_item_is_unknown_until_the_day_it_is_trained_on(tmp_path):
    for day, rows in enumerate([[[5, 6]], [[5, 7], [7, 6]], [[5, 7]]]):
        save(tmp_path / f"days/{day}/train.parquet", rows)
    result = rampup.train(
        sessions.workload(tmp_path / "days", protocol="incremental"), out=tmp_path / "run", quiet=True
    )
    scores = [(each["metrics"]["unseen_share"], each["metrics"]["recall@20"]) for each in result["periods"]]
    assert scores == [(0.5, 0.5), (0, 1)]


def test_padding_and_sessions_too_short_to_ask_change_nothing(train, days, tmp_path):
    padded = shutil.copytree(days, tmp_path / "padded")
    for path in padded.glob("*/*.parquet"):
        save(path, [[0, *row, 0, 0] for row in rows_of([path])])
    save(padded / "0007/train.parquet", [[], [1000], [0, 0]])
    assert train("sessions64", folder=padded)["metrics"] == train("sessions64", folder=days)["metrics"]


def test_a_schema_picks_the_features_and_an_id_beyond_its_range_is_named(days):
    schema = 'feature { name: "item_id-list" int_domain { max: %d } annotation { tag: "item_id" } }'
    (days / "schema.pbtxt").write_text(schema % 2000)
    assert sessions.workload(days).columns == ["item_id-list"]
    (days / "schema.pbtxt").write_text(schema % 1273)
    with pytest.raises(
        rampup.InputError, match=r"0007/test\.parquet: Column 'item_id-list' has the id 1\d+, .* 0 to 1273"
    ):
        sessions.workload(days)
    assert sessions.workload(days, schema="none").columns == ["item_id-list", "category-list", "price-list"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_days": 7}, "leaves none of the 7 days"),
        ({"session_gap": "1h"}, "in sessions already"),
        ({"categorical": "price"}, "Unknown categorical list column 'price'"),
        ({"widht": 3}, "Did you mean 'width'"),
        ({"model": "gru", "training": "masked"}, "one direction"),
    ],
)
def test_options_that_cannot_be_met_are_named(days, options, message):
    with pytest.raises(rampup.InputError, match=message):
        sessions.workload(days, **options)


def test_it_learns_the_synthetic_log_and_says_that_it_is_synthetic(tmp_path):
    workload = sessions.workload(sessions=6000, items=600, days=14, width=32)
    result = rampup.train(workload, recipe="fast", epochs=5, out=tmp_path, quiet=True)
    assert result["data_label"].startswith("synthetic")
    assert result["metrics"]["test"]["recall@20"] > 1.25 * result["metrics"]["test"]["popularity_recall@20"]


@pytest.mark.slow
def test_the_clickstreams_last_week_has_its_measured_baselines(real_data, tmp_path):
    workload = sessions.workload(real_data / "clickstream", item_column="page 2 (clothing model)")
    result = rampup.train(workload, recipe="fast", epochs=2, out=tmp_path, quiet=True)
    test = result["metrics"]["test"]
    assert result["rows"]["test"] == 763
    assert test["recall@20"] > 0.55
    assert [test["markov_recall@20"], test["popularity_recall@20"]] == pytest.approx([0.591, 0.235], abs=0.0005)
