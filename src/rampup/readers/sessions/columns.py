"""Which list columns of the day folders hold the items and the side features."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError, unknown
from rampup.loader.arrow import from_arrow, is_list
from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.ragged import Ragged
from rampup.readers.logs.roles import USUAL_FEATURES, LogOptions
from rampup.readers.sessions.schema import Feature

_AFFIXES = re.compile(r"^sess|(list|seq|trim)+$")
_ITEM = r"(item|product|article|movie|track|sku|p|a)(id)?s?"


class Clicks(NamedTuple):
    """Sessions without their padding, cut to their latest clicks. All columns share the offsets."""

    offsets: NDArray[Any]
    columns: dict[str, NDArray[Any]]


@dataclass(frozen=True)
class SessionColumns:
    items: str
    categorical: Sequence[str]
    continuous: Sequence[str]
    unused: Sequence[str]
    largest_ids: Mapping[str, int]  # as far as a schema gives them

    @property
    def names(self) -> list[str]:
        return [self.items, *self.categorical, *self.continuous]

    def clicks(self, batch: Mapping[str, Any], max_length: int) -> Clicks:
        """Item 0 is padding, and so is a null."""
        lists = {name: _ragged(column) for name, column in batch.items()}
        items = lists[self.items]
        for name, column in lists.items():
            if not np.array_equal(column.offsets, items.offsets):
                raise InputError(f"Column {name!r} does not have one value for each of {self.items!r}. Leave it out.")
        real = np.flatnonzero(items.values)
        kept = Ragged(real, real.searchsorted(items.offsets)).truncated(max_length, keep="last")
        return Clicks(kept.offsets, {name: column.values[kept.values] for name, column in lists.items()})

    def read(self, path: Path, max_length: int, names: Sequence[str] = ()) -> Iterator[Clicks]:
        """A file in parts, checked against the schema. By default all columns are read."""
        if not ParquetFiles([path], allow_empty=True).rows:
            return
        try:
            for table in ParquetFiles([path], names or self.names).tables():
                batch = from_arrow(table, {})
                for name in self.largest_ids.keys() & batch.keys():
                    _require_within(name, _ragged(batch[name]).values, self.largest_ids[name])
                yield self.clicks(batch, max_length)
        except InputError as error:
            raise InputError(str(error) if str(path) in str(error) else f"{path}: {error}") from None


def _ragged(column: Any) -> Ragged:
    """Lists of a fixed size arrive as a matrix."""
    if isinstance(column, Ragged):
        return Ragged(np.ma.filled(column.values, 0), column.offsets)
    return Ragged(np.ma.filled(column, 0).ravel(), np.arange(len(column) + 1) * column.shape[1])


def _require_within(name: str, ids: NDArray[Any], largest: int) -> None:
    if len(outside := ids[(ids < 0) | (ids > largest)]):
        raise InputError(
            f"Column {name!r} has the id {outside[0]}, and the schema allows 0 to {largest}. Were they made together? "
            "Correct the schema, or go without by --set schema=none."
        )


def choose_columns(stored: pa.Schema, features: Sequence[Feature], options: LogOptions, where: str) -> SessionColumns:
    """Chooses by the options, or else by the schema's tags, or without a schema by the columns' usual names."""
    lists = {field.name: field.type.value_type for field in stored if _holds_numbers(field.type)}
    whole = [name for name, kind in lists.items() if pa.types.is_integer(kind)]
    for feature in features:
        if feature.is_item and feature.name not in stored.names:
            raise InputError(f"The schema's item column {feature.name!r} is not in {where}. Try --set schema=none.")
    items = options.item_column or _item_column(stored, whole, features, where)

    def side_features(kind: str, candidates: list[str]) -> list[str]:
        if (given := options.features(kind)) is not None:
            return [_among(name, candidates, f"{kind} list column") for name in given if name != items]
        return [name for name in _usual_features(kind, candidates, features) if name != items]

    categorical = side_features("categorical", whole)
    continuous = side_features("continuous", [name for name in lists if name not in categorical])
    ids = [_among(items, whole, "item_column"), *categorical]
    largest = {each.name: each.largest for each in features if each.name in ids and each.largest}
    return SessionColumns(ids[0], categorical, continuous, sorted(lists.keys() - {*ids, *continuous}), largest)


def _item_column(stored: pa.Schema, whole: list[str], features: Sequence[Feature], where: str) -> str:
    """Finds the one list of whole numbers that is tagged or named as the items, or is named as nothing else."""
    tagged = [each.name for each in features if each.is_item and each.name in whole]
    named = [name for name in _named(_ITEM, stored.names) if pa.types.is_nested(stored.field(name).type)]
    if named and not tagged and set(named).isdisjoint(whole):
        raise InputError(f"{where}: the items in {named[0]!r} are not whole numbers. Encode them, or give the raw log.")
    side_features = _named("|".join(USUAL_FEATURES.values()), whole)
    candidates = tagged or _named(_ITEM, whole) or [name for name in whole if name not in side_features]
    if len(candidates) != 1:
        raise InputError(
            f"{where}: which column holds each session's items? Lists of whole numbers are in: "
            f"{', '.join(map(repr, whole)) or 'none'}. Say it with --set item_column=NAME."
        )
    return candidates[0]


def _usual_features(kind: str, candidates: list[str], features: Sequence[Feature]) -> list[str]:
    if not features:
        return _named(USUAL_FEATURES[kind], candidates)
    return [each.name for each in features if kind in each.tags and each.name in candidates]


def _holds_numbers(kind: pa.DataType) -> bool:
    listed = is_list(kind) or pa.types.is_fixed_size_list(kind)
    return bool(listed and (pa.types.is_integer(kind.value_type) or pa.types.is_floating(kind.value_type)))


def _named(pattern: str, names: Sequence[str]) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, _AFFIXES.sub("", re.sub(r"[\W_]", "", name.lower())))]


def _among(name: str, names: Sequence[str], what: str) -> str:
    for each in (name, f"{name}-list"):
        if each in names:
            return each
    raise unknown(what, name, names)
