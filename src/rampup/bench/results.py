"""What a sweep stores: one file for each attempt at a run, and one that sums them up."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from rampup.bench.plan import Case, Run
from rampup.runs.files import Record, Stored
from rampup.runs.results import Identified, Machine

Status = Literal["completed", "failed", "out_of_memory", "timed_out", "unsupported", "pending"]

THROUGHPUT = "samples_per_second"


class Attempt(Identified):
    """The outcome of one attempt at a run. It is stored only once the attempt is over."""

    status: Status
    message: str | None = None
    metrics: dict[str, float] = {}
    machine: Machine | None = None
    data_label: str | None = None
    device_ids: list[int] = []
    started: float = 0
    ended: float = 0


class Spread(Record):
    """The median over repeats, in a 95% confidence interval; or of under six, in their range."""

    median: float
    low: float
    high: float
    values: list[float]

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        count, ordered, outside = len(values), sorted(values), 0
        while sum(math.comb(count, below) for below in range(outside + 2)) <= 0.025 * 2**count:
            outside += 1
        low, high = ordered[outside], ordered[-1 - outside]
        return cls(median=statistics.median(values), low=low, high=high, values=list(values))


class Row(Case):
    devices: int  # over all nodes
    command: str
    status: Status
    message: str | None
    repeats: int  # that completed
    metrics: dict[str, Spread]
    machine: Machine | None
    data_label: str | None

    @property
    def label(self) -> str:
        """What tells it from the other runs of its benchmark."""
        return " ".join([self.system, self.capability, *(f"{name}={self.params[name]}" for name in self.varied)])

    def median(self, metric: str) -> float | None:
        return self.metrics[metric].median if metric in self.metrics else None


class Point(Record):
    devices: int
    samples_per_second: float | None = None  # None for a count that is only projected
    efficiency: float | None = None
    projected: float | None = None

    @property
    def projection_error(self) -> float | None:
        return self.projected / self.samples_per_second - 1 if self.projected and self.samples_per_second else None


class Curve(Record):
    benchmark: str
    label: str
    scaling: str
    points: list[Point]


class Sweep(Stored):
    """`sweep.json`."""

    file: str
    runs: list[Row]
    curves: list[Curve]


def notes_of(runs: Sequence[Case]) -> list[str]:
    return list(dict.fromkeys(f"{run.benchmark}: {note}" for run in runs for note in run.notes))


def attempt_folder(out: Path, run: Run, repeat: int) -> Path:
    return out / "runs" / run.name / str(repeat + 1)


def attempts_of(out: Path, run: Run) -> dict[int, Attempt]:
    paths = {repeat: attempt_folder(out, run, repeat) / "attempt.json" for repeat in range(run.repeats)}
    return {repeat: attempt for repeat, path in paths.items() if (attempt := Attempt.read_if_sound(path))}


def row_of(run: Run, command: str, attempts: Sequence[Attempt]) -> Row:
    """Sums up a run's attempts. A run is as bad as its worst attempt, and then has no figures."""
    bad = [each for each in attempts if each.status != "completed"]
    good = [] if bad else attempts
    names = dict.fromkeys(name for each in good for name in each.metrics)
    unless_bad: Status = "completed" if len(attempts) == run.repeats else "pending"
    return Row(
        **run.model_dump(include=set(Case.model_fields)),
        devices=run.devices * run.nodes,
        command=command,
        status=bad[0].status if bad else unless_bad,
        message=_first("message", bad[:1] or attempts),
        repeats=len(good),
        metrics={name: Spread.of([each.metrics[name] for each in good if name in each.metrics]) for name in names},
        machine=_first("machine", attempts),
        data_label=_first("data_label", attempts),
    )


def _first(member: str, attempts: Sequence[Attempt]) -> Any:
    return next((getattr(each, member) for each in attempts if getattr(each, member)), None)
