"""One schema for files whose schemas differ harmlessly."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa
from pyarrow import types

from rampup.errors import InputError, unknown
from rampup.loader.arrow import plain_type
from rampup.loader.paths import Found

_PANDAS_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__")
NO_PARTITION = "__HIVE_DEFAULT_PARTITION__"  # Hive's name for null
_WHOLE_NUMBER = re.compile(r"0|-?[1-9]\d{0,17}")  # Any of 18 digits fits in an int64.


def common_schema(
    schemas: Mapping[Path, pa.Schema], columns: Sequence[str] | None, optional: Sequence[str] = ()
) -> pa.Schema:
    """The chosen columns, each in a type that holds every file's. Only `optional` ones may be missing from a file."""
    distinct: dict[pa.Schema, Path] = {}
    for path, schema in schemas.items():
        distinct.setdefault(schema.remove_metadata(), path)
    names = list(dict.fromkeys(name for schema in distinct for name in schema.names))
    for name in columns or ():
        if name not in names:
            raise unknown("column", name, names)
    chosen = dict.fromkeys(columns or [name for name in names if not _PANDAS_INDEX.fullmatch(name)])
    return pa.schema([(name, _common_type(name, distinct, name in optional)) for name in chosen])


def _common_type(name: str, files: Mapping[pa.Schema, Path], optional: bool) -> pa.DataType:
    kinds = {}
    for schema, path in files.items():
        if schema.names.count(name) > 1:
            raise InputError(f"{path} has several columns named {name!r}. Leave that name out with columns=.")
        if name in schema.names:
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
        return pa.unify_schemas(both, promote_options="permissive").field(0).type
    except pa.ArrowException:
        return None


def partition_texts(file: Found) -> dict[str, str]:
    pairs = [folder.split("=", 1) for folder in file.path.relative_to(file.root).parts[:-1] if "=" in folder]
    return {unquote(name): unquote(text) for name, text in pairs}


def partition_values(files: Sequence[Found]) -> list[dict[str, Any]]:
    """For each file, the Arrow scalars that its `name=value` folders stand for. `007` is text and `7` a number."""
    texts = [partition_texts(file) for file in files]
    values: list[dict[str, Any]] = [{} for _ in files]
    for name in dict.fromkeys(name for each in texts for name in each):
        given = [each[name] for each in texts if each.get(name, NO_PARTITION) != NO_PARTITION]
        kind = pa.int64() if all(map(_WHOLE_NUMBER.fullmatch, given)) else pa.large_string()
        for each, scalars in zip(texts, values, strict=True):
            if name in each:
                scalars[name] = pa.scalar(None if each[name] == NO_PARTITION else each[name], pa.string()).cast(kind)
    return values
