"""The expected values come from torch's own Muon and AdamW."""

import copy

import pytest
import torch
from torch import nn

from rampup import Recipe
from rampup.techniques.muon import muon

RECIPE = Recipe(optimizer="muon", lr=0.01, weight_decay=0.1, betas=(0.95, 0.999))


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
        torch.optim.AdamW(rest, 0.01, RECIPE.betas, weight_decay=0.1),
    ]
    for _ in range(5):
        for own, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            own.grad = other.grad = torch.randn_like(own)
        for optimizer in optimizers:
            optimizer.step()
    for name, weight in ours.state_dict().items():
        expected = theirs.state_dict()[name]
        assert (weight - expected).norm() < 0.03 * (expected - start[name]).norm()  # Torch's iterates in bf16.


@pytest.mark.parametrize("rank", [1, 8, 64])
def test_a_wide_matrix_takes_the_plain_iterations_step_whatever_its_rank(rank):
    torch.manual_seed(0)
    gradient = torch.randn(64, rank) @ torch.randn(rank, 256)
    weight = torch.zeros(64, 256, requires_grad=True)
    weight.grad = gradient
    muon.for_torch([{"params": [weight], "marked": [weight]}], RECIPE).step()

    left, values, right = torch.linalg.svd(gradient.double() / gradient.norm(), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    expected = -RECIPE.lr * 0.2 * 256**0.5 * (left * values) @ right
    assert (weight - expected).norm() < 1e-3 * expected.norm()
