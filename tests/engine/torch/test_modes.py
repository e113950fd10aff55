import dataclasses

import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn

import rampup
from rampup.engine.torch.modes import Modes


def test_a_part_that_was_left_in_eval_mode_stays_so_after_an_evaluation():
    model = nn.Sequential(nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)).eval(), nn.Dropout())
    model[0][1].train()
    with Modes(model).evaluating():
        assert not any(module.training for module in model.modules())
    assert [module.training for module in model.modules()] == [True, False, False, True, True]


@pytest.mark.parametrize("trained", [True, False])
def test_a_pretrained_part_with_dropout_is_in_training_mode_if_it_is_trained(trained):
    model = nn.Sequential(nn.Sequential(nn.Linear(2, 2), nn.Dropout()).requires_grad_(trained).eval(), nn.Linear(2, 2))
    Modes(model).train()
    assert model[0][1].training is trained


class Backbone(nn.Sequential):
    @classmethod
    def from_pretrained(cls):
        return cls(nn.Linear(2, 2), nn.BatchNorm1d(2)).eval()


def test_a_pretrained_part_without_dropout_trains_its_batch_norm():
    model = nn.Sequential(Backbone.from_pretrained(), nn.Linear(2, 2))
    Modes(model).train()
    assert model[0][1].training


class Doubling(nn.Linear):
    """Holds twice its weight in eval mode."""

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data *= 0.5 if mode else 2
        return super().train(mode)


@pytest.mark.parametrize("built_for_training", [True, False])
def test_saved_weights_give_a_fresh_model_the_reported_score(tmp_path, built_for_training):
    def model():
        return Doubling(6, 3, dtype=torch.float64).train(built_for_training)

    rows = {name: torch.tensor(column) for name, column in toys.classes(30, 1).items()}
    workload = dataclasses.replace(toys.mlp(), model=model, metrics=None, valid=rows, test=rows)
    scores = rampup.train(workload, out=tmp_path, quiet=True, epochs=3)["metrics"]
    (fresh := model()).load_state_dict(load_file(tmp_path / "model.safetensors"))
    expected = toys.cross_entropy(fresh.eval(), rows).mean().item()
    assert [scores["valid"]["loss"], scores["test"]["loss"]] == pytest.approx([expected, expected])
