"""What holds for both Muon and SOAP."""

import numpy as np
import pytest
import torch
from marks import slow
from torch import nn
from torch.testing import assert_close

from rampup import Recipe
from rampup.techniques.registry import optimizer_of

BOTH = pytest.mark.parametrize("name", ["muon", "soap"])
MUON_FIRST = pytest.mark.parametrize("name", ["muon", slow("soap")])


@BOTH
def test_a_first_step_in_jax_is_the_same(name):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(5, 3), nn.Conv1d(3, 7, 2), nn.Linear(7, 2))
    recipe = Recipe(optimizer=name, lr=0.01, weight_decay=0.1)
    technique = optimizer_of(recipe)
    optimizer = technique.for_torch([{"params": list(model.parameters()), "marked": technique.marks(model)}], recipe)
    for weight in model.parameters():
        weight.grad = torch.randn_like(weight)

    def tree(part):
        keys = ("a_embedding", "b_kernel", "b_bias", "c_kernel", "c_bias")
        return {
            key: part(each).detach().movedim(0, -1).numpy().copy()
            for key, each in zip(keys, model.parameters(), strict=True)
        }

    before, transformation = tree(lambda weight: weight), technique.for_jax(recipe, 0.01)
    updates, _ = transformation.update(tree(lambda weight: weight.grad), transformation.init(before), before)
    optimizer.step()
    for key, after in tree(lambda weight: weight).items():
        assert np.asarray(updates[key]) == pytest.approx(after - before[key], abs=1e-5)


@MUON_FIRST
def test_sharding_and_a_resume_change_nothing(train, tmp_path, name):
    settings = {"optimizer": name, "rows": 97, "weight_decay": 0.1, "decay": "linear", "cooldown": 0.5, "average": 0.5}
    train("wide", out=tmp_path / "run", **settings, devices=2, strategy="fsdp", max_steps=3)
    resumed = train("wide", out=tmp_path / "run", **settings, devices=2)
    assert_close(resumed.weights, train("wide", **settings).weights, rtol=0, atol=1e-8)


@MUON_FIRST
def test_it_learns_in_jax_with_an_average(train, name):
    assert train("jax:mlp", optimizer=name, lr=0.03, average=0.1)["metrics"]["valid"]["accuracy"] > 0.7
