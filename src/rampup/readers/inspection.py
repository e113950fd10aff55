"""What Parquet holds, and how the loader would read it."""

from collections import Counter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from rampup.errors import InputError
from rampup.loader.arrow import check_schema, is_list
from rampup.loader.lanes import plan_layout
from rampup.loader.parquet.advice import layout_warnings, sorted_columns
from rampup.loader.parquet.files import ParquetFiles


def describe_files(files: ParquetFiles, budget: int) -> dict[str, Any]:
    """It reads every row, so it also finds a damaged page."""
    nulls: Counter[str] = Counter()
    lengths: dict[str, Counter[int]] = {}
    for table in files.band_tables():
        for name, column in zip(table.schema.names, table.columns, strict=True):
            nulls[name] += column.null_count
            if is_list(column.type):
                counts = pc.value_counts(pc.list_value_length(column).fill_null(0)).flatten()
                lengths.setdefault(name, Counter()).update(
                    dict(zip(*(part.to_pylist() for part in counts), strict=True))
                )
    layout = plan_layout(files.groups, budget, shuffle=True)
    sizes = sorted(group.rows for group in files.groups)
    warnings = layout_warnings(files, layout, ranks=1)
    for field in files.schema:
        try:
            check_schema(pa.schema([field]), {})
        except InputError as error:
            warnings.append(str(error))
    return {
        "rows": files.rows,
        "files": len(files.files),
        "decoded_bytes": files.bytes,
        "row_groups": {"count": len(sizes), "min": sizes[0], "median": sizes[len(sizes) // 2], "max": sizes[-1]},
        "columns": [
            {"name": field.name, "type": _type_name(field.type), "nulls": nulls[field.name]}
            | ({"lengths": _summary(lengths[field.name])} if field.name in lengths else {})
            for field in files.schema
        ],
        "sorted_by": sorted_columns(files),
        "lanes": layout and layout.lanes,
        "warnings": warnings,
    }


def _type_name(kind: pa.DataType) -> str:
    return str(kind).replace("large_", "").replace("item: ", "")


def _summary(counts: Counter[int]) -> dict[str, float]:
    mean = sum(length * count for length, count in counts.items()) / counts.total()
    return {"min": min(counts), "mean": mean, "max": max(counts)}
