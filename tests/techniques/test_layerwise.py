"""The expected values are worked out by hand from the papers' algorithms."""

import pytest
import torch

from rampup import Recipe
from rampup.techniques.lamb import lamb
from rampup.techniques.lars import lars


def after(technique, gradients, start=(3.0, 4.0), **settings):
    weight = torch.tensor(start, dtype=torch.float64, requires_grad=True)
    optimizer = technique.for_torch([{"params": [weight]}], Recipe(**settings))
    for gradient in gradients:
        weight.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    return weight.tolist()


def test_lars_with_weight_decay():
    # Local rate 0.1 * 5 / (10 + 0.5 * 5) = 0.04. Step 2 * 0.04 * ((8, -6) + 0.5 * (3, 4)) = (0.76, -0.32).
    assert after(lars, [(8, -6)], lr=2, momentum=0.9, weight_decay=0.5, trust=0.1) == pytest.approx([2.24, 4.32])


def test_lars_with_momentum():
    # v = 0.1 * 5 / 10 * (6, 8) = (0.3, 0.4), so w = (2.7, 3.6). Then v = (0.15, 0.2) + 0.1 * 4.5 / 1 * (0, 1).
    assert after(lars, [(6, 8), (0, 1)], lr=1, momentum=0.5, weight_decay=0, trust=0.1) == pytest.approx([2.55, 2.95])


def test_lamb_with_weight_decay():
    # Adam's first direction is the sign, (1, -1). With decay, u = (4, 3), and |w| / |u| = 1.
    assert after(lamb, [(7, -2)], lr=0.1, betas=(0.9, 0.99), eps=1e-12, weight_decay=1) == pytest.approx([2.6, 3.7])


def test_lamb_corrects_its_bias():
    # Step 1: u = (1, 0), ratio 5, so w = (0, 4). Step 2: m = (0.5, 1.5) / 0.75 and v = (1, 4.5) / 0.75, so
    # u = (1, sqrt(2)) / sqrt(3), whose norm is 1, and w moves by 0.6 * 4 * u.
    found = after(lamb, [(2, 0), (0, 3)], lr=0.6, betas=(0.5, 0.5), eps=1e-12, weight_decay=0)
    assert found == pytest.approx([-1.385641, 2.040408], abs=1e-6)


def test_a_tensor_at_zero_can_still_move():
    assert after(lars, [(1, 2)], (0.0, 0.0), lr=0.1, trust=0.001) == pytest.approx([-0.1, -0.2])
    assert after(lamb, [(1, 2)], (0.0, 0.0), lr=0.1, betas=(0.9, 0.99), eps=1e-12) == pytest.approx([-0.1, -0.1])
