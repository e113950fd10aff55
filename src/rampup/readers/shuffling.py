"""Rewriting any Parquet into small row groups in one random order, out of core."""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.randomness import hashes, key

_GROUP_BYTES = 2 * 2**20  # Small enough that the default budget holds 256 lanes.
_BUCKET_BYTES = 2**27


def write_shuffled(files: ParquetFiles, folder: Path, work: Path, seed: int) -> None:
    """Sorts the rows by a hash of their numbers: first into buckets on disk, and then each bucket in memory."""
    buckets = [work / f"bucket-{number}" for number in range(math.ceil(files.bytes / _BUCKET_BYTES))]
    done = 0
    for table in _chunks(files):
        lots = hashes(np.arange(done, done := done + len(table)), key(seed, "shuffle"))
        order = lots.argsort()
        edges = ((lots[order] >> 32) * len(buckets) >> 32).searchsorted(np.arange(len(buckets) + 1, dtype=np.uint64))
        table = table.add_column(0, "lot", pa.array(lots))
        for bucket, start, stop in zip(buckets, edges[:-1], edges[1:], strict=True):
            with bucket.open("ab") as file, pa.ipc.new_stream(file, table.schema) as stream:
                stream.write_table(table.take(order[start:stop]))
    group_rows = max(1, _GROUP_BYTES * files.rows // files.bytes)
    for number, bucket in enumerate(buckets):
        table = pa.concat_tables(_streams(bucket))
        table = table.remove_column(0).take(table.column(0).to_numpy().argsort())
        pq.write_table(table, folder / f"part-{number:05}.parquet", row_group_size=group_rows, write_page_checksum=True)
        bucket.unlink()


def _chunks(files: ParquetFiles) -> Iterator[pa.Table]:
    held: list[pa.Table] = []
    size = 0
    for table in files.tables():
        held.append(table)
        if (size := size + table.nbytes) >= _BUCKET_BYTES:
            yield pa.concat_tables(held).combine_chunks()
            held, size = [], 0
    if held:
        yield pa.concat_tables(held).combine_chunks()


def _streams(path: Path) -> Iterator[pa.Table]:
    with pa.OSFile(str(path)) as file:
        while file.tell() < file.size():
            yield pa.ipc.open_stream(file).read_all()
