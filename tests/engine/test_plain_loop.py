"""Whatever the model, the loss, the optimizer, the split and the stop, a run ends with the weights of a plain loop."""

import copy
import importlib.util
import itertools
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from marks import slow
from torch.testing import assert_close

import rampup

DRAWN = Path(__file__).with_name("drawn.py")
_spec = importlib.util.spec_from_file_location("drawn", DRAWN)
drawn = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(drawn)

NEED_WHOLE_STEPS = {*drawn.NORMS, "buffers", "extra state"}


def mean_loss(value):
    return value[0].sum() / value[1].sum() if isinstance(value, tuple) else value.mean()


def score(model, rows):
    model.eval()
    with torch.no_grad():
        return drawn.per_row(model, {name: torch.tensor(column) for name, column in rows.items()}).mean().item()


def plain_loop(parts, form, method, count, stop):
    """The best model in training mode, and its test loss. Of rampup it takes only the order of the rows."""
    torch.manual_seed(0)
    model = drawn.network(parts)
    optimizer = drawn.OPTIMIZERS[method][0](model)
    loader = rampup.Loader(drawn.rows(count, 0), 8, to="torch")
    candidates, steps = [], itertools.count(1)
    for _ in range(3):
        for number, batch in enumerate(loader, 1):
            model.train()
            optimizer.zero_grad()
            drawn.advance(model)
            mean_loss(drawn.LOSSES[form](model, batch)).backward()
            optimizer.step()
            if next(steps) == stop or number == len(loader):  # A run also validates where it is stopped.
                candidates.append((score(model, drawn.rows(7, 1)), copy.deepcopy(model)))
    _, best = min(candidates, key=lambda candidate: candidate[0])
    return best.train(), score(copy.deepcopy(best), drawn.rows(5, 2))


def assert_trains_as_a_plain_loop(train, out, parts, form="per row", method="sgd", count=26, stop=None, splits=({},)):
    options = {"out": out, "parts": "+".join(parts), "form": form, "method": method, "count": count}
    if stop:
        train(str(DRAWN), max_steps=stop, **options, **splits[0])
    run = train(str(DRAWN), **options, **splits[-1])
    model, test_loss = plain_loop(parts, form, method, count, stop)
    saved = {name: value for name, value in model.state_dict().items() if isinstance(value, torch.Tensor)}
    plain = {name: value for name, value in saved.items() if value.dtype != torch.complex128}
    assert_close(run.weights, plain, rtol=0, atol=1e-9)
    assert run["metrics"]["test"]["loss"] == pytest.approx(test_loss, abs=1e-9)


@st.composite
def experiments(draw):
    parts = draw(st.lists(st.sampled_from(sorted(drawn.PARTS)), min_size=1, max_size=4, unique=True))
    micro_batch_sizes = [None] if NEED_WHOLE_STEPS & set(parts) else [None, 3]
    split = st.fixed_dictionaries(
        {"devices": st.sampled_from([2, 1]), "micro_batch_size": st.sampled_from(micro_batch_sizes)}
    )
    return {
        "parts": parts,
        "form": draw(st.sampled_from(sorted(drawn.LOSSES))),
        "method": draw(st.sampled_from(sorted(drawn.OPTIMIZERS))),
        "count": draw(st.sampled_from([24, 27] if drawn.NORMS.keys() & set(parts) else [24, 25, 27])),
        "stop": draw(st.none() | st.integers(1, 8)),
        "splits": (draw(split), draw(split)),
    }


def drawing(examples):
    """Each example is a run or two in real processes, so a failure is not shrunk."""
    return settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


@drawing(10)
@given(experiments())
def test_drawn_experiments_end_with_the_weights_of_a_plain_loop(train, tmp_path_factory, experiment):
    assert_trains_as_a_plain_loop(train, tmp_path_factory.mktemp("drawn") / "run", **experiment)


@pytest.mark.slow
@drawing(150)
@given(experiments())
def test_many_more_drawn_experiments_do_too(train, tmp_path_factory, experiment):
    assert_trains_as_a_plain_loop(train, tmp_path_factory.mktemp("drawn") / "run", **experiment)


@pytest.mark.parametrize(
    ("parts", "count"),
    [(sorted(drawn.NORMS), 27), (sorted(drawn.PARTS.keys() - drawn.NORMS.keys()), 25)],
    ids=["batch norms", "other parts"],
)
def test_all_parts_train_on_two_ranks_and_across_a_resume(train, tmp_path, parts, count):
    assert_trains_as_a_plain_loop(train, tmp_path / "run", parts, "mean", count=count, stop=5, splits=({"devices": 2},))


@pytest.mark.parametrize(
    "split",
    [
        {"devices": 4},
        {"devices": 2, "strategy": "fsdp"},
        slow({"devices": 2, "compile": True}),
    ],
)
def test_batch_norm_sees_the_whole_batch_beside_filler_shards_and_compiled_code(train, tmp_path, split):
    parts = ["batch norm", "recomputed norm"]
    assert_trains_as_a_plain_loop(train, tmp_path / "run", parts, count=27, splits=(split,))
