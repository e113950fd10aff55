"""The choices for GPUs are tested on any machine. The tests marked `gpu` need a real one."""

import numpy as np
import pytest
import torch
import toys
from torch.testing import assert_close

from rampup import InputError, Recipe
from rampup.engine import hardware
from rampup.engine.torch import objective, settings
from rampup.engine.torch.staging import stage
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.loader.sources import open_source
from rampup.runs.results import Machine
from rampup.world import World

GPU = torch.device("cuda", 0)


@pytest.fixture
def pretend(monkeypatch):
    def gpus(count, capability):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A pretended GPU")
        monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)

    return gpus


def pretended_machine():
    return Machine.model_construct(device="A GPU", gpus=1, precisions=hardware.native_precisions(GPU))


@pytest.mark.parametrize(("capability", "expected"), [((6, 1), "fp32"), ((7, 0), "fp16"), ((9, 0), "bf16")])
def test_auto_picks_the_best_precision_of_each_generation(pretend, capability, expected):
    pretend(1, capability)
    assert hardware.choose_precision("auto", pretended_machine()) == expected


def test_what_the_gpus_cannot_do_is_refused(pretend):
    pretend(2, (7, 0))
    assert hardware.pick_device(World(1, 2, 1)) == torch.device("cuda", 1)
    with pytest.raises(InputError, match="Use fp32, fp16 or auto"):
        hardware.choose_precision("bf16", pretended_machine())
    with pytest.raises(InputError, match="2 can be seen"):
        hardware.pick_device(World(0, 3))


def test_a_task_that_sees_one_gpu_takes_it_whatever_its_local_id(pretend):
    pretend(1, (8, 0))
    assert hardware.pick_device(World(7, 8, 3, launcher="srun")) == torch.device("cuda", 0)
    pretend(4, (8, 0))
    assert hardware.pick_device(World(7, 8, 3, launcher="srun")) == torch.device("cuda", 3)


def tf32_switches():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("precision", "native", "expected"),
    [
        ("fp32", False, (False, True)),  # torch's defaults
        ("fp32", True, (False, False)),
        ("tf32", False, (True, True)),
        ("bf16", False, (True, True)),
    ],
)
def test_tf32_is_switched_only_when_asked_for(pretend, precision, native, expected):
    pretend(1, (8, 0))
    with settings.settings_restored(hardware.CPU):
        settings.apply_settings(Recipe(precision=precision), World(), GPU, native)
        assert tf32_switches() == expected


def test_evaluation_and_the_next_recipe_get_the_users_switches_back(pretend):
    pretend(1, (8, 0))
    with settings.settings_restored(hardware.CPU):
        settings.apply_settings(Recipe(precision="bf16"), World(), GPU)
        with settings.TF32.released():
            assert tf32_switches() == (False, True)
        assert tf32_switches() == (True, True)
        settings.apply_settings(Recipe(), World(), GPU)
        assert tf32_switches() == (False, True)


def test_switches_that_were_set_in_torchs_newer_form_come_back_too(pretend):
    pretend(1, (8, 0))
    with settings.settings_restored(hardware.CPU):
        torch.backends.cudnn.conv.fp32_precision = "ieee"
        settings.apply_settings(Recipe(precision="tf32"), World(), GPU)
        settings.apply_settings(Recipe(), World(), GPU)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert tf32_switches() == (False, True)


@pytest.mark.parametrize("cuda_graphs", [False, True])
def test_the_compiler_captures_graphs_only_if_asked_to(cuda_graphs):
    compiled = objective._compiled(toys.cross_entropy, Recipe(compile=True, cuda_graphs=cuda_graphs), GPU)
    assert compiled.get_compiler_config()["triton.cudagraphs"] == cuda_graphs


def test_graphs_without_the_compiler_trace_the_loss_and_keep_its_value():
    model, batch = toys.network().double(), {name: torch.as_tensor(rows) for name, rows in toys.classes(5, 0).items()}
    torch._dynamo.utils.counters.clear()
    graphed = objective._compiled(toys.cross_entropy, Recipe(cuda_graphs=True), GPU)
    assert_close(graphed(model, batch), toys.cross_entropy(model, batch))
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == 1


@pytest.mark.gpu
def test_overlapped_copies_arrive_whole_and_in_order():
    rows = np.random.default_rng(0).random((4096, 2048), dtype=np.float32)
    feed = Feed(open_source({"x": rows}), World(), 0, shuffle=False)
    sums = [share.data["x"].double().sum(1) for share in stage(feed, Span(0, 0, 4096).cut(64), GPU)]
    assert_close(torch.cat(sums).cpu(), torch.from_numpy(rows).double().sum(1))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"fused": True},
        {"precision": "auto"},
        {"precision": "fp16"},
        {"compile": True},
        {"cuda_graphs": True},
        {"compile": True, "cuda_graphs": True},
        {"cuda_graphs": True, "micro_batch_size": 16},
    ],
)
def test_each_technique_stays_close_to_the_plain_step(train, settings):
    plain, other = (train("mlp", double=False, optimizer="sgd", **each).weights for each in ({}, settings))
    assert_close(other, plain, rtol=0, atol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "settings"), [("mlp", {"form": "tokens"}), ("tables", {"sparse": True})])
def test_two_gpus_agree_with_one(train, name, settings):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_close(train(name, devices=2, **settings).weights, train(name, **settings).weights, rtol=0, atol=1e-9)
