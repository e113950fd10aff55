"""The choices for GPUs are tested on any machine. The tests marked `gpu` need a real one."""

from contextlib import closing, contextmanager
from itertools import islice
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import toys
from pretended_gpu import context
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

import rampup
from rampup import InputError, Recipe
from rampup.engine import execute, gpu_start, hardware
from rampup.engine.tasks import probe
from rampup.engine.torch import settings, step_graph
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.cuda_autocast import safe_autocast
from rampup.engine.torch.data_parallel import move_plain_tensors, require_registered
from rampup.engine.torch.seeding import Seeder
from rampup.engine.torch.staging import stage
from rampup.engine.training.loop import take_steps
from rampup.faults.exceptions import is_out_of_memory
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


@contextmanager
def under_cudas_autocast(dtype):
    """With tensors that only pretend to be on a GPU."""
    with FakeTensorMode(), safe_autocast(GPU), torch.no_grad(), torch.backends.cudnn.flags(enabled=False):
        torch.set_autocast_dtype("cuda", dtype)
        torch.set_autocast_enabled("cuda", True)
        try:
            yield
        finally:
            torch.set_autocast_enabled("cuda", False)
            torch.set_autocast_dtype("cuda", torch.float16)


def test_binary_cross_entropy_works_under_autocast():
    with under_cudas_autocast(torch.float16):
        chances = (torch.empty(4, 4, device=GPU) @ torch.empty(4, 4, device=GPU)).sigmoid()
        assert torch.nn.BCELoss()(chances, torch.empty(4, 4, device=GPU)).dtype == torch.float32


@pytest.mark.parametrize(("precision", "wanted"), [(torch.bfloat16, torch.float32), (torch.float16, torch.float16)])
def test_a_recurrent_layer_runs_in_fp16_only_with_a_loss_scale(precision, wanted):
    with under_cudas_autocast(precision):
        weights = [torch.empty(4, 4, device=GPU) for _ in range(2)]
        inputs, state = (torch.empty(count, 2, 4, device=GPU, dtype=precision) for count in (3, 1))
        assert torch.rnn_tanh(inputs, state, weights, False, 1, 0.0, False, False, False)[0].dtype == wanted


def test_each_gpu_gets_its_own_seeds_and_keeps_cudnns_dropout_state(monkeypatch):
    generators = [Mock(**{"initial_seed.return_value": 0}) for _ in range(2)]
    monkeypatch.setattr(torch.cuda, "default_generators", generators)
    seeder = Seeder([GPU, torch.device("cuda", 1)], rank=0)
    for step in range(3):
        seeder.seed("step", step)
    seeds = {call.args for each in generators for call in each.graphsafe_get_state().manual_seed.call_args_list}
    assert len(seeds) == 6
    assert [each.manual_seed.call_count for each in generators] == [1, 1]


def test_a_replica_takes_its_plain_tensors_along():
    with FakeTensorMode():
        (module := torch.nn.Module()).masks = [torch.empty(2, device=GPU), torch.empty(2)]
        move_plain_tensors(module, torch.device("cuda", 1))
    assert [str(each.device) for each in module.masks] == ["cuda:1", "cpu"]


def test_a_part_that_replicas_would_miss_is_refused():
    (model := torch.nn.Sequential(torch.nn.Module()))[0].teachers = (torch.nn.Linear(1, 1),)
    with pytest.raises(InputError, match=r"cannot copy 0\.teachers"):
        require_registered(model)


def test_the_gpu_is_started_before_the_workload_loads_and_so_off_the_clock(monkeypatch, tmp_path):
    events, load = [], execute.load_workload
    monkeypatch.setattr(gpu_start, "start", lambda device: events.append("start"))
    monkeypatch.setattr(execute, "load_workload", lambda *given: events.append("load") or load(*given))
    rampup.train(toys.mlp(), out=tmp_path, max_steps=1, quiet=True)
    assert events == ["start", "load"]


def test_a_variant_that_breaks_the_gpu_ends_the_probe(monkeypatch, tmp_path):
    run = context(toys.hungry(limit=20), tmp_path)
    assert next(probe.measurements(run, [{"batch_size": 32}], False)).status == "out_of_memory"
    monkeypatch.setattr(probe, "is_broken", lambda device: True)
    with pytest.raises(RuntimeError):
        next(probe.measurements(run, [{"batch_size": 32}], False))


def test_a_librarys_failure_to_allocate_is_out_of_memory():
    assert is_out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("workload", "settings"),
    [
        (lambda: toys.mlp(form="tokens", double=False), {"precision": "fp16", "clip_norm": 1}),
        (lambda: toys.looked_up(plain=True), {"sparse": True, "resident": True}),
    ],
)
def test_a_real_step_never_waits(tmp_path, workload, settings):
    run = context(workload(), tmp_path, **settings)
    with closing(take_steps(run, TorchBackend(run))) as steps:
        next(steps)
        with step_graph._refusing_waits():
            assert len(list(islice(steps, 3))) == 3


@pytest.mark.gpu
def test_ncfs_fast_paths_all_hold(train):
    fast = train("=ncf", epochs=1, batch_size=4096, resident=True, cuda_graphs=True, dropout=0.2)
    assert not [warning for warning in fast["warnings"] if "dropped" in warning]
    assert_close(fast.weights, train("=ncf", epochs=1, batch_size=4096, dropout=0.2).weights, rtol=0, atol=0.01)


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
    plain, other = (train("mlp", double=False, optimizer="sgd", **each) for each in ({}, settings))
    assert not [warning for warning in other["warnings"] if "dropped" in warning]
    assert_close(other.weights, plain.weights, rtol=0, atol=0.01)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mlp", {"form": "tokens"}),
        ("tables", {"sparse": True}),
        ("looked_up", {"shard_tables": True}),
        ("mlp", {"cuda_graphs": True, "optimizer": "lamb"}),
    ],
)
def test_two_gpus_agree_with_one(train, name, settings):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    assert_close(train(name, devices=2, **settings).weights, train(name, **settings).weights, rtol=0, atol=1e-9)
