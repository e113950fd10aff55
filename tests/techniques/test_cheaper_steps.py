"""`resident`, `channels_last` and `group_by_length` in real runs."""

from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import toys
from safetensors.torch import load_file
from torch import nn
from torch.testing import assert_close

import rampup
from rampup.loader.lengths import has_uneven_rows
from rampup.loader.resident import resident_rows
from rampup.loader.sources import Items


def weights(workload, out, **changes):
    rampup.train(workload, out=out, quiet=True, **changes)
    return load_file(out / "model.safetensors")


class Counted(torch.utils.data.Dataset):
    def __init__(self):
        self.columns, self.reads = toys.classes(96, 0), Counter()

    def __len__(self):
        return 96

    def __getitem__(self, index):
        self.reads[index] += 1
        return {name: column[index] for name, column in self.columns.items()}


def test_resident_rows_are_not_read_again_and_give_the_same_weights(tmp_path):
    rows = {resident: Counted() for resident in (False, True)}
    trained = [
        weights(
            rampup.Workload(**vars(toys.mlp()) | {"train": rows[each]}), tmp_path / str(each), resident=each, epochs=30
        )
        for each in rows
    ]
    assert_close(*trained, rtol=0, atol=0)
    assert rows[True].reads.total() < rows[False].reads.total() / 3


def test_augmented_rows_never_stay_resident(tmp_path):
    assert_close(weights(toys.dataset(), tmp_path / "a", resident=True), weights(toys.dataset(), tmp_path / "b"))


class RarelyAugmented(Counted):
    """Only a row that the first check does not sample is random."""

    def __init__(self, draw):
        super().__init__()
        self._draw = draw

    def __getitem__(self, index):
        row = super().__getitem__(index)
        return row | {"x": row["x"] + self._draw()} if index == 2 else row


def test_a_rare_rows_augmentation_is_not_frozen(tmp_path):
    workload = rampup.Workload(**vars(toys.mlp()) | {"train": RarelyAugmented(lambda: np.random.normal())})
    assert_close(weights(workload, tmp_path / "a", resident=True), weights(workload, tmp_path / "b"), rtol=0, atol=0)


def test_a_rare_row_that_draws_from_a_generator_of_its_own_ends_the_keeping():
    kept = resident_rows(Items(RarelyAugmented(np.random.default_rng(0).normal)), 2**30)
    assert kept.take([2, 3, 4, 5])
    assert [kept.take([2, 3, 4, 5]) for _ in range(4)][-1] is None


def test_a_missing_value_is_no_sign_of_augmentation():
    rows = [{"x": torch.tensor([1, torch.nan]), "y": float("nan"), "name": "a"}] * 4
    kept = resident_rows(Items(rows), 2**30)
    assert all(kept.take([0, 1]) for _ in range(3))


def test_channels_last_gives_the_same_weights(tmp_path):
    rng = np.random.default_rng(0)
    workload = rampup.Workload(
        model=lambda: nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(36, 3)).double(),
        train={"x": rng.normal(size=(20, 3, 5, 5)), "y": rng.integers(3, size=20)},
        loss=toys.cross_entropy,
        recipe=rampup.Recipe(optimizer="sgd", lr=0.1, batch_size=8),
    )
    assert_close(weights(workload, tmp_path / "a", channels_last=True), weights(workload, tmp_path / "b"))


def sentences(seen, masked):
    """Rows of 1 to 40 tokens, padded to 40. The loss notes each training batch's rows and width."""
    lengths = np.random.default_rng(0).integers(1, 41, 330)

    def loss(model, batch):
        if model.training:
            seen.append((batch["row"].tolist(), batch["ids"].shape[1]))
        counts = (batch["ids"] > 0).sum(1) if masked else batch["ids"].shape[1]
        return F.softplus(model(batch["ids"]).sum((1, 2)) / counts)

    ids = (np.arange(40) < lengths[:, None]) * (1 + np.arange(40) % 3)
    return rampup.Workload(
        model=lambda: nn.Embedding(4, 2, padding_idx=0),
        train={"ids": ids, "row": np.arange(330)},
        loss=loss,
        recipe=rampup.Recipe(batch_size=8, group_by_length=True),
    )


@pytest.mark.parametrize(("masked", "widths"), [(True, (15, 27)), (False, (40, 40))])
def test_grouping_uses_every_row_once_and_trims_only_padding_that_the_loss_ignores(tmp_path, masked, widths):
    seen = []
    steps = rampup.train(sentences(seen, masked), out=tmp_path, quiet=True)["steps"]
    assert sorted(row for rows, _ in seen[-steps:] for row in rows) == list(range(330))
    assert widths[0] <= np.mean([width for _, width in seen[-steps:]]) <= widths[1]


def test_padding_is_kept_where_only_weights_of_zero_hide_it(tmp_path):
    def model():
        head = nn.Linear(2, 1)
        nn.init.zeros_(head.weight)
        return nn.Sequential(nn.Embedding(4, 2, padding_idx=0), head)

    def loss(model, batch):
        widths.append(batch["ids"].shape[1])
        return F.softplus(model(batch["ids"]).mean((1, 2)))

    widths, changes = [], {"model": model, "loss": loss}
    trained = weights(rampup.Workload(**vars(sentences([], masked=False)) | changes), tmp_path, lr=1e-9)
    assert set(widths[-42:]) == {40}
    assert trained["1.weight"].abs().max() < 1e-6


class DroppedWords(torch.utils.data.Dataset):
    def __init__(self):
        self._own = np.random.default_rng(0)

    def __len__(self):
        return 330

    def __getitem__(self, index):
        return {"ids": (np.arange(40) < self._own.integers(1, 40)).astype(np.int64), "row": index}


def test_rows_whose_lengths_no_other_rank_would_find_are_not_grouped(tmp_path):
    assert not has_uneven_rows(Items(DroppedWords()))
    with pytest.raises(rampup.InputError, match="equally long each time"):
        weights(rampup.Workload(**vars(sentences([], masked=True)) | {"train": DroppedWords()}), tmp_path)
