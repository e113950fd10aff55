"""A DuckDB database that works out of core, in a folder of its own."""

import glob
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import duckdb

from rampup.errors import RunError
from rampup.world import usable_cores

Database = duckdb.DuckDBPyConnection

_GROUP_ROWS = 122_880
_MEMORY_LIMIT = "900MB"
_MOST_THREADS = 4  # Each needs its share of that memory.


@contextmanager
def database(folder: Path) -> Iterator[Database]:
    settings: dict[str, str | bool | int | float | list[str]] = {
        "memory_limit": _MEMORY_LIMIT,
        "threads": min(_MOST_THREADS, usable_cores()),
        "autoinstall_known_extensions": False,
    }
    try:
        with duckdb.connect(folder / "work.duckdb", config=settings) as connection:
            connection.execute(
                "SET TimeZone = 'UTC'; SET enable_progress_bar = false; SET force_compression = 'uncompressed'"
            )
            yield connection
    except (duckdb.IOException, duckdb.OutOfMemoryException, duckdb.FatalException) as error:
        raise RunError(
            f"Preparing the log in {folder.parent} failed: {str(error).splitlines()[0]}. It needs free space of about "
            "four times the unpacked log. RAMPUP_DATA chooses the folder."
        ) from None
    except RuntimeError as error:
        if "interrupted" in str(error):  # DuckDB's word for Ctrl-C
            raise KeyboardInterrupt from None
        raise


def literal(text: str) -> str:
    """For the places in a query that take no parameter."""
    return "'" + text.replace("'", "''") + "'"


def may_mark_thousands(text: str) -> str:
    """A condition: the commas in this column's value stand between groups of three digits, as in 1,299."""
    return rf"regexp_full_match({text}, '-?[1-9]\d{{0,2}}(,\d{{3}})+(\.\d*)?')"


def file_literal(path: Path) -> str:
    return literal(glob.escape(str(path)))


def copy_to(db: Database, query: str, path: Path) -> int:
    """Writes Parquet, and returns the number of rows."""
    ((rows,),) = db.execute(f"COPY ({query}) TO {literal(str(path))} (ROW_GROUP_SIZE {_GROUP_ROWS})").fetchall()
    return int(rows)
