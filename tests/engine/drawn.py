"""A workload that is put together from parts, for tests that draw the parts at random."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import rampup

WIDTH = 5


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def forward(self, x):
        return self.second(self.first(x).tanh())


class Drifting(nn.Module):
    """Its buffers start as None, grow, change their type or are left out of `state_dict`."""

    def __init__(self):
        super().__init__()
        self.register_buffer("history", None)
        self.register_buffer("level", torch.tensor(1))
        self.register_buffer("unsaved", torch.zeros(()), persistent=False)

    def advance(self):
        self.history = torch.ones(1).double() if self.history is None else F.pad(self.history, (0, 1), value=0.5)
        self.level = 0.97 * self.level.double()
        self.unsaved += 0.01

    def forward(self, x):
        return x * self.level + self.unsaved + (0 if self.history is None else self.history.mean())


class Annealed(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.gains = 0, np.ones(WIDTH)

    def get_extra_state(self):
        return {"steps": self.steps, "nested": [(self.gains,)]}

    def set_extra_state(self, state):
        self.steps, [(self.gains,)] = state["steps"], state["nested"]

    def advance(self):
        self.steps += 1
        self.gains *= 0.98

    def forward(self, x):
        return x * torch.tensor(self.gains) + 0.01 * self.steps


class Folding(nn.Module):
    """In eval mode the trained correction is part of the frozen weight."""

    def __init__(self):
        super().__init__()
        self.base = nn.Parameter(torch.eye(WIDTH), requires_grad=False)
        self.correction = nn.Parameter(0.1 * torch.randn(WIDTH, WIDTH))

    def train(self, mode=True):
        if mode != self.training:
            self.base.data.add_(self.correction.data, alpha=-1 if mode else 1)
        return super().train(mode)

    def forward(self, x):
        return x @ (self.base + self.correction if self.training else self.base)


class Recomputed(nn.Sequential):
    def __init__(self, reentrant, *layers):
        super().__init__(*layers)
        self.reentrant = reentrant

    def forward(self, x):
        if not torch.is_grad_enabled():
            return super().forward(x)
        return checkpoint(super().forward, x, use_reentrant=self.reentrant)


class Occasional(nn.Module):
    """Only some batches, on some ranks, use its weight."""

    def __init__(self):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(WIDTH))

    def forward(self, x):
        chosen = x[:, :1] > 0.9
        return x + chosen * self.shift if chosen.any() else x


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(1))
        self.register_buffer("variance", torch.ones(1))

    def forward(self, x):
        return F.batch_norm(x[:, None], self.mean, self.variance, training=self.training)[:, 0]


class Rotating(nn.Module):
    def __init__(self):
        super().__init__()
        self.turn = nn.Parameter(torch.randn(WIDTH, dtype=torch.complex128))

    def forward(self, x):
        return (x * self.turn).real + (x * self.turn).imag


def twice_recomputed():
    shared = Recomputed(True, nn.Linear(WIDTH, WIDTH), nn.Tanh())
    return nn.Sequential(shared, shared)


def instance_norm():
    return nn.Sequential(nn.Unflatten(1, (1, WIDTH)), nn.InstanceNorm1d(1, track_running_stats=True), nn.Flatten())


NORMS = {
    "instance norm": instance_norm,
    "batch norm": lambda: nn.BatchNorm1d(WIDTH),
    "cumulative norm": lambda: nn.BatchNorm1d(WIDTH, momentum=None, affine=False),
    "sync norm": lambda: nn.SyncBatchNorm(WIDTH),
    "functional norm": Functional,
    "recomputed norm": lambda: Recomputed(False, nn.BatchNorm1d(WIDTH), nn.Tanh()),
    "reentrant norm": lambda: Recomputed(True, nn.BatchNorm1d(WIDTH), nn.Tanh()),
}
PARTS = NORMS | {
    "tied": Tied,
    "frozen": lambda: nn.Linear(WIDTH, WIDTH).requires_grad_(False),
    "buffers": Drifting,
    "extra state": Annealed,
    "folding": Folding,
    "reentrant": twice_recomputed,
    "occasional": Occasional,
    "lazy": lambda: nn.LazyLinear(WIDTH),
    "complex": Rotating,
}

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0], dtype=torch.float64)


def per_row(model, batch):
    return F.cross_entropy(model(batch["x"]), batch["y"], reduction="none")


LOSSES = {
    "per row": per_row,
    "totals and weights": lambda model, batch: (per_row(model, batch) * (1 + batch["y"]), 1 + batch["y"]),
    "mean": lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"]),
    "class weights": lambda model, batch: F.cross_entropy(model(batch["x"]), batch["y"], weight=CLASS_WEIGHTS),
}


def two_groups(model):
    first, *others = model.parameters()
    groups = [{"params": [first], "lr": 0.003, "betas": (0.5, 0.9)}, {"params": others}]
    return torch.optim.AdamW(groups, 0.02, eps=1e-6)


# By name, the optimizer of a plain loop, and the recipe's settings for it unless it is the workload's own.
# The gradient of a bias before batch norm is all rounding, which Adam's usual eps would magnify to 1e-9.
OPTIMIZERS = {
    "sgd": (
        lambda model: torch.optim.SGD(model.parameters(), 0.05, momentum=0.9),
        {"optimizer": "sgd", "lr": 0.05, "momentum": 0.9},
    ),
    "adamw": (
        lambda model: torch.optim.AdamW(model.parameters(), 0.01, eps=1e-6, weight_decay=0.1),
        {"optimizer": "adamw", "lr": 0.01, "eps": 1e-6, "weight_decay": 0.1},
    ),
    "own nadam": (lambda model: torch.optim.NAdam(model.parameters(), 0.01, eps=1e-6), None),
    "own groups": (two_groups, None),
}


def rows(count, seed):
    x = np.random.default_rng(seed).normal(size=(count, 4))
    return {"x": x, "y": (x[:, 0] > 0).astype(np.int64) + (x[:, 1] > 0.7)}


def network(parts):
    return nn.Sequential(nn.Linear(4, WIDTH), *(PARTS[name]() for name in parts), nn.Linear(WIDTH, 3)).double()


def advance(model):
    """Moves the state that follows the steps. The loss calls it, so it needs steps that are not cut into parts."""
    for module in model.modules():
        if model.training and hasattr(module, "advance"):
            module.advance()


def workload(parts: str = "", form: str = "per row", method: str = "sgd", count: int = 26):
    own, settings = OPTIMIZERS[method]

    def loss(model, batch):
        advance(model)
        return LOSSES[form](model, batch)

    return rampup.Workload(
        model=lambda: network(parts.split("+") if parts else []),
        train=rows(count, 0),
        valid=rows(7, 1),
        test=rows(5, 2),
        loss=loss,
        metrics=lambda model, batch: {"loss": per_row(model, batch)},
        higher_is_better=False,
        optimizer=None if settings else lambda model, recipe: own(model),
        recipe=rampup.Recipe(batch_size=8, epochs=3, **settings or {}),
    )
