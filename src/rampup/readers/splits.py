"""Which files and rows are for training, validation and test."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.randomness import hashes, key

Thing = TypeVar("Thing")

SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev|eval", "test": "test(ing)?|t10k"}

_HELD_SHARE, _MOST_HELD = 10, 5000


class Part(NamedTuple):
    split: str  # that the rows are of in the user's files
    rows: NDArray[np.int64]


def split_of(path: str) -> str | None:
    """The last part that names a split decides, so `train_test/test.txt` is for the test."""
    return next(filter(None, map(_split_named, reversed(path.split("/")))), None)


def _split_named(name: str) -> str | None:
    words = re.split(r"[\W_]+", name.lower())
    named = (
        split
        for split, pattern in SPLITS.items()
        if any(re.fullmatch(rf"({pattern})(set|data|images)?\d*", w) for w in words)
    )
    return next(named, None)


def by_split(things: Iterable[Thing], name: Callable[[Thing], str]) -> dict[str, list[Thing]]:
    """If none is named for a split, all are for training."""
    found: dict[str | None, list[Thing]] = {}
    for thing in things:
        found.setdefault(split_of(name(thing)), []).append(thing)
    if None in found and len(found) > 1:
        raise InputError(
            f"Is {found[None][0]} for training, validation or test? Put that in its name, or move it away."
        )
    return {split or "train": each for split, each in found.items()}


def to_hold_out(given: Collection[str], where: Any) -> list[str]:
    """The splits that have to be taken from the training rows."""
    if "train" not in given:
        raise InputError(f"{where} has data for {' and '.join(given)}, but none named for training. Check the path.")
    return [] if "valid" in given else [split for split in ("valid", "test") if split not in given]


def too_few_rows(counts: Mapping[str, int], where: Any) -> InputError:
    have = ", ".join(f"{rows:,} for {split}" for split, rows in counts.items())
    return InputError(f"{where} has too few rows to train on and to hold out: {have}. Give it more.")


def with_held_out(counts: Mapping[str, int], where: Any, in_order: bool = False) -> dict[str, Part]:
    """Without validation rows, a tenth of the training rows become such, and without test rows either, another tenth.

    They are the last if `in_order`, and otherwise drawn the same way in every run.
    """
    lacking, count = to_hold_out(counts, where), counts["train"]
    if count <= len(lacking) or not all(counts.values()):
        raise too_few_rows(counts, where)
    order = np.arange(count) if in_order else hashes(np.arange(count), key("held out")).argsort()
    size = max(1, min(_MOST_HELD, count // _HELD_SHARE))
    cuts = [count - size * number for number in range(len(lacking), 0, -1)]
    parts = {split: Part(split, np.arange(rows)) for split, rows in counts.items()}
    parts |= {
        split: Part("train", np.sort(rows))
        for split, rows in zip(["train", *lacking], np.split(order, cuts), strict=True)
    }
    return {split: parts[split] for split in SPLITS if split in parts}


def sizes_text(parts: Mapping[str, Part]) -> str:
    return ", ".join(f"{len(part.rows):,} {split}" for split, part in parts.items())
