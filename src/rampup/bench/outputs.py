"""How an attempt ended and what it measured, from its folder and from what it printed."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rampup.bench.plan import Run
from rampup.bench.results import THROUGHPUT, Attempt
from rampup.runs.folder import RunFolder
from rampup.runs.results import Failure, Result, Timing
from rampup.secrets import redacted

_LAST_BYTES = 2**24
_MOST_METRICS = 50
_THROUGHPUT_NAMES = r"(train[._ ])?(total_ips|throughput|samples_per_second|images_per_second|ips)"


def read_outcome(run: Run, folder: Path, log: Path, status: int | None) -> tuple[Attempt, tuple[float, float] | None]:
    """With the time in which it was measured, if that is not all of it. No status means that its time was up."""
    if status is None:
        return Attempt(status="timed_out", message=f"Its time was up. See {log}."), None
    if status:
        return _failure(run, folder, log, status), None
    if not run.measuring:
        metrics, unmatched = read_metrics(_tail(log), run.patterns)
        if unmatched:
            return Attempt(status="failed", message=f"The pattern for {unmatched[0]} matches no number in {log}."), None
        return Attempt(status="completed", metrics=metrics), None
    if run.measuring.trains:
        RunFolder(folder).remove_checkpoints()
        return _trained(Result.read(RunFolder(folder).result), "target" in run.measuring.changes), None
    timing = Timing.read(RunFolder(folder).result)
    return Attempt(status="completed", **timing.model_dump(exclude={"window"})), timing.window


def _failure(run: Run, folder: Path, log: Path, status: int) -> Attempt:
    for failure in [Failure.read(path) for path in sorted(folder.glob("*failure.json")) if path.stat().st_size]:
        if failure.kind in ("unsupported", "out_of_memory"):
            return Attempt(status=failure.kind, message=failure.message)
    if status in (-9, 137):
        return Attempt(status="out_of_memory", message=f"It was killed, most likely for want of memory. See {log}.")
    lines = _tail(log)[-20_000:].strip().splitlines() or [""]
    errors = [line for line in lines if re.search("(?i)error|out of memory", line)] or lines
    ours = [line.removeprefix("Error: ") for line in errors if run.measuring and line.startswith("Error: ")]
    said = ours[0] if ours else f"It ended with status {status}: {errors[-1]}"
    is_memory = re.search("(?i)(out|want) of memory", said)
    return Attempt(status="out_of_memory" if is_memory else "failed", message=f"{said[:300].rstrip('.')}. See {log}.")


def _trained(result: Result, to_target: bool) -> Attempt:
    if result.status != "completed" or (to_target and result.stopped_by != "target"):
        message = result.message or "It did not reach the target."
        return Attempt(status="failed", message=message, machine=result.machine)
    metrics = result.model_dump(include={THROUGHPUT, "peak_memory_bytes"})
    metrics["seconds_to_target" if to_target else "wall_seconds"] = result.seconds
    about = result.model_dump(include={"identity", "machine", "data_label"})
    return Attempt(status="completed", metrics=metrics, **about)


def _tail(log: Path) -> str:
    with suppress(OSError), log.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - _LAST_BYTES))
        return redacted(file.read().decode(errors="replace"))
    return ""


def read_metrics(text: str, patterns: Mapping[str, str]) -> tuple[dict[str, float], list[str]]:
    """The last match of each pattern, and the names of those with none. Without patterns, the numbers in its JSON."""
    if not patterns:
        return _from_json(text), []
    found = {}
    for name, pattern in patterns.items():
        with suppress(IndexError, ValueError):
            number = re.findall(pattern, text, re.MULTILINE)[-1]
            if math.isfinite(value := float(re.sub(r",(?=\d{3}\b)", "", number))):
                found[name.replace("-", "_")] = value
    return found, [name for name in patterns if name.replace("-", "_") not in found]


def _from_json(text: str) -> dict[str, float]:
    """Objects that start a line, as NVIDIA's DLLogger also writes them. Later values replace earlier ones."""
    found: dict[str, float] = {}
    for match in re.finditer(r"^(?:DLLL )?(?=\{)", text, re.MULTILINE):
        with suppress(ValueError, RecursionError):
            content: Any = json.JSONDecoder().raw_decode(text[match.end() : match.end() + 2**16])[0]
            content = content["data"] if match[0] and isinstance(content.get("data"), dict) else content
            numbers = {key: value for key, value in content.items() if type(value) in (int, float)}
            found |= {key: value for key, value in numbers.items() if abs(value) < 1e300}
    for line in re.findall(r"^DLL .*", text, re.MULTILINE):  # its form for terminals
        found |= {name: float(value) for name, value in re.findall(r"([\w.]+) : (-?\d+(?:\.\d+)?)\b", line)}
    speeds = [value for name, value in found.items() if re.fullmatch(_THROUGHPUT_NAMES, name)]
    return ({THROUGHPUT: speeds[-1]} if speeds else {}) | dict(list(found.items())[-_MOST_METRICS:])
