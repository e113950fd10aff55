"""A DuckDB database that works out of core, in a folder of its own."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from rampup.errors import RunError
from rampup.world import usable_cores

Database = duckdb.DuckDBPyConnection

CELLS_AT_ONCE = 5_000_000  # Their work fits in the memory below.

_GROUP_ROWS = 122_880  # DuckDB's own
_MEMORY_LIMIT = "900MB"
_WIDE, _WIDE_MEMORY_LIMIT = 2500, "2200MB"  # columns, and what 10,000 were measured to need
_MOST_THREADS = 4  # Each needs its share of that memory.


@contextmanager
def database(folder: Path) -> Iterator[Database]:
    """It has no file, since DuckDB cannot open one under every name. What outgrows its memory spills into `folder`."""
    settings: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": _MEMORY_LIMIT,
        "temp_directory": str(folder),
        "threads": min(_MOST_THREADS, usable_cores()),
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(config=settings) as connection:
            connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
            yield connection
    except duckdb.OutOfMemoryException as error:
        raise RunError(
            f"Preparing the table failed: {str(error).splitlines()[0]}. Give it fewer or shorter columns, or free some "
            f"memory and some space in {folder.parent}."
        ) from None
    except (duckdb.IOException, duckdb.FatalException) as error:
        raise RunError(
            f"Preparing the table in {folder.parent} failed: {str(error).splitlines()[0]}. It needs free space of "
            "about four times the unpacked files. RAMPUP_DATA chooses the folder."
        ) from None
    except RuntimeError as error:
        if "interrupted" in str(error):  # DuckDB's word for Ctrl-C
            raise KeyboardInterrupt from None
        raise


def make_room(db: Database, columns: int) -> None:
    """Each thread holds 2,048 values of every column, several times over."""
    if columns > _WIDE:
        db.execute(f"SET threads = 1; SET memory_limit = '{_WIDE_MEMORY_LIMIT}'")


def literal(text: str) -> str:
    """For the places in a query that take no parameter."""
    return "'" + text.replace("'", "''") + "'"


def from_file(function: str, path: Path, arguments: str = "") -> str:
    """A call of one of DuckDB's readers, which would otherwise find patterns and partitions in the path."""
    return f"{function}({literal(glob.escape(str(path)))}, hive_partitioning = false{arguments and ', '}{arguments})"


def copy_to(db: Database, query: str, path: Path, columns: int = 1) -> int:
    """Writes Parquet, and returns the number of rows."""
    group_rows = min(_GROUP_ROWS, CELLS_AT_ONCE // columns)
    ((rows,),) = db.execute(f"COPY ({query}) TO {literal(str(path))} (ROW_GROUP_SIZE {group_rows})").fetchall()
    return int(rows)
