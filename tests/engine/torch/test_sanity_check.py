import dataclasses
import os
import time

import pytest
import torch
import toys

import rampup
from rampup.engine.throwaway_fork import run_aside
from rampup.engine.torch import sanity_check
from rampup.engine.torch.determinism import without_noise


def test_the_workloads_functions_are_called_for_real_batches_only(tmp_path):
    calls = []

    def transform(batch, rng, training):
        calls.append(("transform", len(batch["y"])))
        return batch

    def loss(model, batch):
        calls.append(("loss", len(batch["y"])))
        return toys.cross_entropy(model, batch).mean()

    workload = dataclasses.replace(toys.mlp(rows=96), transform=transform, loss=loss)
    rampup.train(workload, out=tmp_path, quiet=True, epochs=1)
    assert sorted(calls) == [("loss", 48), ("loss", 48), ("transform", 48), ("transform", 48)]


def test_a_dataset_is_read_only_in_the_workers_if_there_are_any(tmp_path):
    class InWorkers(toys.Augmented):
        def __getitem__(self, index):
            assert torch.utils.data.get_worker_info()
            return super().__getitem__(index)

    workload = dataclasses.replace(toys.dataset(), train=InWorkers(50), transform=lambda batch, rng, training: batch)
    assert rampup.train(workload, out=tmp_path, quiet=True, epochs=1, workers=1)["status"] == "completed"


def test_a_loss_that_changes_its_batch_in_place_leaves_the_source_alone(tmp_path):
    def loss(model, batch):
        return toys.cross_entropy(model, {**batch, "x": batch["x"].mul_(2)})

    workload = dataclasses.replace(toys.mlp(rows=48), loss=loss)
    rampup.train(workload, out=tmp_path, quiet=True, epochs=2)
    assert (workload.train["x"] == toys.classes(48, 0)["x"]).all()


def test_a_transform_that_draws_globally_is_pointed_out(tmp_path):
    def transform(batch, rng, training):
        return {**batch, "x": batch["x"] + torch.rand(()).item()}

    rampup.train(dataclasses.replace(toys.mlp(), transform=transform), out=tmp_path, quiet=True, epochs=1)
    assert "draws from a global generator" in (tmp_path / "metrics.jsonl").read_text()


@pytest.mark.parametrize(("form", "message"), [("matrix", "one value per row"), ("detached", "no gradient")])
def test_the_first_step_finds_a_mistake_that_the_rehearsal_did_not(tmp_path, monkeypatch, form, message):
    monkeypatch.setattr(sanity_check, "run_aside", lambda function, seconds: None)
    with pytest.raises(rampup.InputError, match=message):
        rampup.train(toys.mlp(form=form), out=tmp_path, quiet=True)


def test_what_runs_aside_moves_no_open_file(tmp_path):
    (tmp_path / "rows").write_bytes(b"abcd")
    with (tmp_path / "rows").open("rb", buffering=0) as file:
        file.read(1)
        assert run_aside(lambda: file.read(2), 60) == b"bc"
        assert file.read() == b"bcd"


@pytest.mark.parametrize("trouble", [lambda: time.sleep(100), lambda: os._exit(3), lambda: 1 / 0])
def test_what_hangs_or_fails_aside_has_no_answer(trouble):
    assert run_aside(trouble, 0.2) is None


def hardest_rows(model, batch):
    return toys.cross_entropy(model, batch).topk(16).values.mean()


def test_a_loss_that_needs_a_real_batch_trains(tmp_path):
    workload = dataclasses.replace(toys.mlp(), loss=hardest_rows)
    assert rampup.train(workload, out=tmp_path, quiet=True, epochs=1)["status"] == "completed"


def test_a_mistake_in_the_metrics_shows_at_once_beside_such_a_loss(tmp_path):
    workload = dataclasses.replace(toys.mlp(valid_rows=9), loss=hardest_rows, metrics=lambda model, batch: batch["z"])
    with pytest.raises(rampup.InputError, match=r"rows of valid.*KeyError"):
        rampup.train(workload, out=tmp_path, quiet=True)


def test_a_loop_that_draws_until_it_differs_ends_without_noise():
    with without_noise(toys.network()):
        positive = torch.randint(100, ())
        assert any(torch.randint(100, ()) != positive for _ in range(10**5))
