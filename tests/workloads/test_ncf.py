import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import rampup
from rampup.workloads import ncf

TINY = {"users": 60, "items": 200, "interactions": 900}


@pytest.mark.parametrize("score", [0.0, math.nan])
def test_a_model_that_cannot_tell_candidates_apart_scores_zero(score):
    scores = torch.full((4, 100), score)
    assert [each.sum() for each in ncf.ranking_metrics(scores[:, 0], scores[:, 1:]).values()] == [0, 0]


def test_hit_rate_and_ndcg_follow_the_rank():
    metrics = ncf.ranking_metrics(torch.tensor([100.0, 96.5, 89.5, 88.5]), torch.arange(99.0).expand(4, -1))
    assert metrics["hr@10"].tolist() == [True, True, True, False]
    assert metrics["ndcg@10"].tolist() == pytest.approx([1, 0.5, 1 / math.log2(11), 0])


@pytest.mark.parametrize(
    ("model", "users", "items", "parameters"),
    [("paper", 6040, 3706, 9746 * 48 + 2080 + 528 + 33), ("nvidia", 138_493, 26_744, 31_832_577)],
)
def test_the_models_have_their_published_sizes(model, users, items, parameters):
    with torch.device("meta"):
        built = ncf.NeuMF(users, items, ncf._shape(model, None, None))
    assert sum(each.numel() for each in built.parameters()) == parameters


def test_applying_the_first_layer_to_the_tables_changes_neither_scores_nor_gradients():
    torch.manual_seed(0)
    model = ncf.NeuMF(20, 30, ncf._shape("paper", 4, None)).double()
    user, item = torch.randint(20, (200,)), torch.randint(30, (200,))
    at_once, in_parts = model(user, item), torch.cat(list(map(model, user.split(10), item.split(10))))
    assert_close(at_once, in_parts)
    assert_close(*(torch.autograd.grad(each.sin().sum(), list(model.parameters())) for each in (at_once, in_parts)))


def epoch_of(workload, epoch, world_size):
    """Rows of user, item and label, by sample number."""
    table = np.zeros((len(workload.train), 3), dtype=np.int64)
    for rank in range(world_size):
        loader = rampup.Loader(workload.train, 64, rank=rank, world_size=world_size, transform=workload.transform)
        loader.set_epoch(epoch)
        for batch in loader:
            table[batch.index] = np.column_stack([batch["user"], batch["item"], batch["label"]])
    return table


def test_negatives_are_unseen_fresh_each_epoch_and_the_same_at_any_world_size():
    workload = ncf.workload(**TINY)
    first, second = epoch_of(workload, 0, 1), epoch_of(workload, 1, 1)
    assert np.array_equal(first, epoch_of(workload, 0, 3))
    positive = first[:, 2] == 1
    pairs, negatives = ({tuple(row) for row in first[rows, :2].tolist()} for rows in (positive, ~positive))
    assert len(pairs) == 780
    assert (~positive).sum() == 4 * 780
    assert pairs & negatives == set()
    assert len(negatives) > 0.8 * 4 * 780
    assert np.array_equal(first[positive], second[positive])
    assert (first[~positive, 1] == second[~positive, 1]).mean() < 0.02


def test_ranking_all_items_matches_a_slow_count():
    torch.manual_seed(0)
    workload = ncf.workload(**TINY)
    model, samples = workload.model().double().eval(), epoch_of(workload, 0, 1)
    (batch,) = rampup.Loader(workload.test, 60, shuffle=False, to="torch")
    expected = []
    with torch.no_grad():
        gains, _ = workload.final_metrics(model, batch)["full_ndcg@10"]
        for user, item in enumerate(batch["candidates"][:, 0].tolist()):
            seen = {*samples[(samples[:, 0] == user) & (samples[:, 2] == 1), 1], workload.valid["candidates"][user, 0]}
            scores = model(torch.full((200,), user), torch.arange(200)).tolist()
            rank = sum(scores[other] >= scores[item] for other in range(200) if other not in seen)
            expected.append(1 / math.log2(rank + 1) if rank <= 10 else 0)
    assert sum(expected) > 0
    assert gains.tolist() == pytest.approx(expected)


@pytest.mark.slow
def test_fast_learns_the_synthetic_log_and_says_that_it_is_synthetic(tmp_path):
    result = rampup.train(ncf.workload(), recipe="fast", out=tmp_path, quiet=True)
    assert result["metrics"]["test"]["hr@10"] > 0.85 > 0.4 > result["metrics"]["test"]["popularity_hr@10"]
    assert result["data_label"].startswith("synthetic")


@pytest.mark.slow
def test_popularity_scores_as_measured_on_the_papers_split(real_data, tmp_path):
    result = rampup.train(ncf.workload(real_data / "ml-1m-ncf"), max_steps=1, out=tmp_path, quiet=True)
    assert result["metrics"]["test"]["popularity_hr@10"] == pytest.approx(0.452, abs=0.001)
