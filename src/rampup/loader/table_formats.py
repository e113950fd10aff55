"""Telling the table formats whose files also hold deleted and replaced rows."""

import glob
import os
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from rampup.buckets import Address, DeniedError, in_parallel, listing, matches
from rampup.errors import InputError

# What each format keeps in its table's folder, by its specification.
_LOGS = {
    "_delta_log": "Delta Lake",
    ".hoodie": "Hudi",
    ".hoodie_partition_metadata": "Hudi",
    "metadata/v[0-9]*.metadata.json*": "Iceberg",
    "metadata/[0-9]*-*.metadata.json*": "Iceberg",
    "metadata/snap-*.avro": "Iceberg",
    "schema/schema-0": "Paimon",
    "snapshot/snapshot-[0-9]": "Paimon",
    "snapshot/LATEST": "Paimon",
}
# Formats that keep their log in a database, by what they call their files or folders.
_NAMES = {
    re.compile(r"ducklake-[0-9a-f-]{36}(-delete)?\.parquet|.+\.ducklake\.files"): "DuckLake",
    re.compile(r"(base|(delete_)?delta_\d{7,})_0\d{6}(_\d{4})?(_v\d+)?|_orc_acid_version"): "Hive ACID",
}


def refuse_tables(files: Collection[Path]) -> None:
    """Raises `InputError` if any of the files lies within such a table, at any depth."""
    parents = {file.parent for file in files}
    parents = {Path(spelt(parent)) for parent in parents for spelt in (os.path.abspath, os.path.realpath)}
    folders = sorted({folder for parent in parents for folder in (parent, *parent.parents)})
    for folder in folders:
        for pattern, name in _LOGS.items():
            if glob.glob(pattern, root_dir=folder):  # noqa: PTH207
                raise _refusal(folder, name)
    _refuse_by_name([*folders, *files])


def refuse_tables_in_a_bucket(root: Address, objects: Collection[Address]) -> None:
    """The logs may lie among the objects, or in a folder above them."""

    def listed(folder: Address) -> list[Address]:
        with suppress(DeniedError):  # Rights often end at the data's own folder.
            return [each.address for each in listing(folder, recursive=False, folders=True)]
        return []

    logs = {folder / Path(pattern).parts[0] for folder in (root, *root.parents[:-2]) for pattern in _LOGS}
    above = [entry for entries in in_parallel(listed, logs) for entry in entries]
    paths = {path for entry in (*objects, *above) for path in (entry, *entry.parents[:-2])}
    for pattern, name in _LOGS.items():
        parts = Path(pattern).parts
        for path in paths:
            if matches(path.parts[-len(parts) :], parts):
                raise _refusal(path.parents[len(parts) - 1], name)
    _refuse_by_name(sorted(paths))


def _refuse_by_name(paths: Collection[Path]) -> None:
    for path in paths:
        for expression, name in _NAMES.items():
            if expression.fullmatch(path.name):
                raise _refusal(path, name)


def _refusal(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} belongs to a table in the {name} format, whose files also hold deleted and replaced rows. Export the "
        f"{name} table as plain Parquet to a folder outside it."
    )
