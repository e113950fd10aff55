"""An epoch from moto's S3 server, which adds 30 ms to each request, against the same synthetic Parquet from disk.

The server runs on this machine, and so takes some of the same cores.
"""

import os
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import rampup

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
from stores import serving

FILES, GROUPS, GROUP_ROWS, COLUMNS = 64, 4, 8192, 16
BUDGET, ROUNDS = "192MiB", 3  # The rows take 144 MiB, which is over half of it, so they are streamed.


def write(folder):
    rng = np.random.default_rng(0)
    for number in range(FILES):
        columns = {f"x{each}": rng.random(GROUPS * GROUP_ROWS, np.float32) for each in range(COLUMNS)}
        pq.write_table(pa.table(columns), folder / f"part {number}.parquet", GROUP_ROWS, use_dictionary=False)


def training_step():
    model = nn.Sequential(nn.Linear(COLUMNS - 1, 256), nn.ReLU(), nn.Linear(256, 128), nn.ReLU(), nn.Linear(128, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(batch):
        target, *inputs = batch.values()
        (model(torch.stack(inputs, 1))[:, 0] - target).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def epoch_seconds(loader, step):
    started = time.perf_counter()
    for batch in loader:
        step(batch)
    return time.perf_counter() - started


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, serving("s3") as store:
        os.environ.update(store.variables)
        write(Path(folder))
        store.put(folder, "rows")
        store.order(delay=0.03)
        disk, bucket = (
            rampup.Loader(each, 2048, to="torch", memory_budget=BUDGET) for each in (folder, "s3://bucket/rows")
        )
        step = training_step()
        pairs = [(epoch_seconds(disk, step), epoch_seconds(bucket, step)) for _ in range(ROUNDS)]
        near, far = map(statistics.median, zip(*pairs, strict=True))
        print(f"An epoch takes {near:.2f} s from disk and {far:.2f} s from the bucket: {near / far:.0%} of the speed.")
