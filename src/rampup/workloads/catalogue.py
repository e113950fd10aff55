"""What the standard models have in common."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from rampup.digests import digest
from rampup.errors import InputError
from rampup.recipe import Recipe

Batch = dict[str, Any]
Size = Literal["published", "tiny"]

_SYNTHETIC_ROWS, _TINY_BATCHES = 16_384, 4  # Guesses: enough to time a model, and to try one.


def synthetic_rows(data: object, rows: int | None, size: str, recipe: Recipe) -> int:
    if data is not None and rows:
        raise InputError("rows is the size of the synthetic data. Leave it out with --data.")
    usual = _TINY_BATCHES * recipe.batch_size if size == "tiny" else max(_SYNTHETIC_ROWS, 256 * recipe.batch_size)
    return rows or usual


def on_data(label: str, splits: Mapping[str, Any], prototype: Recipe) -> dict[str, Any]:
    """The members of a `Workload` that follow from its data."""
    fast = prototype.replace(precision="auto", fused=True, resident=True)
    return {**splits, "data_label": label, "recipe": prototype, "fast": fast}


def on_synthetic(what: str, train: Any, recipe: Recipe) -> dict[str, Any]:
    """Random rows have nothing to learn, so there is one epoch and no score."""
    count = len(next(iter(train.values())) if isinstance(train, dict) else train)
    if isinstance(train, Decoded):
        train = replace(train, draws_nothing=True)
    label = f"synthetic {what}, {count:,} rows, for speed only"
    return on_data(label, {"train": train}, recipe.replace(epochs=1, workers=0))


@dataclass(frozen=True)
class Decoded:
    """A map-style source that reads some of a set's rows, each when it is asked for."""

    read: Callable[[int], Any]
    rows: Any
    identity: Sequence[object] = ()  # What a trained model depends on, such as the classes
    draws_nothing: bool = False  # from a global generator, so that a thread may read it ahead

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, number: int) -> Any:
        return self.read(int(self.rows[number]))

    def fingerprint(self) -> str:
        return digest(self.identity)
