"""Noticing a hung rank: deciding from the heartbeats whether a run has stalled, and whose fault that is."""

import time
from collections import Counter

from rampup.faults.heartbeat import BACKWARD, LONGEST_EXCUSE_SECONDS, WAITING, Beat, beat_seconds, read_beats
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure
from rampup.wording import first_few

_LONGEST_TICK_SECONDS = 2  # A longer gap between two looks is a suspended job or a sleeping laptop.
_LIMIT_BEFORE_A_BEAT = 5  # It only sets how often to look until the ranks have started.
_COLLECTIVE_PARTS = (WAITING, BACKWARD)


class Watchdog:
    """It compares beats with earlier beats on its own clock, so the hosts' clocks need not agree."""

    def __init__(self, folder: RunFolder, size: int) -> None:
        self._folder, self._size = folder, size
        self._beats: dict[int, Beat] = {}
        self._beat_at: dict[int, float] = {}
        self._clock = self._moved_at = self._due = 0.0
        self._looked = time.monotonic()

    def verdict(self) -> Failure | None:
        """Gives the failure, once the run has stalled. Ask about once a second or more."""
        before, self._looked = self._looked, time.monotonic()
        self._clock += min(self._looked - before, _LONGEST_TICK_SECONDS)
        if self._clock < self._due:
            return None
        self._read_beats()
        limit = min((beat.stall_seconds for beat in self._beats.values()), default=_LIMIT_BEFORE_A_BEAT)
        self._due = self._clock + min(beat_seconds(limit) / 2, max(1, self._size / 10))
        still = self._clock - self._moved_at
        if not self._beats or still < limit:
            return None
        message = self._accusation(limit, still)
        return Failure(kind="failed", message=message, time=time.time()) if message else None

    def _read_beats(self) -> None:
        """Notes when each rank last beat, and when any last moved on."""
        beats = read_beats(self._folder, self._size)
        for rank, beat in beats.items():
            earlier = self._beats.get(rank)
            if earlier is None or beat.number != earlier.number:
                self._beat_at[rank] = self._clock
            if earlier is None or beat.marks != earlier.marks:
                self._moved_at = self._clock
        self._beats = beats

    def _accusation(self, limit: float, still: float) -> str | None:
        """Blames a rank that no longer beats, or else the one that is furthest behind, unless it has an excuse."""
        beats = self._beats.values()
        silent = [beat for beat in beats if self._clock - self._beat_at[beat.rank] >= limit / 2]
        least = min(beat.marks for beat in beats)
        suspects = silent or [beat for beat in beats if beat.marks == least]
        if any(beat.excused for beat in suspects) and still < max(limit, LONGEST_EXCUSE_SECONDS):
            return None
        return self._silent(silent[0], still) if silent else self._stalled(suspects, still)

    def _silent(self, beat: Beat, seconds: float) -> str:
        return (
            f"{beat.who} has given no sign of life for {seconds:.0f} s, since step {beat.step:,}. It is frozen, stuck "
            f"in native code, or its node is down.{last_stack(self._folder, beat.rank)}"
        )

    def _stalled(self, suspects: list[Beat], seconds: float) -> str:
        stacks = Counter(beat.stack for beat in suspects)
        beat = min(suspects, key=lambda each: (each.part in _COLLECTIVE_PARTS, stacks[each.stack]))
        advice = "If it only needs more time, raise stall_seconds."
        if self._size > 1 and beat.part in _COLLECTIVE_PARTS and (beat.part == WAITING or len(stacks) == 1):
            hosts = sorted({each.host for each in self._beats.values()})
            cause = f"the network between {first_few(hosts)} is down, or " if len(hosts) > 1 else ""
            advice = f"All ranks are alive and waiting for each other: {cause}the model differs between ranks. {advice}"
        return f"{beat.who} has stalled for {seconds:.0f} s at step {beat.step:,}, {beat.part}. {advice}\n{beat.stack}"


def last_stack(folder: RunFolder, rank: int) -> str:
    """What Python's fault handler wrote for a rank that crashed or froze, if anything."""
    try:
        text = folder.fault(rank).read_text(errors="replace").strip()
    except OSError:
        return ""
    blocks = [block for block in text.split("\n\n") if "\n  File" in block] or [""]  # by thread, the main one last
    chosen = next((block for block in blocks if block.startswith("Current thread")), blocks[-1])
    frames = [line for line in chosen.splitlines() if line.startswith("  File")]
    return "\nIts stack, most recent call first:\n" + "\n".join(frames[:12]) if frames else ""
