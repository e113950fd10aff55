import dataclasses
import os
import random
from collections import Counter, OrderedDict, defaultdict, deque

import numpy as np
import pytest
import torch
import toys
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import rampup
from rampup.engine import storage


def stopped_and_unbroken(tmp_path, workload, **changes):
    """The weights of both runs."""
    rampup.train(workload, out=tmp_path / "stopped", quiet=True, epochs=2, max_steps=3, **changes)
    rampup.train(workload, out=tmp_path / "stopped", quiet=True, epochs=2, resume=True, **changes)
    rampup.train(workload, out=tmp_path / "unbroken", quiet=True, epochs=2, **changes)
    return [load_file(tmp_path / name / "model.safetensors") for name in ("stopped", "unbroken")]


@pytest.mark.parametrize(
    "value",
    [
        {(1, "a"): [None, 2.5, b"\x00", b"", 1j, {3}, frozenset("x"), float("inf")]},
        [OrderedDict(a=1), Counter("aab"), defaultdict(list, a=[1]), deque([1], maxlen=4)],
        [np.arange(6, dtype=np.uint16).reshape(2, 3).T, np.float32(0.1), np.array(["ab"]), np.zeros((0, 2))],
        [
            torch.Size([2]),
            torch.float16,
            torch.device("cpu"),
            torch.ones(2, 3).T,
            torch.tensor([1j], dtype=torch.cdouble),
        ],
        [torch.eye(3).to_sparse(), torch.eye(3).to_sparse_csr()],
    ],
)
def test_state_comes_back_with_its_values_and_types(tmp_path, value):
    storage.save_tree(tmp_path / "tree", value)
    storage.save_weights(tmp_path / "weights", {"_extra_state": value})
    assert repr(storage.load_tree(tmp_path / "tree")) == repr(value)
    assert repr(storage.load_weights(tmp_path / "weights")["_extra_state"]) == repr(value)


def test_state_that_is_too_large_for_the_files_header_comes_back_too(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_HEADER_BYTES", 0)
    storage.save_weights(tmp_path / "weights", weights := {"bias": torch.ones(2), "_extra_state": [torch.ones(3)]})
    assert_close(storage.load_weights(tmp_path / "weights"), weights)


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o644), (0o007, 0o660)])
def test_weights_get_the_permissions_of_any_new_file(tmp_path, request, umask, mode):
    before = os.umask(umask)
    request.addfinalizer(lambda: os.umask(before))
    storage.save_weights(tmp_path / "weights", {"bias": torch.ones(2)})
    assert (tmp_path / "weights").stat().st_mode & 0o777 == mode


def test_extra_state_that_needs_pickle_is_refused_before_training(tmp_path):
    class Opaque(nn.Linear):
        def get_extra_state(self):
            return {"clock": object()}

    with pytest.raises(rampup.InputError, match="_extra_state holds a object"):
        rampup.train(dataclasses.replace(toys.mlp(), model=lambda: Opaque(6, 3).double()), out=tmp_path, quiet=True)


def test_fused_moments_come_back_in_the_layout_of_their_weights(tmp_path):
    def model():
        layers = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (3, 1)), nn.Flatten())
        return layers.double().to(memory_format=torch.channels_last)

    assert_close(*stopped_and_unbroken(tmp_path, dataclasses.replace(toys.mlp(), model=model), fused=True))


class SignCounting(torch.optim.Optimizer):
    """Its state has types that torch's own loading would change."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            state = self.state[weight]
            state.setdefault("rule", "ups")
            state[state["rule"]] = state.get("ups", 0) << 1 & 7 | (weight.grad > 0).long()
            weight -= self.param_groups[0]["lr"] * (state["ups"] - 3.5)


def test_an_optimizers_state_keeps_its_own_types(tmp_path):
    workload = dataclasses.replace(toys.mlp(), optimizer=lambda model, recipe: SignCounting(model.parameters()))
    assert_close(*stopped_and_unbroken(tmp_path, workload), rtol=0, atol=0)


def test_draws_from_python_and_numpy_go_on_after_a_resume(tmp_path):
    def loss(model, batch):
        return toys.cross_entropy(model, batch) * (random.random() + np.random.random())

    assert_close(*stopped_and_unbroken(tmp_path, dataclasses.replace(toys.mlp(), loss=loss)), rtol=0, atol=0)


class Growing(nn.Linear):
    """Has a sparse buffer, one that it registers late, and one that `state_dict` leaves out."""

    def __init__(self):
        super().__init__(6, 3, dtype=torch.float64)
        self.register_buffer("mixing", torch.eye(3).double().to_sparse())
        self.register_buffer("steps", torch.tensor(0), persistent=False)

    def forward(self, x):
        if not hasattr(self, "first_mean"):
            self.register_buffer("first_mean", x.mean(0))
        if self.training:
            self.steps += 1
            self.mixing = self.mixing * 0.99
        return (self.mixing @ super().forward(x - self.first_mean).T).T / self.steps


def test_sparse_late_and_unsaved_buffers_go_on_after_a_resume(tmp_path):
    stopped, unbroken = stopped_and_unbroken(tmp_path, dataclasses.replace(toys.mlp(), model=Growing))
    assert_close(stopped, unbroken, rtol=0, atol=0)
    assert "steps" not in stopped  # So the file still fits `load_state_dict`.


class Tracking(nn.Linear):
    running_loss = 0.0

    def get_extra_state(self):
        return self.running_loss

    def set_extra_state(self, state):
        self.running_loss = state


def test_extra_state_may_hold_a_number_that_a_split_loss_has_read(tmp_path):
    def loss(model, batch):
        value = toys.cross_entropy(model, batch).mean()
        model.running_loss = 0.9 * model.running_loss + 0.1 * value.item()
        return value

    workload = dataclasses.replace(toys.mlp(), model=lambda: Tracking(6, 3, dtype=torch.float64), loss=loss)
    assert_close(*stopped_and_unbroken(tmp_path, workload, micro_batch_size=24), rtol=0, atol=0)
