"""The loader on ten times the data: speed, memory, one huge row group, and how much all ranks decode together."""

import statistics
import tempfile
import warnings
from pathlib import Path

from sessions import apart, bare_pyarrow, epoch, ours, write_sessions

from rampup.loader.parquet.files import ParquetFiles

ROWS, REPEATS = 20_000_000, 3
warnings.filterwarnings("ignore", ".*data prepare --shuffle")


def decoded_share(folder, ranks):
    rows, by_band = [], ParquetFiles.by_band
    ParquetFiles.by_band = lambda files, group, *rest: rows.append(group.rows) or by_band(files, group, *rest)
    taken = sum(int(batch.mask.sum()) for rank in range(ranks) for batch in ours(folder, rank, ranks))
    return sum(rows) / taken


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        small, large = (apart(write_sessions, Path(scratch, str(rows)), rows) for rows in (ROWS // 10, ROWS))
        huge = apart(write_sessions, Path(scratch, "one-group"), ROWS // 2, ROWS, [1])
        cases = {
            "2 M rows, held, budget 2 GiB": (ours, small),
            "20 M rows, streamed, budget 2 GiB": (ours, large),
            "20 M rows, bare pyarrow": (bare_pyarrow, large),
            "10 M rows in one row group, budget 256 MiB": (ours, huge, 0, 1, "256MiB"),
        }
        runs = [[apart(epoch, *case) for case in cases.values()] for _ in range(REPEATS)]
        for name, found in zip(cases, zip(*runs, strict=True), strict=True):
            rates, growths = zip(*found, strict=True)
            print(
                f"{name}: {statistics.median(rates):,.0f} rows per CPU second, {max(growths) / 2**20:,.0f} MiB",
                flush=True,
            )
        for ranks in range(1, 9):
            print(f"{ranks} rank(s) decode {apart(decoded_share, large, ranks):.3f} times the 20 M rows.", flush=True)
