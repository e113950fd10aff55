"""The meta device holds no values, so any step that reads one on the host fails there."""

import sys
from contextlib import closing, nullcontext
from importlib.metadata import entry_points
from itertools import islice

import pytest
import torch
import toys
from pretended_gpu import context, strays
from torch.testing import assert_close

from rampup.engine import hardware
from rampup.engine.evaluation import quality_metrics
from rampup.engine.torch import fast_paths
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.training.loop import take_steps
from rampup.loader.batch import as_tensor, to_batch

META = torch.device("meta")
BUILT_IN = {each.name: each for each in entry_points(group="rampup.workloads") if each.name != "mnist-jax"}
# docs/gpus.md says why.
MUST_WAIT = {
    "efficientdet",
    "mask-rcnn",
    "mnist-keras",
    "ssd",
    "jasper",
    "quartznet",
    "fastpitch",
    "fastspeech",
    "tacotron2",
}


@pytest.fixture
def on_meta(monkeypatch):
    def sent(leaf):
        leaf = as_tensor(leaf)
        return leaf.to(META, non_blocking=True) if torch.is_tensor(leaf) else leaf

    def stage(feed, spans, device):
        yield from (share._replace(data=to_batch(share, sent)) for share in feed.shares(spans))

    monkeypatch.setattr(hardware, "pick_device", lambda world: META)
    monkeypatch.setattr(fast_paths, "stage", stage)
    monkeypatch.setattr(fast_paths.DeviceRows, "difference_from_the_host", lambda rows, feed: None)
    monkeypatch.setattr(sys.modules["torch.optim.optimizer"], "_get_fused_kernels_supported_devices", lambda: ["meta"])
    monkeypatch.setattr(torch, "_fused_sgd_", lambda *args, **kwargs: None)  # It has no kernel for the meta device.


def strays_of_a_step(run):
    """Of the second, since the first builds the optimizer's state and fills caches."""
    backend = TorchBackend(run)
    with closing(take_steps(run, backend)) as steps:
        next(steps)
        with strays() as found:
            next(steps)
    assert not backend.describe().dropped
    return found


def built_in(name):
    options = {"size": "small"} if name in ("ncf", "sessions") else {} if "mnist" in name else {"size": "tiny"}
    return BUILT_IN[name].load()(**options)


@pytest.mark.parametrize("name", sorted(BUILT_IN.keys() - MUST_WAIT))
@pytest.mark.slow
def test_a_step_of_a_built_in_workload_never_waits(on_meta, tmp_path, name):
    workload = built_in(name)
    run = context(workload, tmp_path, workload.fast, precision="fp32", cuda_graphs=False, workers=0)
    assert strays_of_a_step(run) == []


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        (lambda: toys.mlp(form="tokens"), {"clip_norm": 1, "micro_batch_size": 16}),
        (lambda: toys.mlp(form="token_mean"), {"micro_batch_size": 16}),
        (lambda: toys.mlp(form="tokens", double=False), {"optimizer": "sgd", "momentum": 0.9, "precision": "fp16"}),
        (lambda: toys.looked_up(plain=True), {"sparse": True, "clip_norm": 1, "resident": True}),
    ],
)
def test_weights_overflows_and_sparse_tables_need_no_wait(on_meta, monkeypatch, tmp_path, workload, settings):
    monkeypatch.setattr(torch, "autocast", lambda *arguments: nullcontext())  # The meta device has none.
    assert strays_of_a_step(context(workload(), tmp_path, **settings)) == []


@pytest.mark.parametrize("scalar", [False, True])
def test_evaluation_reads_nothing_until_its_end(on_meta, tmp_path, scalar):
    workload = toys.mlp(valid_rows=100)
    metrics = (lambda *given: {"loss": toys.cross_entropy(*given).mean()}) if scalar else quality_metrics(workload)
    run = context(workload, tmp_path)
    backend = TorchBackend(run)
    with backend.evaluating() as measure:
        measured = [
            measure(metrics, share) for share in backend.stage(run.feeds["valid"], run.evaluation_spans("valid"))
        ]
    assert [value.total.device for each in measured for value in each.values()] == [META] * 3


@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        (lambda: toys.mlp(form="sometimes_no_tokens"), {"batch_size": 2}),
        (lambda: toys.mlp(form="sometimes_no_tokens"), {"batch_size": 2, "optimizer": "sgd", "momentum": 0.9}),
        (lambda: toys.looked_up(), {"sparse": True, "clip_norm": 0.1, "optimizer": "adamw", "weight_decay": 0.1}),
        (lambda: toys.looked_up(), {"sparse": True, "optimizer": "lamb"}),
    ],
)
def test_the_way_without_waits_gives_the_same_weights(monkeypatch, tmp_path, workload, settings):
    def trained():
        run = context(workload(), tmp_path, **settings)
        backend = TorchBackend(run)
        with closing(take_steps(run, backend)) as steps:
            list(islice(steps, 12))
        return backend.tally().loss, backend.state.skipped_steps, backend.state.weights()

    with_waits = trained()
    monkeypatch.setattr(hardware, "has_a_queue", lambda device: True)
    assert_close(trained(), with_waits, rtol=0, atol=1e-9)
