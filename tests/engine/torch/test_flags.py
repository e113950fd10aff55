import dataclasses

import pytest
import torch
import toys

import rampup
from rampup.engine import hardware
from rampup.engine.torch import settings


def flags():
    precision, autotuner = torch.get_float32_matmul_precision(), torch.backends.cudnn.benchmark
    return precision, torch.backends.cudnn.allow_tf32, autotuner, torch.get_num_threads()


@pytest.fixture
def seen(tmp_path):
    """Trains with flags that the user has set, and gives those that training and evaluation ran with."""

    def run(**changes):
        found = set()

        def loss(model, batch):
            found.add(flags())
            return toys.cross_entropy(model, batch)

        workload = dataclasses.replace(toys.mlp(valid_rows=9), loss=loss, metrics=None)
        rampup.train(workload, out=tmp_path, quiet=True, epochs=1, **changes)
        return found

    with settings.settings_restored(hardware.CPU):
        torch.set_float32_matmul_precision("medium")
        torch.backends.cudnn.benchmark = True
        torch.set_num_threads(settings._DEFAULT_THREADS + 1)
        yield run


def test_the_prototype_runs_with_the_users_flags(seen):
    users = flags()
    assert seen() == {users}


def test_a_recipe_overrides_only_what_it_names_and_only_for_the_run(seen):
    users = flags()
    assert seen(threads=1) == {(*users[:3], 1)}
    assert flags() == users
