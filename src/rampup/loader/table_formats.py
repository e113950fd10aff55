"""Telling the table formats whose files also hold deleted and replaced rows."""

import glob
import os
import re
from collections.abc import Collection
from pathlib import Path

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
    for path in (*folders, *files):
        for expression, name in _NAMES.items():
            if expression.fullmatch(path.name):
                raise _refusal(path, name)


def _refusal(path: Path, name: str) -> InputError:
    return InputError(
        f"{path} belongs to a table in the {name} format, whose files also hold deleted and replaced rows. Export the "
        f"{name} table as plain Parquet to a folder outside it."
    )
