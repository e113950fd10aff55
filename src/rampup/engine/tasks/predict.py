"""The run behind `rampup predict`: an answer for every row, in the rows' order."""

import dataclasses
from collections.abc import Callable, Generator, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.evaluation import joined
from rampup.engine.opening import framework_of
from rampup.engine.tasks.trained_model import open_trained
from rampup.errors import InputError
from rampup.faults.exceptions import blaming_the_workload
from rampup.faults.heartbeat import EVALUATING
from rampup.loader.feed import Feed
from rampup.loader.iterables import Stream
from rampup.loader.order import Span
from rampup.loader.parquet.files import column_names
from rampup.loader.parquet.source import Parquet
from rampup.loader.sources import Items, Source, open_source
from rampup.readers.copies import on_disk
from rampup.runs.files import writing
from rampup.runs.results import Predictions
from rampup.runs.tables import files_beside, write_table
from rampup.workload import File, Pooled


def predict(run: RunContext) -> Predictions:
    run, backend = open_trained(run)
    feed, origin = _feed(run)
    batches = _batches(run, backend, feed, run.workload.predict or framework_of(run.workload).default_predict(backend))
    with closing(batches):
        if run.world.rank:
            return Predictions(rows=sum(len(batch["row"]) for batch in batches), columns=[], origin=origin)
        table = Path(run.spec.into or "")
        columns = write_table(table, (_with_files_written(batch, files_beside(table)) for batch in batches))
        return Predictions(rows=len(feed), columns=columns, origin=origin)


def _with_files_written(batch: dict[str, Any], folder: Path) -> dict[str, Any]:
    """A name that is taken gets the row's number before it. No name leads out of the folder."""

    def written(file: File, row: int) -> str:
        name = Path(file.name).name
        while (folder / name).exists() or name in ("", ".."):
            name = f"{row}-{name}"
        with writing(folder / name):
            folder.mkdir(exist_ok=True)
            (folder / name).write_bytes(file.content)
        return f"{folder.name}/{name}"

    return {
        name: np.array(list(map(written, column, batch["row"])), object) if isinstance(column[0], File) else column
        for name, column in batch.items()
    }


def _feed(run: RunContext) -> tuple[Feed, str]:
    workload, path = run.workload, run.spec.rows_path
    split = next(split for split in ("test", "valid", "train") if getattr(workload, split) is not None)
    run.heartbeat.mark("opening the rows", excused=True)
    with blaming_the_workload("The rows cannot be read."):
        own = workload.open_rows(Path(on_disk(path)) if path else None) if workload.open_rows else None
    if own is not None:
        source = open_source(own, memory_budget=workload.memory_budget)
    elif path:
        source = _new_rows(run, path)
    else:
        source = run.feeds[split].source
    layout = source.layout(shuffle=False) if isinstance(source, Parquet) else None
    in_order: dict[str, Any] = {"shuffle": False, "positions": None, "sampler": None, "by_length": None}
    feed = dataclasses.replace(run.feeds["train"], source=source, layout=layout, seed=0, training=False, **in_order)
    feed = dataclasses.replace(feed, collate=run.feeds[split].collate)
    feed.require_tensors()
    return feed, path or ("the workload's own inputs" if own is not None else f"the {split} split")


def _new_rows(run: RunContext, path: str) -> Source:
    """Opens those of the workload's columns that the files have. New rows may well lack the labels."""
    if isinstance(run.feeds["train"].source, Items | Stream):
        raise InputError(
            f"The workload's rows come from a Dataset, and it does not say how to make one of {path}. Give it "
            "open_rows=lambda path: path and YourDataset(path)."
        )
    present = column_names(path)
    columns = [name for name in run.workload.columns or () if name in present]
    fillers = {name: value for name, value in (run.workload.fill_nulls or {}).items() if name in present}
    return open_source(path, columns or None, fillers, run.workload.memory_budget)


def _batches(
    run: RunContext, backend: Backend, feed: Feed, function: Callable[..., Any]
) -> Generator[dict[str, Any], None, None]:
    """Each global batch's columns, on every rank."""

    def pooled(*arguments: Any) -> dict[str, Pooled]:
        answer = function(*arguments)
        columns = answer if isinstance(answer, Mapping) else {"prediction": answer}
        if "row" in columns:
            raise InputError("predict gives a column named 'row', which is taken by the rows' numbers. Rename it.")
        return {name: Pooled(len, column) for name, column in columns.items()}

    size = run.spec.settings.get("batch_size") or run.usual_span(training=False)
    done = 0
    with backend.evaluating() as measure, closing(backend.stage(feed, Span(0, 0, len(feed)).cut(size))) as shares:
        for share in shares:
            run.heartbeat.mark(EVALUATING, excused=not done)
            with blaming_the_workload("The workload cannot predict these rows."):
                measured: Mapping[str, Any] = measure(pooled, share)
            backend.tally()  # It waits until the columns have arrived.
            own = {"row": share.rows[: share.real]} | {name: each.columns[0] for name, each in measured.items()}
            parts = [part for part in run.gather(own) if len(part["row"])]
            order = np.concatenate([part["row"] for part in parts]).argsort()
            yield {name: joined([part[name] for part in parts])[order] for name in parts[0]}
            done = min(done + size, len(feed))
            run.record("predict", progress=done / len(feed))
