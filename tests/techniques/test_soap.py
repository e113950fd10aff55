"""The expected values come from torch's AdamW, and from NumPy's eigenvectors."""

import numpy as np
import torch
from torch.testing import assert_close

from rampup import Recipe
from rampup.techniques.soap import soap

RECIPE = Recipe(optimizer="soap", lr=0.01, betas=(0.9, 0.95), weight_decay=0)


def optimizer_for(weight):
    return soap.for_torch([{"params": [weight], "marked": [weight]}], RECIPE)


def steps(optimizer, weight, gradients):
    for gradient in gradients:
        weight.grad = gradient
        optimizer.step()
    return weight.detach()


def test_where_gradients_are_diagonal_it_is_adam():
    gradients = torch.randn(25, 4, generator=torch.Generator().manual_seed(0), dtype=torch.float64).diag_embed()
    ours, theirs = (torch.zeros(4, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))
    adam = torch.optim.Adam([theirs], RECIPE.lr, RECIPE.betas)
    assert_close(steps(optimizer_for(ours), ours, gradients), steps(adam, theirs, gradients))


def test_its_bases_become_the_eigenvectors_of_the_gradients_products():
    gradient = torch.randn(3, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    weight = torch.zeros_like(gradient, requires_grad=True)
    steps(optimizer := optimizer_for(weight), weight, [gradient] * 400)
    expected = np.linalg.eigh((gradient @ gradient.T).numpy())[1][:, ::-1]
    assert np.allclose(abs(optimizer.state[weight]["basis0"][0].numpy().T @ expected), np.eye(3), atol=1e-4)


def test_it_solves_a_rotated_ill_conditioned_problem_far_better_than_adam():
    generator = torch.Generator().manual_seed(0)
    mixing = torch.linalg.qr(torch.randn(8, 8, generator=generator))[0] * torch.logspace(0, -2, 8)
    target = torch.randn(8, 8, generator=generator) / 4

    def error(make):
        optimizer = make(weight := torch.zeros(8, 8, requires_grad=True))
        for _ in range(300):
            optimizer.zero_grad()
            ((weight - target) @ mixing).square().sum().backward()
            optimizer.step()
        return (weight - target).norm()

    assert error(optimizer_for) < error(lambda weight: torch.optim.Adam([weight], RECIPE.lr, RECIPE.betas)) / 3
