"""The same runs in two sweeps, and whether a difference is beyond the noise."""

import math
import statistics
from collections import Counter
from typing import Literal

from rampup.bench.results import THROUGHPUT, Row, Sweep
from rampup.errors import InputError
from rampup.runs.files import Record
from rampup.welch import half_width

_RISK = 0.05  # of a false alarm, shared among all runs

Verdict = Literal["faster", "slower", "same", "too noisy", "too few repeats", "broken", "not comparable"]


class Change(Record):
    before: Row
    after: Row | None
    ratio: float | None
    verdict: Verdict

    @property
    def is_worse(self) -> bool:
        return self.verdict in ("slower", "broken")

    @property
    def may_be_slower(self) -> bool:
        return self.verdict in ("too noisy", "too few repeats") and (self.ratio or 1) < 1

    @property
    def is_regression(self) -> bool:
        """A drop that cannot be tested counts, or a sweep without repeats could never fail."""
        return self.is_worse or (self.may_be_slower and self.verdict == "too few repeats")


def compare(before: Sweep, after: Sweep, tolerance: float) -> list[Change]:
    """A run is matched by its benchmark, capability, parameters and device count, and if need be by its system."""
    needs_system = any(max(Counter(map(_key, sweep.runs)).values()) > 1 for sweep in (before, after))

    def key(row: Row) -> tuple[str, str]:
        return _key(row), row.system if needs_system else ""

    later = {key(row): row for row in after.runs}
    pairs = [(row, later.get(key(row))) for row in before.runs]
    if not (count := sum(new is not None for _, new in pairs)):
        raise InputError("The sweeps have no run in common. Were they made from the same file?")
    return [_change(old, new, tolerance, _RISK / count) for old, new in pairs]


def _key(row: Row) -> str:
    return repr((row.benchmark, row.capability, sorted(row.params.items()), row.devices))


def _speeds(row: Row) -> list[float]:
    """Of a command that reports none, the inverse of its wall time."""
    name, power = (THROUGHPUT, 1) if THROUGHPUT in row.metrics else ("wall_seconds", -1)
    return [value**power for value in row.metrics[name].values if value > 0] if name in row.metrics else []


def _change(old: Row, new: Row | None, tolerance: float, risk: float) -> Change:
    before, after = _speeds(old), _speeds(new) if new else []
    if not (before and after):
        broken = old.status == "completed" and (new is None or new.status not in ("completed", "unsupported"))
        return Change(before=old, after=new, ratio=None, verdict="broken" if broken else "not comparable")
    ratio = statistics.median(after) / statistics.median(before)
    verdict: Verdict = "same"
    if abs(ratio - 1) > tolerance:
        if min(len(before), len(after)) < 2:
            verdict = "too few repeats"
        elif _differ(before, after, risk):
            verdict = "faster" if ratio > 1 else "slower"
        else:
            verdict = "too noisy"
    return Change(before=old, after=new, ratio=ratio, verdict=verdict)


def _differ(before: list[float], after: list[float], risk: float) -> bool:
    """Makes Welch's test on the logarithms."""
    logs = [list(map(math.log, side)) for side in (before, after)]
    return abs(statistics.fmean(logs[1]) - statistics.fmean(logs[0])) > half_width(logs, risk)
