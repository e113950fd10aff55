"""Synthetic sessions in uneven Parquet files, and measuring one epoch over them in a process of its own."""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq

BATCH_SIZE = 4096
_SHARES = (0.36, 0.23, 0.17, 0.11, 0.07, 0.04, 0.02)


def sessions(first, count):
    """An id and three lists with a mean length of 5.5: items, categories and prices."""
    rng = np.random.default_rng(first)
    offsets = np.append(0, np.minimum(1 + rng.geometric(1 / 4.6, count), 20).cumsum()).astype(np.int32)
    values = offsets[-1]
    lists = {
        "items": (rng.random(values) ** 3 * 150_000).astype(np.int64),
        "categories": rng.integers(500, size=values),
        "prices": rng.random(values, dtype=np.float32),
    }
    columns = {name: pa.ListArray.from_arrays(offsets, each) for name, each in lists.items()}
    return pa.table({"session": np.arange(first, first + count), **columns})


def write_sessions(folder, rows, group_rows=100_000, shares=_SHARES):
    Path(folder).mkdir()
    first = 0
    for number, share in enumerate(shares):
        stop = rows if number == len(shares) - 1 else first + round(rows * share)
        with pq.ParquetWriter(Path(folder, f"part-{number}.parquet"), sessions(0, 1).schema) as writer:
            for start in range(first, stop, group_rows):
                writer.write_table(sessions(start, min(group_rows, stop - start)), row_group_size=group_rows)
        first = stop
    return str(folder)


def apart(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def epoch(batches, *arguments):
    """Rows per CPU second, of all threads and from opening the data on; and the growth of the peak memory."""
    import torch  # noqa: F401

    import rampup.loader.loader  # noqa: F401

    pa.array([0]).to_numpy()  # Imports are not part of an epoch, and this one loads pandas if it is there.
    before, started = psutil.Process().memory_info().rss, time.process_time()
    rows = sum(len(batch["session"]) for batch in batches(*arguments))
    return rows / (time.process_time() - started), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before


def bare_pyarrow(folder):
    for path in sorted(Path(folder).iterdir()):
        yield from pq.ParquetFile(path, pre_buffer=False).iter_batches(BATCH_SIZE, use_threads=False)


def ours(folder, rank=0, ranks=1, budget="2GiB"):
    import rampup

    return rampup.Loader(folder, BATCH_SIZE, to="torch", rank=rank, world_size=ranks, memory_budget=budget)
