"""What batch norm does where it cannot see the whole batch. `test_plain_loop.py` has the cases where it can."""

import dataclasses

import pytest
import torch
import toys

import rampup
from rampup import InputError


@pytest.fixture
def in_process(tmp_path):
    return lambda workload, **changes: rampup.train(workload, out=tmp_path / "run", quiet=True, epochs=1, **changes)


@pytest.mark.parametrize(
    "settings",
    [{"micro_batch_size": 8}, {"micro_batch_size": 48, "grow_batch": 2, "decay": "linear"}],
)
def test_micro_batches_are_refused_even_if_only_a_later_step_has_them(in_process, settings):
    with pytest.raises(InputError, match="batch_norm=local"):
        in_process(toys.mlp(normed=True), **settings)


def test_replicas_in_one_process_are_refused(train):
    with pytest.raises(InputError, match="strategy=dp cannot"):
        train("mlp", normed=True, devices=2, strategy="dp")


@pytest.mark.parametrize("settings", [{"micro_batch_size": 48}, {"micro_batch_size": 8, "batch_norm": "local"}])
def test_micro_batches_that_split_nothing_or_were_accepted_train(in_process, settings):
    assert in_process(toys.mlp(normed=True), **settings)["status"] == "completed"


def test_frozen_batch_norm_does_not_mind_micro_batches(in_process):
    def model():
        network = toys.network(normed=True).double()
        network[1].eval()
        return network

    assert in_process(dataclasses.replace(toys.mlp(), model=model), micro_batch_size=8)["status"] == "completed"


def test_a_last_batch_of_one_row_uses_the_running_statistics_on_any_ranks(train):
    many, one = (train("mlp", normed=True, rows=49, optimizer="sgd", devices=devices) for devices in (2, 1))
    torch.testing.assert_close(many.weights, one.weights, rtol=0, atol=1e-9)


def test_a_batch_norm_that_only_some_ranks_reach_is_refused_and_does_not_hang(train):
    with pytest.raises(InputError, match="different batch norms"):
        train("branching", devices=2)


def test_a_batch_norm_whose_output_only_some_ranks_use_gives_the_gradient_of_one_process(train):
    many, one = (train("branching", always_computed=True, epochs=2, devices=devices) for devices in (2, 1))
    torch.testing.assert_close(many.weights, one.weights, rtol=0, atol=1e-9)
