"""How the loader's and `data inspect`'s CPU time grow with ten times the rows, the columns or the files.

It fails if a ratio is over 15, or if an epoch takes more memory than its budget.
"""

import resource
import sys
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from sessions import apart

import rampup
from rampup.api.data import inspect

MOST_GROWTH, REPEATS, MIB = 15, 3, 2**20
HELD, STREAMED = 2048 * MIB, 128 * MIB
# The smaller table of each pair, of which what is named grows tenfold. Both are held, or both are streamed.
PAIRS = [
    ("rows", {"rows": 400_000, "columns": 20, "files": 1}, HELD),
    ("rows", {"rows": 1_000_000, "columns": 20, "files": 1}, STREAMED),
    ("columns", {"rows": 20_000, "columns": 200, "files": 1}, HELD),
    ("columns", {"rows": 100_000, "columns": 200, "files": 1}, STREAMED),
    ("files", {"rows": 200, "columns": 20, "files": 200}, HELD),
    ("files", {"rows": 4000, "columns": 20, "files": 360}, STREAMED),
]
warnings.filterwarnings("ignore", ".*data prepare --shuffle")


def write_table(folder, rows, columns, files):
    """Floats and whole numbers in turn, with `rows` rows in each file and each file in a partition of its own."""
    rng = np.random.default_rng(0)
    draws = (lambda: rng.random(rows, np.float32), lambda: rng.integers(1000, size=rows, dtype=np.int32))
    table = pa.table({f"c{number}": draws[number % 2]() for number in range(columns)})
    for number in range(files):
        (partition := Path(folder, f"part={number}")).mkdir(parents=True)
        pq.write_table(table, partition / "rows.parquet")


def epoch(folder, budget):
    for _ in rampup.Loader(folder, 1024, memory_budget=budget):
        pass


def inspection(folder, budget):
    inspect([folder], {}, str(budget))


def cost(task, folder, budget):
    """CPU seconds, and the growth of the peak memory."""
    pa.array([0]).to_numpy(), rampup.Loader  # Imports do not count.
    before, started = psutil.Process().memory_info().rss, time.process_time()
    task(folder, budget)
    return time.process_time() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def holds(grown, shape, budget):
    """Prints a pair's figures, and says whether they keep to the limits."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = [f"{scratch}/small", f"{scratch}/large"]
        for folder, sizes in zip(folders, (shape, shape | {grown: 10 * shape[grown]}), strict=True):
            apart(write_table, folder, *sizes.values())
        kept = []
        for task in (epoch, inspection):
            costs = np.array([[apart(cost, task, folder, budget) for folder in folders] for _ in range(REPEATS)])
            (small, large), memory = np.median(costs[..., 0], axis=0), costs[..., 1].max()
            print(
                f"{task.__name__}, {shape[grown]:,} to {10 * shape[grown]:,} {grown}: {small:.2f} to {large:.2f} s, "
                f"{large / small:.1f} times; {memory / MIB:,.0f} of {budget / MIB:,.0f} MiB",
                flush=True,
            )
            kept.append(large / small <= MOST_GROWTH and memory <= budget)
    return all(kept)


if __name__ == "__main__":
    kept = [holds(*pair) for pair in PAIRS if pair[0] in (sys.argv[1:] or [pair[0]])]
    sys.exit(0 if all(kept) else "A ratio or the memory is over its limit.")
