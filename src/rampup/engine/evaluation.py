"""Metrics over all rows of a split, exactly as one process would compute them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

import numpy as np

from rampup.engine.backend import Backend, Sum
from rampup.engine.context import RunContext
from rampup.engine.scalars import CHANGES_FORM, Parts, Scalar, metric_refusal
from rampup.errors import InputError
from rampup.faults.heartbeat import EVALUATING
from rampup.loader.batch import Share
from rampup.loader.order import Span
from rampup.workload import Pooled, Workload
from rampup.world import World

Metrics = Callable[..., Mapping[str, Any]]


@dataclass(frozen=True)
class LossAsMetric:
    loss: Callable[..., Any]

    def __call__(self, model: Any, batch: Any) -> dict[str, Any]:
        return {"loss": self.loss(model, batch)}


@dataclass(frozen=True)
class OwnLoop:
    """A workload's `evaluate`. It is measured once, on a share whose data is all the batches."""

    evaluate: Callable[..., Mapping[str, Any]]

    def __call__(self, model: Any, batch: Any) -> Mapping[str, Any]:
        return self.evaluate(model, [batch])

    def sums(self, scores: Any, rows: int) -> dict[str, Sum]:
        try:
            return {name: Sum(float(score) * rows, rows) for name, score in named_metrics(scores).items()}
        except (TypeError, ValueError, RuntimeError):
            raise InputError("evaluate must return one number for each name, as in {'accuracy': 0.93}.") from None


def quality_metrics(workload: Workload) -> Metrics:
    """The metrics of every evaluation. The first is the quality measure."""
    if workload.evaluate:
        return OwnLoop(workload.evaluate)
    return workload.metrics or LossAsMetric(workload.loss)


def named_metrics(values: Any) -> Mapping[str, Any]:
    if not isinstance(values, Mapping) or not values:
        raise InputError(f"metrics gave a {type(values).__name__}. Return a dict, such as {{'accuracy': right}}.")
    return values


def evaluate(run: RunContext, backend: Backend, split: str, metrics: Metrics) -> dict[str, float]:
    return {name: each.mean for name, each in sums_over(run, backend, split, metrics).items()}


def sums_over(run: RunContext, backend: Backend, split: str, metrics: Metrics) -> dict[str, Sum]:
    """Sums are added over batches and ranks, to be divided once. Pooled metrics see all rows at once, in order."""
    if isinstance(metrics, OwnLoop):
        return _by_own_loop(run, backend, split, metrics)
    parts: dict[str, list[Any]] = {}
    functions = {}
    run.heartbeat.mark(EVALUATING)
    with (
        backend.evaluating() as measure,
        closing(backend.stage(run.feeds[split], run.evaluation_spans(split))) as shares,
    ):
        for share in shares:
            run.heartbeat.mark(EVALUATING)
            for name, value in measure(metrics, share).items():
                if isinstance(value, Pooled):
                    functions[name] = value.function
                part = value if isinstance(value, Sum | Scalar) else (share.rows[: share.real], *value.columns)
                parts.setdefault(name, []).append(part)
    by_rank = run.gather({name: list(map(_fetched, pieces)) for name, pieces in parts.items()})
    run.heartbeat.mark("computing the metrics")
    everyones = {name: [part for each in by_rank for part in each.get(name, [])] for name in by_rank[0]}
    strict = not isinstance(metrics, LossAsMetric)
    return {
        name: _pooled(functions[name], pieces) if name in functions else _added(name, pieces, strict)
        for name, pieces in everyones.items()
    }


def _fetched(part: Any) -> Any:
    return part.fetched() if isinstance(part, Sum | Scalar) else part


def _by_own_loop(run: RunContext, backend: Backend, split: str, loop: OwnLoop) -> dict[str, Sum]:
    """Every rank scores all rows, since what the loop keeps between batches cannot be added up. Rank 0's count."""
    feed = dataclasses.replace(run.feeds[split], world=World())
    spans = Span(0, 0, len(feed)).cut(run.workload.eval_batch_size or run.workload.recipe.batch_size)

    def batches(shares: Iterator[Share]) -> Iterator[Any]:
        for share in shares:
            run.heartbeat.mark(EVALUATING)
            yield share.data

    run.heartbeat.mark(EVALUATING)
    with backend.evaluating() as measure, closing(backend.stage(feed, spans)) as shares:
        sums: Any = measure(loop, Share(_Batches(batches(shares), len(spans)), np.arange(0), len(feed)))
    return dict(run.gather(sums)[0])


@dataclass(frozen=True)
class _Batches:
    """It has a length, since loops divide by `len(loader)`."""

    batches: Iterator[Any]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.batches

    def __len__(self) -> int:
        return self.count


def joined(parts: Sequence[Any]) -> Any:
    """Concatenates parts. If each was padded to its own longest row, they become one array of lists."""
    if len({part.shape[1:] for part in parts}) > 1:
        parts = [np.fromiter(part.tolist(), object) for part in parts]
    return np.concatenate(parts)


def _added(name: str, pieces: list[Sum | Scalar], strict: bool) -> Sum:
    """Adds a metric up over its batches. Scalars with a flaw are refused if `strict`, or else averaged by rows."""
    scalars = [piece for piece in pieces if isinstance(piece, Scalar)]
    sums = [piece for piece in pieces if isinstance(piece, Sum) and any(piece)]
    if not scalars:
        return _total(sums)
    flaw = next(filter(None, map(Parts().flaw_of, scalars)), None)
    if sums and not all(each.form.by_rows for each in scalars):
        flaw = flaw or CHANGES_FORM
    is_split = len(scalars) + len(sums) > 1
    if flaw and is_split and strict:
        raise metric_refusal(name, flaw)
    counted = [each for each in scalars if not each.form.empty]
    if flaw or not is_split or not counted:
        return _total([*sums, *(Sum(each.value * each.rows, each.rows) for each in scalars)])
    total, weight = _total([*sums, *(Sum(each.total, each.weight) for each in counted)])
    return Sum(total, counted[0].guard.divisor(weight))


def _total(sums: list[Sum]) -> Sum:
    return Sum(sum(each.total for each in sums), sum(each.weight for each in sums))


def _pooled(function: Callable[..., float], pieces: list[tuple[Any, ...]]) -> Sum:
    rows, *columns = map(joined, zip(*pieces, strict=True))
    order = np.argsort(rows)
    return Sum(float(function(*(column[order] for column in columns))) * len(rows), len(rows))
