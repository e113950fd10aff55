"""Torch's fake process group has this one process be any rank of eight."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.distributed.fake_pg import FakeStore

from rampup.engine.torch import meta_building, slices
from rampup.engine.torch.meta_building import build_on_meta
from rampup.workloads import ncf
from rampup.workloads.language.masked import bert
from rampup.workloads.recommendation.clicks import dlrm


@pytest.fixture(params=[0, 5, 7])
def a_rank_of_eight(request, monkeypatch):
    monkeypatch.setattr(meta_building, "_PIECE", 2**14)
    dist.init_process_group("fake", rank=request.param, world_size=8, store=FakeStore())
    yield
    dist.destroy_process_group()


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9001, 13, padding_idx=6000)
        self.head = nn.Linear(13, 9001)
        self.head.weight = self.table.weight
        self.scaled = nn.Parameter(torch.randn(301, 302) * 0.02)
        self.loaded = nn.Linear(303, 304)
        self.loaded.load_state_dict({"weight": torch.arange(303 * 304.0).view(304, 303), "bias": torch.ones(304)})
        self.layers = nn.TransformerEncoder(nn.TransformerEncoderLayer(256, 2, 512, batch_first=True), 2)
        self.rotation = nn.Linear(305, 305)
        nn.init.orthogonal_(self.rotation.weight)
        self.positions = nn.Buffer(torch.zeros(400, 200))
        self.positions[:, ::2] = torch.rand(100)
        self.last = nn.Linear(3, 3)


MODELS = {
    "awkward": (Awkward, {"rotation.weight"}),
    "in float64": (
        lambda: nn.Sequential(nn.Conv2d(128, 128, 3)).to(torch.float64, memory_format=torch.channels_last),
        set(),
    ),
    "ncf": (lambda: ncf.NeuMF(20_000, 5000, ncf._shape("paper", None, None)), set()),
    "dlrm": (lambda: dlrm(size="tiny").model(), set()),
    "bert": (lambda: bert(size="tiny").model(), set()),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_rank_gets_its_rows_of_the_weights_that_one_device_builds(a_rank_of_eight, name):
    def build():
        torch.manual_seed(1)
        return MODELS[name][0]()

    model, own_rows = build_on_meta(build, nn.Module.parameters)
    whole = build()
    assert_close(list(model.buffers()), list(whole.buffers()))
    for (path, parameter), wanted in zip(model.named_parameters(), whole.parameters(), strict=True):
        is_large = wanted.numel() >= 2**16 and path not in MODELS[name][1]
        assert parameter.is_meta == is_large, path
        rows = slices.own_rows(len(wanted)) if is_large else range(len(wanted))
        assert_close(own_rows.get(parameter, parameter), wanted[rows.start : rows.stop], rtol=0, atol=0, msg=path)


def test_what_will_not_be_sharded_is_built_whole(a_rank_of_eight):
    model, _ = build_on_meta(
        lambda: nn.Sequential(nn.Embedding(9000, 9), nn.Linear(300, 300)), lambda model: [model[0].weight]
    )
    assert [each.is_meta for each in model.parameters()] == [True, False, False]
