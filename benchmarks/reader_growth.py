"""How preparing a table grows with ten times its rows, columns or files. The tables are synthetic.

Each size is prepared in a process of its own, and the seconds are those of the preparation alone.
"""

import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

from rampup.readers.clicks.columns import ClickOptions
from rampup.readers.clicks.preparing import prepare_clicks
from rampup.readers.logs.preparing import prepare
from rampup.readers.logs.roles import LogOptions

# The smaller size: rows in each file, columns and files
SIZES = {"rows": (100_000, 20, 1), "columns": (2000, 200, 1), "files": (200, 20, 30)}
WRITERS = {"csv": pyarrow.csv.write_csv, "parquet": pyarrow.parquet.write_table}


def write(folder, kind, ending, rows, columns, files):
    names = ["user", "item", "time"] if kind == "log" else ["label"]
    names += [f"{'IC'[n % 2]}{n}" for n in range(columns - len(names))]
    rng = np.random.default_rng(0)
    for file in range(files):
        table = {name: rng.integers(2 if name == "label" else 1000, size=rows) for name in names}
        WRITERS[ending](pa.table(table), folder / f"{file}.{ending}")


def timed(folder, kind):
    started = time.perf_counter()
    if kind == "log":
        prepare([folder], LogOptions())
    else:
        prepare_clicks(folder, ClickOptions(min_count=2, max_ids=10**6))
    return time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def measure(kind, ending, size):
    with tempfile.TemporaryDirectory() as data, tempfile.TemporaryDirectory() as cache:
        os.environ["RAMPUP_DATA"] = cache
        with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as apart:
            apart.submit(write, Path(data), kind, ending, *size).result()
            return apart.submit(timed, Path(data), kind).result()


if __name__ == "__main__":
    for kind, ending in (("log", "csv"), ("clicks", "csv"), ("clicks", "parquet")):
        for place, (what, small) in enumerate(SIZES.items()):
            large = [10 * each if n == place else each for n, each in enumerate(small)]
            (before, _), (after, peak) = (measure(kind, ending, size) for size in (small, large))
            print(
                f"{kind}, {ending}, {small[place]:,} to {large[place]:,} {what}: {before:.1f} s to {after:.1f} s, "
                f"{after / before:.1f} times, {peak / 1e9:.2f} GB",
                flush=True,
            )
