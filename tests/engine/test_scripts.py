"""What scripts have, against a plain loop: loaders, samplers, streams, a plateau and hooks."""

import itertools
import random
from collections import Counter
from pathlib import Path

import pytest
import script_toys
import torch
from safetensors.torch import load_file
from script_toys import loss, network, rows, workload_of
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing import assert_close
from torch.utils.data import DataLoader, IterableDataset, SubsetRandomSampler, TensorDataset, WeightedRandomSampler

import rampup
from rampup.engine.feeds import open_feeds
from rampup.loader.order import Span
from rampup.world import World


def weights(workload, out, **changes):
    rampup.train(workload, out=out, quiet=True, **changes)
    return load_file(out / "model.safetensors")


def plain_loop(loader, epochs=3, steps=None, after_epoch=lambda model, optimizer: None):
    torch.manual_seed(0)
    optimizer = torch.optim.Adam((model := network()).parameters(), 0.01)
    for _ in range(epochs):
        for batch in itertools.islice(loader, steps):
            optimizer.zero_grad()
            loss(model, batch).backward()
            optimizer.step()
        after_epoch(model, optimizer)
    return model.state_dict()


def seeded():
    return torch.Generator().manual_seed(3)


class InOrder(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return itertools.islice(itertools.cycle(rows(1000)), self.count)


def doubled(batch):
    x, y = torch.utils.data.default_collate(batch)
    return 2 * x, y


LOADERS = {
    "in order": lambda: DataLoader(rows(), 16),
    "drop_last": lambda: DataLoader(rows(), 16, drop_last=True),
    "collator": lambda: DataLoader(rows(), 16, collate_fn=doubled),
    "seeded shuffle": lambda: DataLoader(rows(), 16, shuffle=True, generator=seeded(), drop_last=True),
    "weighted": lambda: DataLoader(rows(), 16, sampler=WeightedRandomSampler(range(100), 150, generator=seeded())),
    "subset": lambda: DataLoader(rows(), 16, sampler=SubsetRandomSampler(range(20, 70), seeded())),
    "stream": lambda: DataLoader(InOrder(45), 16),
    "stream with drop_last": lambda: DataLoader(InOrder(45), 16, drop_last=True),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_a_loader_trains_as_in_a_plain_loop(kind, tmp_path):
    assert_close(weights(workload_of(LOADERS[kind]()), tmp_path), plain_loop(LOADERS[kind]()), rtol=0, atol=1e-12)


def test_an_endless_stream_goes_on_for_any_number_of_steps(tmp_path):
    workload = workload_of(DataLoader(InOrder(None), 16), recipe=rampup.Recipe(lr=0.01, steps=5))
    expected = plain_loop(DataLoader(InOrder(None), 16), epochs=1, steps=12)
    assert_close(weights(workload, tmp_path, steps=12), expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize("kind", ["stream", "weighted", "hooks"])
def test_two_ranks_and_a_resume_give_the_same_weights(kind, train, tmp_path):
    file = str(Path(script_toys.__file__))
    train(file, kind=kind, out=tmp_path / "run", devices=2, max_steps=7 if kind != "hooks" else 21)
    resumed = train(file, kind=kind, out=tmp_path / "run", devices=2)
    assert_close(resumed.weights, train(file, kind=kind).weights, rtol=0, atol=1e-9)


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return index, random.random()


@pytest.mark.parametrize("by_length", [False, True])
def test_a_weighted_sampler_evens_out_a_rare_row_and_each_draw_is_augmented_anew(by_length):
    workload = workload_of(DataLoader(Noisy(), 50, sampler=WeightedRandomSampler([99] + [1] * 99, 1000)))
    feed = open_feeds(workload, World(), 0, workload.recipe.replace(group_by_length=by_length))["train"]
    ((numbers, noise),) = (share.data for share in feed.shares([Span(0, 0, len(feed))]))
    assert 430 < Counter(numbers.tolist())[0] < 570
    assert len(set(noise.tolist())) == 1000


def test_the_rate_falls_on_a_plateau_as_in_a_plain_loop_however_often_it_is_validated(tmp_path):
    contrary = TensorDataset(rows().tensors[0], (rows().tensors[1] + 1) % 3)
    schedulers = []

    def after_epoch(model, optimizer):
        schedulers[:] = schedulers or [ReduceLROnPlateau(optimizer, patience=1)]
        schedulers[0].step(loss(model, contrary.tensors).item())

    steps = []
    workload = workload_of(
        DataLoader(rows(), 20),
        epochs=7,
        valid=contrary,
        evaluate=lambda model, batches: {"accuracy": len(steps)},  # The last weights are then the best.
        after_step=lambda model, moment: steps.append(moment.step),
        schedule=rampup.from_scheduler(lambda optimizer: ReduceLROnPlateau(optimizer, patience=1), lr=0.01, steps=7),
    )
    expected = plain_loop(DataLoader(rows(), 20), 7, after_epoch=after_epoch)
    assert schedulers[0].get_last_lr() == pytest.approx([1e-5])
    assert_close(weights(workload, tmp_path, eval_every=0.5), expected, rtol=0, atol=1e-12)


def test_hooks_are_told_where_the_run_is_and_one_can_end_it(tmp_path):
    seen = []

    def note(model, moment):
        seen.append((moment.step, moment.epoch, moment.batch, moment.ends_epoch, *moment.metrics))
        return moment.epoch == 1

    workload = workload_of(DataLoader(rows(), 50), valid=rows(), before_step=note, after_validation=note)
    assert rampup.train(workload, out=tmp_path, eval_every=0.5, quiet=True)["stopped_by"] == "after_validation"
    assert seen[:3] == [(0, 0, 0, False), (1, 0, 1, True), (2, 0, 1, True, "loss")]
    assert seen[3:] == [(2, 1, 0, False), (3, 1, 1, True), (4, 1, 1, True, "loss")]


class Misstated(InOrder):
    def __len__(self):
        return 20


class OwnChance(torch.utils.data.Sampler):
    def __len__(self):
        return 100

    def __iter__(self):
        return iter(random.Random().sample(range(100), 100))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: workload_of(DataLoader(rows(), batch_sampler=[[0, 1]])), "batch_sampler"),
        (lambda: workload_of(DataLoader(rows(), 8), recipe=rampup.Recipe(batch_size=16)), "batch_size=8"),
        (lambda: workload_of(DataLoader(rows(), 8, collate_fn=doubled), collate=doubled), "Keep one"),
        (lambda: workload_of(DataLoader(rows(), 8, sampler=OwnChance())), "other rows each time"),
        (lambda: workload_of(DataLoader(Misstated(12), 8)), "ended after 12"),
        (lambda: workload_of(DataLoader(Misstated(30), 8)), "went on"),
        (lambda: workload_of(rows(), after_validation=print), "no valid= rows"),
        (lambda: workload_of(rows(), after_step=lambda model, moment: moment.state.update(a=model)), "pickle"),
    ],
)
def test_what_cannot_be_honoured_is_refused(make, message, tmp_path):
    with pytest.raises(rampup.InputError, match=message):
        rampup.train(make(), out=tmp_path, quiet=True)


def test_a_stream_with_a_generator_of_its_own_is_not_shared_between_ranks():
    class Unseeded(IterableDataset):
        def __iter__(self):
            return iter(random.Random().sample(range(100), 100))

    workload = workload_of(Unseeded())
    with pytest.raises(rampup.InputError, match="other rows each time"):
        open_feeds(workload, World(0, 2), 0, workload.recipe)
