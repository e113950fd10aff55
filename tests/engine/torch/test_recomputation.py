import random

import pytest
import torch
from marks import slow
from torch import nn
from torch.testing import assert_close

from rampup import InputError
from rampup.engine.torch.recomputation import checkpoint_blocks


class Block(nn.Module):
    """Has all that a second pass could get wrong: draws from two generators, and buffers that its result depends on."""

    def __init__(self):
        super().__init__()
        self.linear, self.norm = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8)), nn.BatchNorm1d(8)

    def forward(self, x):
        return x + nn.functional.dropout(self.norm(self.linear(x))).tanh() * random.random()


def two_steps(checkpoints):
    torch.manual_seed(0)
    random.seed(0)
    model, kept = nn.Sequential(nn.Sequential(Block(), Block()), nn.Linear(8, 1)).double(), []
    if checkpoints:
        checkpoint_blocks(model)
    for _ in range(2):
        with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
            loss = model(torch.randn(5, 8).double()).square().sum()
        loss.backward()
    return (model.state_dict(), [each.grad for each in model.parameters()]), len(kept)


def test_fewer_activations_are_kept_and_nothing_else_changes():
    (found, kept), (wanted, usually_kept) = two_steps(True), two_steps(False)
    assert_close(found, wanted, rtol=0, atol=1e-12)
    assert kept < usually_kept / 3


def test_a_model_without_blocks_is_refused():
    with pytest.raises(InputError, match="finds no block"):
        checkpoint_blocks(nn.Sequential(nn.Linear(2, 2), nn.ReLU()))


@pytest.mark.parametrize("strategy", ["ddp", slow("fsdp")])
def test_it_keeps_the_weights_on_two_ranks(baseline, train, strategy):
    found = train("wide", optimizer="lamb", checkpoint_activations=True, devices=2, strategy=strategy)
    assert_close(found.weights, baseline("wide", optimizer="lamb").weights, rtol=0, atol=1e-9)


@pytest.mark.slow
def test_a_hugging_face_model_uses_its_own(train):
    settings = {"size": "tiny", "max_steps": 2}
    assert_close(train("=bart", checkpoint_activations=True, **settings).weights, train("=bart", **settings).weights)
