"""The CPU stands in for the device, since the same operations of torch's run there."""

import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from pretended_gpu import context
from torch.testing import assert_close
from torch.utils.data import Subset, TensorDataset

from rampup.engine import hardware
from rampup.engine.torch.backend import TorchBackend
from rampup.loader.batch import as_tensor, to_batch
from rampup.loader.device.order import DeviceCipher
from rampup.loader.device.randomness import DeviceRandom
from rampup.loader.device.rows import DeviceRows, can_be_on_device
from rampup.loader.feed import Feed
from rampup.loader.order import Cipher, OwnRows, Span, rows_at
from rampup.loader.randomness import RowRandom
from rampup.loader.sources import open_source
from rampup.workloads import ncf
from rampup.workloads.recommendation.clicks import dlrm
from rampup.world import World

CPU = torch.device("cpu")


@settings(max_examples=15)
@given(count=st.integers(2**16 + 1, 2**18), seed=st.integers(0, 2**63), epoch=st.integers(0, 9))
def test_a_whole_epoch_has_the_hosts_order(count, seed, epoch):
    found = DeviceCipher(Cipher(count, seed, epoch), CPU).rows(Span(epoch, 0, count).cut(50_000))
    assert np.array_equal(found, rows_at(Span(epoch, 0, count), count, seed))


@given(count=st.integers(2**16 + 1, 2**40), start=st.integers(0, 2**16 - 500))
def test_so_have_parts_of_a_huge_one(count, start):
    spans = [Span(0, start, start + 500), Span(0, count - 7, count)]
    wanted = np.concatenate([rows_at(span, count, 1) for span in spans])
    assert np.array_equal(DeviceCipher(Cipher(count, 1, 0), CPU).rows(spans), wanted)


@given(batch=st.integers(1, 9000), size=st.integers(2, 9), rank=st.integers(0, 8))
def test_a_rank_on_the_host_computes_only_its_own_rows(batch, size, rank):
    count, world = 70_001, World(rank % size, size)
    own, spans = OwnRows(count, 5), Span(3, 0, count).cut(batch)
    for span in spans[:20] + spans[-3:]:
        assert np.array_equal(own.of(span, world), rows_at(span.share(world), count, 5))


@given(key=st.integers(0, 2**64 - 1), high=st.integers(1, 2**61))
def test_draws_are_the_hosts(key, high):
    def draws(rng):
        return rng.integers(-3, high), rng.random((50, 3)), rng.uniform(-1, 2), rng[2:9].integers(7), rng.normal(1, 2)

    rows = np.arange(50) * 2**33
    assert_close(
        draws(DeviceRandom(torch.from_numpy(rows), key)), tuple(map(torch.from_numpy, draws(RowRandom(rows, key))))
    )


def assert_same_shares(feed, device_transform, spans):
    assert can_be_on_device(feed, device_transform)
    found = DeviceRows(feed, device_transform, CPU).shares(feed, spans)
    for here, there in zip(found, feed.shares(spans), strict=True):
        wanted = to_batch(there, as_tensor)
        assert_close((here.data, here.data.index, here.data.mask), (wanted, wanted.index, wanted.mask), rtol=0, atol=0)
        assert here.real == there.real


@pytest.mark.parametrize("world", [World(), World(2, 3)])
@pytest.mark.parametrize("built", [ncf.workload, lambda: dlrm(size="tiny", rows=70_000)])
def test_the_recommenders_samples_are_the_hosts(built, world):
    workload = built()
    feed = Feed(open_source(workload.train), world, 3, True, transform=workload.transform)
    spans = [*Span(0, 0, len(feed)).cut(len(feed) // 7), Span(1, 5, 7)]
    assert_same_shares(feed, workload.device_transform, spans)


@pytest.mark.parametrize(
    "source", [{"x": np.arange(90.0).reshape(30, 3)}, Subset(TensorDataset(torch.arange(60)), range(0, 60, 2))]
)
def test_stored_rows_are_the_hosts(source):
    assert_same_shares(Feed(open_source(source), World(1, 2), 3, True), None, Span(0, 0, 29).cut(7))


def test_rows_that_need_the_host_stay_there():
    feed = Feed(open_source({"x": np.arange(9)}), World(), 0, True)
    assert not can_be_on_device(dataclasses.replace(feed, transform=lambda batch, rng, training: batch), None)
    assert not can_be_on_device(dataclasses.replace(feed, source=open_source({"x": ["a", "b"]})), None)


def test_a_transform_that_differs_on_the_device_is_dropped_and_named(monkeypatch, tmp_path):
    def wrong(device):
        return lambda *given: (batch := right(device)(*given)) | {"item": batch["item"].flip(0)}

    monkeypatch.setattr(hardware, "has_a_queue", lambda device: True)
    right = (workload := ncf.workload()).device_transform
    run = context(dataclasses.replace(workload, device_transform=wrong), tmp_path, resident=True)
    backend, feed, spans = TorchBackend(run), run.feeds["train"], [Span(0, 0, 99)]
    assert np.array_equal(next(backend.stage(feed, spans)).data["item"], next(feed.shares(spans)).data["item"])
    assert "differ from the host's" in backend.describe().dropped["resident"]


def test_a_dataset_that_draws_nothing_may_be_read_by_a_thread():
    class Rows(list):
        draws_nothing = True

    feeds = [Feed(open_source(kind([(1,), (2,)])), World(), 0, True) for kind in (Rows, type("Unknown", (list,), {}))]
    assert [feed.uses_global_generators for feed in feeds] == [False, True]
