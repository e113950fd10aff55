"""Which files and rows are for training, validation and test."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.loader.randomness import hashes, key

Thing = TypeVar("Thing")

SPLITS = {"train": "train(ing)?", "valid": "val(id(ation)?)?|dev|eval", "test": "test(ing|s)?|t10k"}

_SPLIT = "|".join(f"(?P<{split}>{pattern})" for split, pattern in SPLITS.items())
_FILLER = "(?:set|subset|split|data|dataset|images|files)"
_OWN_NAME = re.compile(rf"{_FILLER}?[\W\d_]*(?:{_SPLIT})(?:[\W_]?{_FILLER})?[\W\d_]*")
_MENTION = re.compile(rf"(?<![^\W_])(?:{_SPLIT}){_FILLER}?\d*(?![^\W_])")  # as a word of a longer name
_CAMEL_HUMP = re.compile(r"(?<=[a-z])(?=[A-Z])")
_HELD_SHARE, _MOST_HELD = 10, 5000


class Part(NamedTuple):
    split: str  # that the rows are of in the user's files
    rows: NDArray[np.int64]


def split_named(name: str) -> str | None:
    """The split whose own name this is, as are `Train`, `val2017`, `test_set` and `split=test`, but not `test_tube`."""
    return match.lastgroup if (match := _OWN_NAME.fullmatch(name.lower())) else None


def split_folder(path: str) -> str | None:
    """The split of the outermost folder that has a split's own name. A folder's path ends with a slash."""
    return next(filter(None, map(split_named, path.split("/")[:-1])), None)


def split_of(path: str) -> str | None:
    """A split's folder decides. Outside one, the names on the path must mention one split and no other."""
    mentioned = _mentioned(path)
    return split_folder(path) or (mentioned.pop() if len(mentioned) == 1 else None)


def _mentioned(path: str) -> set[str | None]:
    """A folder such as `train_test` holds several splits and so tells nothing. Nor does a partition's key."""
    names = [name.rpartition("=")[2] for name in _CAMEL_HUMP.sub("_", path).lower().split("/")]
    *folders, file = [{match.lastgroup for match in _MENTION.finditer(name)} for name in names]
    return file.union(*(folder for folder in folders if len(folder) == 1))


def by_split(things: Iterable[Thing], name: Callable[[Thing], str]) -> dict[str, list[Thing]]:
    """Sorts things by their paths from the data's folder. If none is named for a split, all are for training."""
    things = list(things)
    paths = list(map(name, things))
    # The words that all paths start with, such as ab_test/, tell none from another.
    shared = re.sub(r"[A-Z]?[^\W_A-Z]*$", "", commonprefix(paths))  # noqa: RUF071
    splits = [split_folder(path) or split_of(path.removeprefix(shared)) for path in paths]
    if not any(splits):
        splits = [split_of(path) if _mentioned(path) else "train" for path in paths]
    absent = SPLITS.keys() - splits
    found: dict[str, list[Thing]] = {}
    for thing, path, split in zip(things, paths, splits, strict=True):
        own_names = {split_named(part.partition(".")[0]) for part in path.split("/")}
        if split is None or (split == "train" and own_names & absent):  # as train/test.csv, with no other test
            raise InputError(
                f"Is {thing} for training, validation or test? Put it in that split's folder (train, valid or test) "
                "under a name that says nothing else, or move it away."
            )
        found.setdefault(split, []).append(thing)
    return found


def files_by_split(files: Sequence[Thing], name: Callable[[Thing], str]) -> dict[str, list[Thing]]:
    """As `by_split`, but a lone file is all the data whatever its own name, unless it lies in a split's folder."""
    return by_split(files, name) if len(files) > 1 else {split_folder(name(files[0])) or "train": list(files)}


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
