"""Warnings about files that will mix or scale badly when they are streamed."""

from itertools import compress
from typing import Any

from rampup.loader.lanes import USUAL_LANES, Layout
from rampup.loader.parquet.files import ParquetFiles
from rampup.loader.parquet.scratch import scratch_disk

_SAMPLED_GROUPS = 48
_REMEDY = "`rampup data prepare --shuffle` rewrites the data into small shuffled row groups."


def layout_warnings(files: ParquetFiles, layout: Layout | None, ranks: int) -> list[str]:
    if layout is None:
        return []
    warnings = []
    if spilled := list(compress(files.groups, layout.piece_rows(len(files.groups)))):
        warnings.append(
            f"Row groups of up to {max(group.rows for group in spilled):,} rows are too large for the memory budget, "
            f"so about {sum(group.bytes for group in spilled) / 2**20:,.1f} MiB is first decoded into temporary files "
            f"under {scratch_disk()}."
        )
    if layout.lanes < max(ranks, USUAL_LANES):
        warnings.append(
            f"The data is read in only {layout.lanes} lane(s), so a batch mixes no more row groups than that, and any "
            "more ranks decode rows more than once."
        )
    if names := sorted_columns(files):
        warnings.append(
            f"The rows are sorted by {', '.join(map(repr, names))}. A batch draws on {layout.lanes} stretches of them, "
            "so it will not be a fair sample."
        )
    return [" ".join([*warnings, _REMEDY])] if warnings else []


def sorted_columns(files: ParquetFiles) -> list[str]:
    """Columns of which most row groups hold only a few of the values. Ids and times, which do not repeat, are not."""
    groups = files.groups[:: -(-len(files.groups) // _SAMPLED_GROUPS)]
    ranges: dict[str, list[tuple[Any, Any, int]]] = {}
    for group in groups:
        statistics = files.statistics(group, set(files.schema.names))
        bounds = {name: (each.min_raw, each.max_raw) for name, each in statistics.items() if each.has_min_max}
        bounds |= {name: (value.as_py(),) * 2 for name, value in group.file.partition.items() if value.is_valid}
        for name in bounds.keys() & set(files.schema.names):
            ranges.setdefault(name, []).append((*bounds[name], group.rows))
    return [name for name in files.schema.names if name in ranges and _is_sorted(ranges[name])]


def _is_sorted(ranges: list[tuple[Any, Any, int]]) -> bool:
    lows, highs, _ = zip(*ranges, strict=True)
    if all(isinstance(value, int) for value in (*lows, *highs)):
        values = max(highs) - min(lows) + 1
        narrow = [low for low, high, rows in ranges if high - low + 1 <= min(values / 2, rows / 10)]
    else:
        narrow = [low for low, high, rows in ranges if low == high and rows >= 10]
    return len(narrow) > len(ranges) / 2 and len(set(narrow)) > 1
