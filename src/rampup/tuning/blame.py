"""Whose fault a failed trial is. Of a failure in another process or an earlier search, only the text is known."""

import re
from typing import Literal

from rampup.runs.results import Measurement

Blame = Literal["recipe", "passing", "unknown"]

_SYSTEM_ERRORS = (
    r"\[Errno -?\d+\]|\b(OS|BlockingIO|BrokenPipe|Connection\w*|FileNotFound|Interrupted|Permission|Timeout)Error\b"
)
_DISKS = r"Cannot (read|write) |Stale file handle|Input/output error|disk that holds .* is full"
_RANKS = r"has stalled for|no sign of life|lost its connection|srun failed|process that starts the ranks"
_PASSING = re.compile("|".join((_SYSTEM_ERRORS, _DISKS, _RANKS)))
# A compiler and decode workers can run into the system's limits every time, and then the setting is at fault.
_LIMITS = re.compile(r"InductorError|BackendCompilerFailed|Too many open files|shared memory")
_EXCEPTION = re.compile(r"(^|line \d+: |\. )[A-Z]\w+: ")  # as `faults.exceptions.locate` words one


def blame(message: str, out_of_memory: bool = False) -> Blame:
    """A rank that was killed is "unknown": the kernel does that for want of memory, and so do people and schedulers."""
    if out_of_memory:
        return "unknown" if " was killed " in message else "recipe"
    return "passing" if _PASSING.search(message) and not _LIMITS.search(message) else "unknown"


def is_in_doubt(measurement: Measurement) -> bool:
    """Whether a probe's variant failed in another way than by want of memory or by rampup's refusal of a setting."""
    message = measurement.message or ""
    return measurement.status == "failed" and bool(_PASSING.search(message) or _EXCEPTION.search(message))
