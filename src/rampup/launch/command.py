"""One run of a user's command: its words go to no shell, and its output is read for scores."""

import math
import os
import re
import shutil
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NoReturn

import psutil

from rampup.distributed.allocation import allocated_nodes
from rampup.errors import InputError, OutOfMemoryError, RunError
from rampup.faults.signals import stop_requests
from rampup.launch.command_description import identity_of
from rampup.launch.script import runnable
from rampup.launch.slurm.steps import PYTHON_VARIABLE, as_a_step
from rampup.launch.watched import Ended, run_watched
from rampup.recipe import Recipe
from rampup.runs.command import Command
from rampup.runs.folder import RunFolder
from rampup.runs.results import Evaluation, Result, Status
from rampup.runs.spec import RunSpec
from rampup.secrets import revealed
from rampup.wording import duration

# All are guesses.
_FIRST_LIMIT_SECONDS = 24 * 3600
_LIMIT_IN_RUNS, _LIMIT_SLACK_SECONDS = 3, 60  # once the prototype has run
_GRACE_SECONDS = 5  # in which srun ends its task
_IDLE_SHARE = 0.01  # of one core, under which a command does no work
_SHOWN_LINES, _SHOWN_CHARACTERS = 8, 300
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


def run_command(folder: RunFolder, spec: RunSpec, first_node: int | None = None) -> None:
    """Leaves a `Result`, or raises with the end of the log. At the spec's `max_seconds` it stops at its next score."""
    assert spec.command is not None
    assert isinstance(spec.recipe, dict)
    command, recipe = spec.command, Recipe(**spec.recipe)
    out = folder.path / "out"
    if "out" in command.marks:
        out.mkdir(exist_ok=True)
    words = revealed(command.words_for(recipe, spec.seed, out))
    words = words if PYTHON_VARIABLE in os.environ else runnable(words)
    is_step = (
        allocated_nodes() > 0 and "SLURM_STEP_ID" not in os.environ and words[0] != "srun" and shutil.which("srun")
    )
    watch = _Watch(command, spec.max_seconds or math.inf, math.inf if is_step else recipe.stall_seconds)
    limit = _time_limit(command, folder)
    with stop_requests() as requests:
        try:
            ended = run_watched(
                as_a_step(words, first_node) if is_step else words,
                folder.output,
                {"PYTHONUNBUFFERED": "1", **os.environ},
                stop=lambda: bool(requests) or watch.is_over or watch.is_stalled,
                timeout_seconds=limit,
                grace_seconds=_GRACE_SECONDS if is_step else 0,
                sample=watch.note_work,
                on_line=watch.read,
            )
        except OSError as error:
            raise InputError(f"{words[0]} cannot be started: {error.strerror}. Check the command.") from None
        if requests:
            raise KeyboardInterrupt
    if ended.status != 0 and not (ended.status is None and watch.is_over):
        _raise_failure(folder, ended, watch, limit)
    _result(folder, spec, recipe, ended, watch).write(folder.result)


@dataclass
class _Watch:
    """Follows what the command prints, and whether it works."""

    command: Command
    max_seconds: float
    stall_seconds: float
    valid: list[tuple[float, str]] = field(default_factory=list)  # each match, with its time
    test: str | None = None
    is_over: bool = False
    is_stalled: bool = False
    _started: float = field(default_factory=time.monotonic)
    _alive_at: float = field(default_factory=time.monotonic)
    _cpu_seconds: float = 0  # by then

    def read(self, line: str, printed_at: float) -> None:
        self._alive_at = time.monotonic()
        line, seconds = _COLOURS.sub("", line), printed_at - self._started
        for text in re.findall(self.command.valid, line):
            self.valid.append((seconds, text))
            self.is_over = seconds > self.max_seconds
        for text in re.findall(self.command.test, line) if self.command.test else ():
            self.test = text

    def note_work(self, processes: list[psutil.Process]) -> None:
        now = time.monotonic()
        with suppress(psutil.Error):
            cpu_seconds = sum(sum(each.cpu_times()[:4]) for each in processes)
            if abs(cpu_seconds - self._cpu_seconds) > _IDLE_SHARE * self.stall_seconds:
                self._alive_at, self._cpu_seconds = now, cpu_seconds
        self.is_stalled = now - self._alive_at > self.stall_seconds


def _time_limit(command: Command, folder: RunFolder) -> float:
    if command.timeout_seconds:
        return command.timeout_seconds
    if longest := max((each.seconds for each in _references(folder)), default=0):
        return _LIMIT_IN_RUNS * longest + _LIMIT_SLACK_SECONDS
    return command.budget_seconds or _FIRST_LIMIT_SECONDS


def _references(folder: RunFolder) -> list[Result]:
    """Gives the prototype's runs beside this one."""
    return list(filter(None, map(Result.read_if_sound, folder.path.parent.glob("reference-*/result.json"))))


def _raise_failure(folder: RunFolder, ended: Ended, watch: _Watch, limit: float) -> NoReturn:
    if watch.is_stalled:
        what = (
            f"hangs: for {duration(watch.stall_seconds)} it has neither printed nor computed. If it may wait that "
            "long, raise --set stall_seconds."
        )
    elif ended.status is None:
        what = f"hangs or is too slow: it had not ended at its time limit of {duration(limit)}. --timeout sets another."
    else:
        what = f"failed with exit status {ended.status}." if ended.status > 0 else f"died of signal {-ended.status}."
    ending = _ending(folder)
    kind = (
        OutOfMemoryError if re.search("out of memory|OutOfMemory|MemoryError|ResourceExhausted", ending) else RunError
    )
    raise kind(f"The command {what} {ending}\nThe whole log is {folder.output}.")


def _result(folder: RunFolder, spec: RunSpec, recipe: Recipe, ended: Ended, watch: _Watch) -> Result:
    """Each match of `--valid` counts as one step, and as an equal part of the samples. The last ends with the run."""
    command, scores = watch.command, {}
    status: Status = "out_of_time"
    message: str | None = f"Stopped at its time limit, after {duration(ended.seconds)}."
    if ended.status == 0:
        scores["valid"] = _score(folder, "--valid", command.valid, watch.valid[-1][1] if watch.valid else None)
        if spec.score == "test":
            scores["test"] = _score(folder, "--test", command.test, watch.test) if command.test else scores["valid"]
        is_finite = all(map(math.isfinite, scores.values()))
        status = "completed" if is_finite else "diverged"
        message = None if is_finite else f"Its score is not a finite number. {_ending(folder)}"
    samples, count = round(recipe.epochs * command.rows), len(watch.valid)
    if ended.status is None:
        samples = samples * count // max([count, *(each.steps for each in _references(folder))])
    curve = [
        Evaluation(
            step=step,
            samples=max(1, samples * step // count),
            seconds=ended.seconds if step == count and ended.status == 0 else seconds,
            quality=_number(text),
            train_loss=math.nan,
            metrics={"score": _number(text)},
        )
        for step, (seconds, text) in enumerate(watch.valid, 1)
    ]
    return Result(
        identity=identity_of(command, with_configuration=False),
        status=status,
        message=message,
        metrics={split: {"score": value} for split, value in scores.items()},
        quality_measure="score",
        direction=-1 if command.lower_is_better else 1,
        seconds=ended.seconds,
        train_seconds=ended.seconds,
        samples=samples,
        steps=count,
        peak_memory_bytes=ended.peak_memory_bytes,
        seed=spec.seed,
        recipe=recipe,
        curve=curve,
    )


def _score(folder: RunFolder, flag: str, pattern: str, text: str | None) -> float:
    if text is None:
        raise InputError(f"{flag} '{pattern}' matches no line that the command printed. Correct it. {_ending(folder)}")
    try:
        return float(text)
    except ValueError:
        raise InputError(
            f"{flag} '{pattern}' last matched {text[:_SHOWN_CHARACTERS]!r}, which is no number. Put its parentheses "
            f"around the number alone. {_ending(folder)}"
        ) from None


def _number(text: str) -> float:
    with suppress(ValueError):
        return float(text)
    return math.nan


def _ending(folder: RunFolder) -> str:
    with folder.output.open(errors="replace") as log:
        lines = deque((line.rstrip()[-_SHOWN_CHARACTERS:] for line in log if line.strip()), _SHOWN_LINES)
    return "\n  ".join(["Its log ends with:", *lines]) if lines else "It printed nothing."
