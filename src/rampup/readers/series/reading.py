"""A table's series, each at even steps of time and with nothing missing."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rampup.errors import InputError
from rampup.readers.entries import other_files, passed_over
from rampup.readers.series.layout import Layout, SeriesOptions, choose_layout
from rampup.readers.series.steps import Step, usual_step
from rampup.readers.splits import SPLITS, files_by_split
from rampup.readers.tables.files import find_entries
from rampup.readers.tables.loading import Loaded, load_table
from rampup.readers.tables.raw import Column, Head
from rampup.wording import first_few

_WHAT_TO_DO = "Fill it in; or --set gaps=split to end the series there, or gaps=close to join the two sides."

_ENDINGS = re.compile(r"\.\w+(\.(gz|bz2|xz|zst))?$")


@dataclass(frozen=True)
class Series:
    """Each member but the name has an entry for each time. At the end, the target may be NaN for times to come."""

    name: str
    times: NDArray[Any]  # datetimes, or whole numbers
    target: NDArray[np.float64]
    covariates: list[NDArray[Any]]  # floats, or text
    files: NDArray[np.int64]

    def __getitem__(self, chosen: Any) -> "Series":
        covariates = [each[chosen] for each in self.covariates]
        return Series(self.name, self.times[chosen], self.target[chosen], covariates, self.files[chosen])

    @property
    def observed(self) -> int:
        return int(np.isfinite(self.target).sum())


class SeriesTable(NamedTuple):
    series: list[Series]
    layout: Layout
    step: Step
    file_names: list[str]
    file_splits: NDArray[np.int64]  # as places in `SPLITS`
    remarks: list[str]


def read_series(path: Path, options: SeriesOptions, layout: Layout | None = None) -> SeriesTable:
    """Without a `layout`, the first training file decides it. A series goes on from file to file."""
    entries = find_entries([path])
    splits = {"train": entries} if layout else files_by_split(entries, lambda entry: entry.inner_path)
    split_of = {entry: number for number, split in enumerate(SPLITS) for entry in splits.get(split, ())}
    layouts = [layout] if layout else []

    def choose(head: Head) -> dict[str, Column]:
        if not layouts:
            layouts.append(choose_layout(head, options))
        return layouts[0].columns(head)

    loaded = load_table(list(split_of), options, options.names(), choose)
    layout, names = layouts[0], [str(file.head.entry) for file in loaded.files]
    file_splits = np.array([split_of[file.head.entry] for file in loaded.files])
    if (
        layout.targets
        and not layout.id
        and _are_side_by_side(_times(loaded, layout), loaded.rows["file"].to_numpy(), file_splits)
    ):
        layout = layout._replace(is_by_file=True)
    found = list(_by_row(loaded, file_splits) if not layout.targets else _by_column(loaded, layout))
    step = usual_step([each.times for each in found])
    counts: Counter[str] = Counter()
    series = [part for each in found for part in _without_gaps(each, layout, step, options.gaps, names, counts)]
    if not series:
        raise InputError(f"{path} has no values to forecast. Check the file and the target.")
    remarks = loaded.remarks + [f"{count:,} {what}" for what, count in counts.items() if count]
    remarks += [f"column(s) not used: {first_few(layout.unused)}"] * bool(layout.unused)
    remarks += passed_over(other_files([path], (entry.found.path for entry in entries)))
    return SeriesTable(series, layout, step, names, file_splits, remarks)


def _by_row(loaded: Loaded, file_splits: NDArray[np.int64]) -> Iterator[Series]:
    """A row of a later split continues the one with its id."""
    parts: dict[str, dict[int, tuple[int, NDArray[np.float64]]]] = defaultdict(dict)
    for name, file, values in zip(*(loaded.rows[role].to_numpy() for role in ("id", "file", "targets")), strict=True):
        if file_splits[file] in parts[name]:
            raise InputError(
                f"{loaded.files[file].head.entry} has a second row for {name}. If its rows are times, --set "
                "time_column=NAME and target_column=NAME."
            )
        present = np.flatnonzero(np.isfinite(values))
        parts[name][file_splits[file]] = file, values[: present.max(initial=-1) + 1]
    for name, by_split in parts.items():
        target = np.concatenate([values for _, values in by_split.values()])
        files = np.concatenate([np.full(len(values), file) for file, values in by_split.values()])
        yield Series(name, np.arange(1, len(target) + 1), target, [], files)


def _by_column(loaded: Loaded, layout: Layout) -> Iterator[Series]:
    rows, files = loaded.rows, loaded.rows["file"].to_numpy()
    targets = (
        rows["targets"]
        .combine_chunks()
        .flatten()
        .to_numpy(zero_copy_only=False)
        .reshape(len(rows), len(layout.targets))
    )
    covariates = [_covariate(rows[f"covariate {number}"]) for number in range(len(layout.covariates))]
    times = _times(loaded, layout)
    if layout.id:
        labels, groups = np.unique(rows["id"].to_numpy(), return_inverse=True)
    elif layout.is_by_file:
        labels, groups = np.array([_ENDINGS.sub("", file.head.entry.inner_path) for file in loaded.files]), files
    else:
        labels, groups = np.array([""]), np.zeros(len(rows), np.int64)
    order = np.argsort(groups, kind="stable") if times is None else np.lexsort((times, groups))
    for own in np.split(order, np.flatnonzero(np.diff(groups[order])) + 1) if len(order) else ():
        own_times = np.arange(1, len(own) + 1) if times is None else times[own]
        for place, column in enumerate(layout.targets):
            label = str(labels[groups[own[0]]])
            name = label if layout.id and len(layout.targets) == 1 else f"{label}/{column}".lstrip("/")
            yield Series(name, own_times, targets[own, place], [each[own] for each in covariates], files[own])


def _times(loaded: Loaded, layout: Layout) -> NDArray[Any] | None:
    if not layout.time:
        return None
    times: NDArray[Any] = loaded.rows["time"].to_numpy()
    if not layout.is_dated and len(wrong := np.flatnonzero(times != times.round())):
        entry = loaded.files[loaded.rows["file"][wrong[0]].as_py()].head.entry
        raise InputError(f"{entry} has a row whose {layout.time[0]} is missing or no whole number. Mend it.")
    return times.astype("datetime64[us]" if layout.is_dated else np.int64)


def _are_side_by_side(times: NDArray[Any] | None, files: NDArray[np.int64], file_splits: NDArray[np.int64]) -> bool:
    """Whether files of one split cover the same times, and so hold different series and not parts of the same."""
    if times is None or len(file_splits) == 1 or len(set(file_splits)) > 1:
        return False
    return sum(len(np.unique(times[files == file])) for file in np.unique(files)) > 1.5 * len(np.unique(times))


def _covariate(column: pa.ChunkedArray) -> NDArray[Any]:
    values: NDArray[Any] = (column if pa.types.is_floating(column.type) else column.fill_null("")).to_numpy()
    return values


def _without_gaps(
    series: Series, layout: Layout, step: Step, gaps: str, file_names: list[str], counts: Counter[str]
) -> list[Series]:
    def refusal(place: int, problem: str) -> InputError:
        return InputError(f"{file_names[series.files[place]]}: the series {series.name} {problem}")

    if len(repeated := np.flatnonzero(series.times[1:] == series.times[:-1])):
        time, fix = step.text(series.times[repeated[0]]), "Keep one, name an id_column, or give the times in UTC."
        raise refusal(repeated[0] + 1, f"has two rows for {time}. {fix}")
    present = np.flatnonzero(np.isfinite(series.target))
    if not len(present):
        counts["series without any value"] += 1
        return []
    counts["empty value(s) before a series began"] += int(present[0])
    series = series[present[0] :]
    is_past = np.arange(len(series.times)) <= present[-1] - present[0]
    lacking = {"value": ~np.isfinite(series.target) & is_past}
    for covariate, values in zip(layout.covariates, series.covariates, strict=True):
        if not covariate.is_category:
            lacking[covariate.name] = ~np.isfinite(values) & (is_past | (covariate.role == "known"))
    for name, missing in lacking.items():
        if gaps == "refuse" and (missing & is_past).any():
            raise refusal(
                int(missing.argmax()),
                f"has a gap: no {name} at {step.text(series.times[missing.argmax()])}. {_WHAT_TO_DO}",
            )
    is_whole = ~np.any(list(lacking.values()), axis=0)
    counts["row(s) with a missing value dropped"] += int((~is_whole).sum())
    series = series[is_whole]
    breaks = np.flatnonzero(np.diff(step.counted(series.times)) != step.size) + 1
    if len(breaks) and gaps == "refuse":
        before, after = map(step.text, series.times[breaks[0] - 1 :][:2])
        raise refusal(breaks[0], f"has a gap from {before} to {after}, where its usual step is {step}. {_WHAT_TO_DO}")
    counts[f"gap(s) {'closed' if gaps == 'close' else 'at which a series was split'}"] += len(breaks)
    edges = [0, *(breaks if gaps == "split" else ()), len(series.times)]
    return [part for start, stop in pairwise(edges) if (part := series[start:stop]).observed]
