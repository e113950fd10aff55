from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from rampup.engine.torch.kernels import CpuKernels, coalesce


@given(st.sampled_from([1, 7, 5000, 3_000_000]), st.sampled_from([(2000,), (50, 30)]), st.sampled_from([None, 0, -1]))
def test_the_sorted_gradient_is_pytorchs(rows, shape, padding_idx):
    torch.manual_seed(0)
    table, ids = torch.nn.Embedding(rows, 1, padding_idx).double(), torch.randint(rows, shape)
    gradients = []
    for kernels in (nullcontext, CpuKernels):
        with kernels():
            found = table(ids).mul_(2).sin() * table(ids)
        gradients.append(torch.autograd.grad(found.sum(), table.weight))
    assert_close(*gradients)


def test_the_faster_look_up_is_really_used():
    with CpuKernels():
        assert torch.nn.Embedding(9, 2)(torch.zeros(2000, dtype=torch.int32)).grad_fn.name() == "_LookupBackward"


def test_coalesce_is_pytorchs():
    torch.manual_seed(0)
    values = torch.randn(5000, 3, dtype=torch.float64)
    gradient = torch.sparse_coo_tensor(torch.randint(900, (1, 5000)), values, (1000, 3), check_invariants=True)
    assert_close(coalesce(gradient), gradient.coalesce())


def test_dropout_drops_its_share_rescales_and_follows_torchs_seed():
    def dropped(seed):
        torch.manual_seed(seed)
        with CpuKernels():
            return F.dropout(torch.ones(999, 1001), 0.2)

    assert dropped(0).unique().tolist() == [0, 1.25]
    assert (dropped(0) == 0).float().mean() == pytest.approx(0.2, abs=0.002)
    assert torch.equal(dropped(0), dropped(0))
    assert not torch.equal(dropped(0), dropped(1))


@pytest.mark.parametrize("reentrant", [True, False])
def test_activation_checkpointing_recomputes_the_same_dropout(reentrant):
    values = torch.ones(10_000, requires_grad=True)
    with CpuKernels():
        found = checkpoint(lambda each: F.dropout(each, 0.5), values, use_reentrant=reentrant)
    found.sum().backward()
    assert torch.equal(values.grad, found.detach())


@given(st.lists(st.integers(1, 4), min_size=24, max_size=30), st.booleans(), st.booleans())
def test_a_packed_lstm_gives_pytorchs_outputs_states_and_gradients(lengths, bidirectional, with_states):
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(3, 5, num_layers=2, bidirectional=bidirectional)
    inputs = torch.randn(4, len(lengths), 3, requires_grad=True)
    states = tuple(torch.randn(2, 4 if bidirectional else 2, len(lengths), 5)) if with_states else None
    found = []
    for kernels in (nullcontext, CpuKernels):
        with kernels():
            packed, last = lstm(torch.nn.utils.rnn.pack_padded_sequence(inputs, lengths, enforce_sorted=False), states)
        values = (packed.data, *last)
        found.append(
            (values, torch.autograd.grad(sum(each.sin().sum() for each in values), [inputs, *lstm.parameters()]))
        )
    assert_close(*found, rtol=1e-4, atol=1e-4)
    assert packed.data.grad_fn.name() == "IndexSelectBackward0"
