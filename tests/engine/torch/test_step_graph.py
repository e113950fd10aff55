"""A recording of operations stands in for CUDA's capture: it replays them on the same memory, and with no Python."""

import random
from contextlib import closing
from itertools import count, islice

import numpy as np
import pytest
import torch
import toys
from pretended_gpu import Recording, context, recorded_capture
from torch.testing import assert_close

import rampup
from rampup.engine import hardware
from rampup.engine.torch import step_graph
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.training.loop import take_steps

SCHEDULE = {"warmup": 0.1, "decay": "cosine", "epochs": 3}


@pytest.fixture
def replays(monkeypatch):
    """Has an entry for each."""
    made, replay = [], Recording.replay
    monkeypatch.setattr(hardware, "has_a_queue", lambda device: True)
    monkeypatch.setattr(step_graph, "capture", recorded_capture)
    monkeypatch.setattr(step_graph, "generator_positions", random.getstate)  # Torch's is the device's own here.
    monkeypatch.setattr(Recording, "replay", lambda recording: made.append(recording) or replay(recording))
    return made


def trained(workload, folder, between=lambda backend, step: None, most=None, **settings):
    run = context(workload, folder, **settings)
    backend = TorchBackend(run)
    with closing(take_steps(run, backend)) as steps:
        for step in islice(steps, most):
            between(backend, step)
    loss = backend.tally().loss
    return (loss, backend.state.skipped_steps, backend.state.weights()), backend.describe().dropped


def changed(workload, **members):
    return rampup.Workload(**vars(workload) | members)


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        (lambda: toys.mlp(rows=250, dropout=0.3, normed=True), {"clip_norm": 0.5}),
        (lambda: toys.mlp(form="sometimes_no_tokens", rows=40), {"batch_size": 2, "optimizer": "sgd", "momentum": 0.9}),
        (lambda: toys.mlp(), {"micro_batch_size": 20, "optimizer": "muon"}),
        (lambda: toys.mlp(double=False), {"precision": "fp16"}),
        (lambda: toys.mlp(), {"grow_batch": 2, "batch_size": 16}),
        (lambda: toys.looked_up(plain=True), {"sparse": True, "resident": True}),
    ],
)
def test_replayed_steps_train_as_eager_ones_do(replays, tmp_path, workload, settings):
    graphed, dropped = trained(workload(), tmp_path, cuda_graphs=True, **SCHEDULE, **settings)
    assert not dropped
    assert len(replays) > 9
    assert_close(graphed, trained(workload(), tmp_path, **SCHEDULE, **settings)[0], rtol=1e-4, atol=1e-6)


def test_the_optimizer_is_inside_the_graph(replays, tmp_path):
    trained(toys.mlp(), tmp_path, most=3, cuda_graphs=True)
    assert "_fused_adam_" in {call[0].overloadpacket.__name__ for call in replays[0].calls}


def counting():
    steps = 0

    def loss(model, batch):
        nonlocal steps
        steps += 1
        return toys.cross_entropy(model, batch) * (2 if steps > 8 else 1)

    return changed(toys.mlp(), loss=loss)


def drawing(source, draw):
    def workload():
        own = source()
        return changed(
            toys.mlp(), loss=lambda model, batch: toys.cross_entropy(model, batch) * (1 + (draw(own) > 0.95))
        )

    return workload


def count_in_its_class(own):
    type(own).calls += 0.1
    return own.calls


def with_loss(extra):
    return lambda: changed(toys.mlp(), loss=lambda model, batch: toys.cross_entropy(model, batch) * extra(batch))


@pytest.mark.parametrize(
    ("workload", "reason"),
    [
        (counting, "changes loss.steps in Python"),
        (drawing(lambda: np.random.RandomState(0), lambda own: own.rand()), "changes loss.own"),
        (drawing(lambda: random.Random(0), lambda own: own.random()), "changes loss.own"),
        (drawing(lambda: count(0, 0.1), next), "changes loss.own"),
        (drawing(lambda: type("Own", (), {"calls": 0})(), count_in_its_class), "changes loss.own.class.calls"),
        (lambda: toys.shifted(), "changes model."),
        (with_loss(lambda batch: 1 + (random.random() < 0.2)), "draws random numbers on the host"),
        (with_loss(lambda batch: batch["y"].max().item()), "the capture failed"),
        (lambda: changed(toys.mlp(), after_step=lambda model, moment: None), "a hook runs at every step"),
    ],
)
def test_a_step_that_a_graph_would_get_wrong_stays_eager_and_is_named(replays, tmp_path, workload, reason):
    graphed, dropped = trained(workload(), tmp_path, cuda_graphs=True, **SCHEDULE)
    assert reason in dropped["cuda_graphs"]
    assert_close(graphed, trained(workload(), tmp_path, **SCHEDULE)[0], rtol=0, atol=1e-9)


def test_a_graph_that_computes_something_else_is_dropped_and_leaves_no_trace(replays, monkeypatch, tmp_path):
    def without_the_optimizer(work):
        with Recording() as recording:
            result = work()
        recording.calls = [call for call in recording.calls if "adam" not in str(call[0])]
        return recording.replay, result

    monkeypatch.setattr(step_graph, "capture", without_the_optimizer)
    graphed, dropped = trained(toys.mlp(normed=True), tmp_path, cuda_graphs=True)
    assert "away from the eager one" in dropped["cuda_graphs"]
    assert_close(graphed, trained(toys.mlp(normed=True), tmp_path, fused=True)[0], rtol=0, atol=1e-12)


def test_what_a_hook_changes_after_an_evaluation_is_captured_anew(replays, tmp_path):
    def freeze(backend, step):
        if step.number == 6:
            backend.call_hook(lambda model, moment: model[0].requires_grad_(False), step, {})

    graphed, dropped = trained(toys.mlp(), tmp_path, freeze, cuda_graphs=True, **SCHEDULE)
    assert not dropped
    assert len(set(replays)) == 2
    assert_close(graphed, trained(toys.mlp(), tmp_path, freeze, **SCHEDULE)[0], rtol=1e-4, atol=1e-6)


def test_batches_that_never_repeat_their_shape_are_named(replays, tmp_path):
    def transform(batch, rng, training):
        return batch | {"name": np.array([str(batch["x"].sum())])}

    _, dropped = trained(changed(toys.mlp(), transform=transform), tmp_path, cuda_graphs=True, batch_size=16)
    assert "the batches differ" in dropped["cuda_graphs"]


@pytest.mark.parametrize(("flaw", "reason"), [("wrong", "its loss is"), ("failing", "it failed"), ("none", None)])
def test_compiled_code_is_used_only_if_it_matches(monkeypatch, tmp_path, flaw, reason):
    calls = []

    def compiled(model, batch):
        calls.append(flaw)
        if flaw == "failing":
            raise RuntimeError("no compiler")
        return toys.cross_entropy(model, batch) * (1.1 if flaw == "wrong" else 1)

    monkeypatch.setattr(torch, "compile", lambda loss: compiled)
    found, dropped = trained(toys.mlp(normed=True), tmp_path, compile=True, epochs=1)
    assert reason in dropped["compile"] if reason else len(calls) == 5
    assert_close(found, trained(toys.mlp(normed=True), tmp_path, epochs=1)[0], rtol=0, atol=0)
