"""A rank's sign of life: the loop marks where it is, and a thread writes that to the run folder every few seconds.

`watchdog.py` reads these beats and notices a hung rank.
"""

import faulthandler
import gc
import socket
import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from rampup.errors import InputError, RunError
from rampup.recipe import Recipe
from rampup.runs.files import Stored
from rampup.runs.folder import RunFolder
from rampup.secrets import redacted

# The parts of a run that the watchdog tells apart
READING = "reading data"
BACKWARD = "in the backward pass"
WAITING = "waiting for the other ranks"
EVALUATING = "evaluating"
SAVING = "saving"

LONGEST_EXCUSE_SECONDS = 3600  # for loading, compiling or saving. A guess at the slowest that is still healthy.

_COMPILER = ("_dynamo/convert_frame", "_inductor/compile_fx", "_inductor/async_compile")
_SHOWN_FRAMES = 12


class Beat(Stored):
    rank: int
    host: str
    number: int  # of this beat
    marks: int  # how many parts of the run the rank has begun. All ranks go through the same parts.
    step: int
    part: str
    excused: bool  # Loading, compiling and saving may take longer than the limit.
    stall_seconds: float
    stack: str = ""  # once the rank has stood still for a beat

    @property
    def who(self) -> str:
        return f"Rank {self.rank} on {self.host}"


def beat_seconds(stall_seconds: float) -> float:
    return min(stall_seconds / 5, 30)


def read_beats(folder: RunFolder, size: int) -> dict[int, Beat]:
    beats = {}
    for rank in range(size):
        with suppress(InputError):  # It has not started yet, or it has finished.
            beats[rank] = Beat.read(folder.beat(rank))
    return beats


class Heartbeat:
    """A mark costs a few assignments. Without `beating`, nobody looks at them."""

    def __init__(self) -> None:
        self.stall_seconds = Recipe().stall_seconds
        self.step = 0
        self.reading_step = 0  # Data may be read a few steps ahead.
        self._marks, self._part, self._excused = 0, "starting", True
        self._wake = threading.Event()

    def mark(self, part: str, excused: bool = False) -> None:
        """Says what this rank is about to do. All ranks must make the same marks."""
        was_excused = self._excused
        self._marks, self._part, self._excused = self._marks + 1, part, excused
        if was_excused and not excused:  # If this rank froze now, its last word would excuse it.
            self._wake.set()

    def set_limit(self, stall_seconds: float) -> None:
        self.stall_seconds = stall_seconds
        self._wake.set()

    @contextmanager
    def beating(self, folder: RunFolder, rank: int) -> Iterator[None]:
        """The files stay after an error, for whoever looks for its cause."""
        done = False

        def beat() -> None:
            marks, number = -1, 0
            while not done:
                # This fires, without the interpreter's lock, only if something keeps this thread from coming back.
                faulthandler.dump_traceback_later(self.stall_seconds * 0.7, file=faults)
                number += 1
                with suppress(RunError):  # A full disk is reported by the loop.
                    self._beat(rank, number, still=marks == self._marks).write(folder.beat(rank), durable=False)
                marks = self._marks
                self._wake.wait(beat_seconds(self.stall_seconds))
                self._wake.clear()

        with folder.fault(rank).open("w") as faults:
            was_enabled = faulthandler.is_enabled()
            if not was_enabled:
                faulthandler.enable(faults)
            (thread := threading.Thread(target=beat, name="rampup-heartbeat", daemon=True)).start()
            try:
                yield
            finally:
                done = True
                self._wake.set()
                thread.join()
                faulthandler.cancel_dump_traceback_later()
                if not was_enabled:
                    faulthandler.disable()
        folder.beat(rank).unlink(missing_ok=True)
        folder.fault(rank).unlink(missing_ok=True)

    def _beat(self, rank: int, number: int, still: bool) -> Beat:
        frames = _current_frames()
        main = frames[threading.main_thread().ident or 0]
        readers = [frames.get(each.ident or 0) for each in threading.enumerate() if each.name == "rampup-prefetch"]
        compiling = any(
            part in frame.f_code.co_filename for frame, _ in traceback.walk_stack(main) for part in _COMPILER
        )
        reading = self._part == READING
        readers = readers if self._part in (READING, EVALUATING) else []
        threads = {"Its stack": main} | {f"Its reading thread {n}": each for n, each in enumerate(readers, 1)}
        return Beat(
            rank=rank,
            host=socket.gethostname(),
            number=number,
            marks=self._marks,
            step=max(self.step, self.reading_step) if reading else self.step,
            part=self._part,
            excused=self._excused or compiling,
            stall_seconds=self.stall_seconds,
            stack="\n".join(_stack(title, frame) for title, frame in threads.items() if still and frame),
        )


def _current_frames() -> dict[int, FrameType]:
    """Python 3.11 holds a lock meanwhile that a finalizer may need, so a collection here could hang the process."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        return sys._current_frames()
    finally:
        if collecting:
            gc.enable()


def _stack(title: str, frame: FrameType) -> str:
    lines = "".join(traceback.format_stack(frame, _SHOWN_FRAMES)).rstrip()
    return redacted(f"{title}, most recent call last:\n{lines}")
