"""One schema for files whose schemas differ harmlessly, with a column for each key of `key=value` folders."""

import glob
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import types

from rampup.buckets import Address, DeniedError, address_of, root_of
from rampup.errors import InputError, unknown
from rampup.loader.arrow import plain_type
from rampup.loader.paths import Found

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_WHOLE_NUMBER = re.compile(rf"0|-?[1-9][0-9]{{0,17}}|{NO_PARTITION}")  # Any of 18 digits fits in an int64.
_CALENDAR_KEY = re.compile(r"(.*_)?(month|week|day|hour|minute|second)", re.IGNORECASE)
_CALENDAR_NUMBER = re.compile(rf"{_WHOLE_NUMBER.pattern}|0[0-9]{{1,2}}")
_SPLIT = re.compile(r"(train(ing)?|val(id(ation)?)?|dev|test(ing)?|eval(uation)?|holdout)(_?(set|data))?", re.I)


def common_schema(
    distinct: Mapping[pa.Schema, Path], columns: Sequence[str] | None, optional: Sequence[str] = ()
) -> pa.Schema:
    """The chosen columns, each in a type that holds every file's. Only `optional` ones may be missing from a file.

    `distinct` holds each schema that occurs, with the first file that has it.
    """
    names = dict.fromkeys(name for schema in distinct for name in schema.names)
    for name in columns or ():
        if name not in names:
            raise unknown("column", name, names)
    chosen = dict.fromkeys(columns or [name for name in names if not _PANDAS_INDEX.fullmatch(name)])
    return pa.schema([(name, _common_type(name, distinct, name in optional)) for name in chosen])


def _common_type(name: str, files: Mapping[pa.Schema, Path], optional: bool) -> pa.DataType:
    kinds = {}
    for schema, path in files.items():
        places = schema.get_all_field_indices(name)
        if len(places) > 1:
            raise InputError(f"{path} has several columns named {name!r}. Leave that name out with columns=.")
        if places:
            kinds[path] = schema.field(name).type
    if not optional and (lacking := [path for path in files.values() if path not in kinds]):
        raise InputError(
            f"Column {name!r} is in {next(iter(kinds))} but not in {lacking[0]}. Leave it out with columns=, or give "
            "its value there with fill_nulls=."
        )
    common = pa.null()
    for path, kind in kinds.items():
        if (widened := _promoted(common, kind)) is None:
            other = next((each for each in kinds if _promoted(kinds[each], kind) is None), next(iter(kinds)))
            raise InputError(
                f"Column {name!r} is {kinds[other]} in {other} but {kind} in {path}. Rewrite one of the two, or leave "
                "the column out with columns=."
            )
        common = widened
    return common


def _promoted(first: pa.DataType, second: pa.DataType) -> pa.DataType | None:
    first, second = plain_type(first), plain_type(second)
    if types.is_timestamp(first) and types.is_timestamp(second) and first.tz and second.tz:
        second = pa.timestamp(second.unit, first.tz)  # Both hold UTC. The zone is only for show.
    try:
        both = [pa.schema([("", first)]), pa.schema([("", second)])]
        common = pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None
    rounds_decimals = _decimals(common) < max(_decimals(first), _decimals(second))
    return None if rounds_decimals else common


def innermost(kind: pa.DataType) -> list[pa.DataType]:
    """The types of the values within a column, in the order in which Parquet stores them."""
    kind = getattr(kind, "storage_type", kind)
    inner = [leaf for number in range(kind.num_fields) for leaf in innermost(kind.field(number).type)]
    return inner or [kind.value_type if types.is_dictionary(kind) else kind]


def _decimals(kind: pa.DataType) -> int:
    return sum(map(types.is_decimal, innermost(kind)))


def partition_texts(file: Found) -> dict[str, str]:
    return dict(map(_key_and_value, _folders(file)))


def partition_values(files: Sequence[Found]) -> list[dict[str, Any]]:
    """For each file, its folders' values as Arrow scalars that lose nothing. `007` is text and `7` a number.

    Their `repr` is part of stored fingerprints. `partition_types` says which type the columns get.
    """
    texts = list(map(partition_texts, files))
    text_keys = {key for each in texts for key, text in each.items() if not _WHOLE_NUMBER.fullmatch(text)}

    def scalar(key: str, text: str) -> pa.Scalar:
        kind = pa.large_string() if key in text_keys else pa.int64()
        return pa.scalar(None if text == NO_PARTITION else text, pa.string()).cast(kind)

    keys = dict.fromkeys(key for each in texts for key in each)
    return [{key: scalar(key, each[key]) for key in keys if key in each} for each in texts]


def partition_types(files: Sequence[Found]) -> dict[str, pa.DataType]:
    """Each key's type, from all the folders of the data set, so that it is the same whichever of them are read."""
    read = {folder for file in files for folder in _folders(file)}
    beside = {match for pattern in set(map(_all_like, read)) for match in _folders_like(pattern)}
    kinds: dict[str, pa.DataType] = {}
    for key, text in map(_key_and_value, read | beside):
        number = _CALENDAR_NUMBER if _CALENDAR_KEY.fullmatch(key) else _WHOLE_NUMBER
        kinds[key] = kinds.get(key, pa.int64()) if number.fullmatch(text) else pa.large_string()
    return kinds


def _folders_like(pattern: str) -> list[Path]:
    if (address := address_of(pattern)) is None:
        return list(map(Path, glob.glob(pattern)))  # noqa: PTH207
    with suppress(DeniedError):
        root = root_of(address)
        return list(root.glob("/".join(address.parts[len(root.parts) :])))
    return []


def _folders(file: Found) -> list[Path]:
    """Those below the root that name a value, from the top down."""
    below_root = file.path.parents[: len(file.path.parts) - len(file.root.parts) - 1]
    return [folder for folder in reversed(below_root) if "=" in folder.name]


def _key_and_value(folder: Path) -> tuple[str, str]:
    key, _, text = folder.name.partition("=")
    try:
        return unquote(key, errors="strict"), unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise InputError(f"The % escapes in the name of {folder} are not UTF-8. Write a plain % as %25.") from None


def _all_like(folder: Path) -> str:
    """A pattern for the folders of the same key: `data/train/year=1/shop=7` gives `data/*/year=*/shop=*/`."""
    key, is_partition, _ = folder.name.partition("=")
    if is_partition:
        return f"{_all_like(folder.parent)}{glob.escape(key)}=*/"
    if _SPLIT.fullmatch(folder.name) and not (isinstance(folder, Address) and len(folder.parts) == 2):
        return f"{_all_like(folder.parent)}*/"
    return f"{glob.escape(str(folder))}/"
