"""The expected values come from torch's own Muon and AdamW."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from rampup import Recipe
from rampup.techniques.muon import muon

RECIPE = Recipe(optimizer="muon", lr=0.01, weight_decay=0.1)


def marked_names(model):
    marked = set(map(id, muon.marks(model)))
    return [name for name, weight in model.named_parameters() if id(weight) in marked]


def test_tables_vectors_and_the_head_are_not_hidden():
    model = nn.Sequential(nn.Embedding(9, 4), nn.Conv1d(4, 4, 3), nn.GRU(4, 4), nn.LayerNorm(4), nn.Linear(4, 9))
    hidden = ["1.weight", "2.weight_ih_l0", "2.weight_hh_l0"]
    assert marked_names(model) == hidden
    model[4].weight = model[0].weight
    assert marked_names(model) == hidden


def test_the_steps_are_those_of_torchs_muon_and_adamw():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Linear(8, 24), nn.Linear(24, 12), nn.Linear(12, 3))
    theirs, start = copy.deepcopy(ours), copy.deepcopy(ours.state_dict())
    rest = [weight for name, weight in theirs.named_parameters() if name not in ("0.weight", "1.weight")]
    optimizers = [
        muon.for_torch([{"params": list(ours.parameters()), "marked": muon.marks(ours)}], RECIPE),
        torch.optim.Muon([theirs[0].weight, theirs[1].weight], 0.01, 0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, weight_decay=0.1),
    ]
    for _ in range(5):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = other.grad = torch.randn_like(own)
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in ours.state_dict().items():
        expected = theirs.state_dict()[name]
        assert (weight - expected).norm() < 0.03 * (expected - start[name]).norm()  # Torch's iterates in bf16.


def test_a_first_step_in_jax_is_the_same():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Conv1d(3, 7, 2), nn.Linear(7, 2))
    optimizer = muon.for_torch([{"params": list(model.parameters()), "marked": muon.marks(model)}], RECIPE)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)

    def tree(part):
        names = ("a_embedding", "b_kernel", "b_bias", "c_kernel", "c_bias")
        return {
            name: part(each).detach().movedim(0, -1).numpy().copy()
            for name, each in zip(names, model.parameters(), strict=True)
        }

    before, transformation = tree(lambda weight: weight), muon.for_jax(RECIPE, 0.01)
    updates, _ = transformation.update(tree(lambda weight: weight.grad), transformation.init(before), before)
    optimizer.step()
    for name, after in tree(lambda weight: weight).items():
        assert np.asarray(updates[name]) == pytest.approx(after - before[name], abs=1e-5)


def test_sharding_and_a_resume_change_nothing(train, tmp_path):
    settings = {"optimizer": "muon", "rows": 97, "weight_decay": 0.1, "decay": "linear", "cooldown": 0.5}
    train("wide", out=tmp_path / "run", **settings, devices=2, strategy="fsdp", max_steps=3)
    resumed = train("wide", out=tmp_path / "run", **settings, devices=2)
    assert_close(resumed.weights, train("wide", **settings).weights, rtol=0, atol=1e-9)


def test_it_learns_in_jax(train):
    assert train("jax:mlp", optimizer="muon", lr=0.03)["metrics"]["valid"]["accuracy"] > 0.7
