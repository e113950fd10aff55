"""How much of the time that a run wanted went to other work on the machine."""

import threading
import time
from collections import defaultdict
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self

import psutil

from rampup.runs.files import Record
from rampup.world import core_ids, usable_cores

DISTURBED = 0.1  # A guess, meant to lie well above what daemons take of an idle machine
_NOISE_SECONDS = 0.1  # The kernel counts in ticks of 10 ms for each core and process.
_LEAST_SAMPLED = 0.25  # of the run's CPU time, for its threads' waits to stand for the whole; a guess
_POLLING = 0.2  # of the busiest thread's CPU time, under which a thread only polls; a guess
_SAMPLE_SECONDS = 0.1
_SAMPLING_SHARE = 0.01  # of one core, at most

_Counted = Literal["ours", "theirs", "ran", "queued"]


class Load(Record):
    """What a run met on the machine."""

    lost: float = 0  # the share of the time that it wanted and did not get
    cores: float = 1  # that it wanted, on average

    @property
    def disturbed(self) -> bool:
        return self.lost > DISTURBED

    def is_worse_than(self, other: "Load") -> bool:
        return self.disturbed and (not other.disturbed or self.lost > other.lost + DISTURBED)


@dataclass(frozen=True)
class Usage:
    """Where the time of our cores went during a run, in seconds summed over the cores."""

    wall: float
    busy: float  # with any process
    idle: float
    steal: float  # with other guests of the host, beyond what is usual on it
    own: float  # with the planner, its ranks and their workers
    queued: float | None  # for which our threads were ready and had no core, if that is known

    def load(self) -> Load:
        """Other processes count only as far as our threads waited, and our waits only as far as others ran.

        So neither a process on a spare core nor more workers than cores is a disturbance.
        """
        others = max(0.0, self.busy - self.own)
        queued = max(0.0, others - self.idle) if self.queued is None else self.queued
        taken = min(others, queued) + self.steal * self.own / max(self.busy, self.own, _NOISE_SECONDS)
        wanted = self.own + taken
        return Load(lost=taken / wanted if taken > _NOISE_SECONDS else 0, cores=wanted / self.wall)


def has_room(cores: float, seconds: float) -> bool:
    """Watches the machine for `seconds`, and says whether a run that wants `cores` would have been undisturbed."""
    before = _core_seconds()
    time.sleep(seconds)
    busy, idle, steal = _since(before)
    count = usable_cores()
    free = count * idle / (busy + idle + steal) if idle else 0
    return free >= (1 - DISTURBED) * min(count, max(1, round(cores)))


class Meter:
    """Watches this process and those below it. A thread's waits can be read only while it lives, so it samples them."""

    usage: Usage

    def __enter__(self) -> Self:
        self._strangers = {child.pid for child in psutil.Process().children(recursive=True) if not _serves(child)}
        # By what is counted, then by process or thread. Each keeps its last reading when its owner has ended.
        self._seconds: dict[_Counted, dict[int, float]] = defaultdict(dict)
        self._tree_seconds = self._sample()
        self._at_start = deepcopy(self._seconds)
        self._core_seconds, self._started = _core_seconds(), time.perf_counter()
        self._done, self._sampler = threading.Event(), threading.Thread(target=self._keep_sampling, daemon=True)
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._sampler.join()
        busy, idle, steal = _since(self._core_seconds)
        wall = time.perf_counter() - self._started
        # The tree's total has the ranks that have ended. The samples have the workers that nobody waited for.
        tree = self._sample() - self._tree_seconds
        own = max(tree - sum(self._grown("theirs").values()), sum(self._grown("ours").values()))
        self.usage = Usage(wall=wall, busy=busy, idle=idle, steal=steal, own=own, queued=self._queued_seconds(own))

    def _grown(self, counted: _Counted) -> dict[int, float]:
        before = self._at_start[counted]
        return {owner: seconds - before.get(owner, 0) for owner, seconds in self._seconds[counted].items()}

    def _queued_seconds(self, own: float) -> float | None:
        """Threads that only poll, such as a heartbeat, may wait for a core without holding up the run."""
        ran, queued = self._grown("ran"), self._grown("queued")
        most = max(ran.values(), default=0)
        working = [thread for thread, seconds in ran.items() if seconds > _POLLING * most]
        sampled = sum(ran[thread] for thread in working)
        return own * sum(queued[thread] for thread in working) / sampled if sampled > _LEAST_SAMPLED * own else None

    def _keep_sampling(self) -> None:
        pause = _SAMPLE_SECONDS
        while not self._done.wait(pause):
            before = time.thread_time()
            self._sample()
            pause = max(_SAMPLE_SECONDS, (time.thread_time() - before) / _SAMPLING_SHARE)

    def _sample(self) -> float:
        """Reads all counters. Returns the CPU time of the whole tree, with that of its processes that have ended."""
        planner, total = psutil.Process(), 0.0
        for process in (planner, *planner.children(recursive=True)):
            with suppress(psutil.Error, OSError):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
                if process.pid in self._strangers:
                    self._seconds["theirs"][process.pid] = times.user + times.system
                else:
                    self._seconds["ours"][process.pid] = times.user + times.system
                    self._sample_threads(process.pid)
        return total

    def _sample_threads(self, pid: int) -> None:
        """Linux gives the nanoseconds that each thread has run and has waited for a core."""
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError, ValueError):
                ran, queued, _ = map(int, (thread / "schedstat").read_text().split())
                self._seconds["ran"][int(thread.name)] = ran / 1e9
                self._seconds["queued"][int(thread.name)] = queued / 1e9


def _serves(process: psutil.Process) -> bool:
    """Whether it is the process that forks the ranks. Any other that is older than the run is the caller's."""
    with suppress(psutil.Error):
        return "rampup.engine" in process.cmdline()
    return False


def _since(before: tuple[float, float, float]) -> tuple[float, float, float]:
    """What the cores did since then. The share that a host has stolen all along is part of the machine's speed."""
    busy, idle, steal = (now - then for now, then in zip(_core_seconds(), before, strict=True))
    usual = before[2] / before[0] if before[0] else 0
    return busy, idle, max(0.0, steal - usual * busy)


def _core_seconds() -> tuple[float, float, float]:
    """The busy, idle and stolen time of the cores that we may run on."""
    every = psutil.cpu_times(percpu=True)
    ours = [every[core] for core in core_ids() if core < len(every)]
    busy = sum(core.user + core.nice + core.system for core in ours)
    idle = sum(core.idle + getattr(core, "iowait", 0) for core in ours)
    return busy, idle, sum(getattr(core, "steal", 0) for core in ours)
