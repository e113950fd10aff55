"""Sending a run to MLflow, TensorBoard or Weights & Biases. Each is a process of its own, so it cannot fail the run."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from rampup.errors import unknown
from rampup.extras import require_extras
from rampup.runs.tail import Tail
from rampup.secrets import redacted

TRACKERS = ("mlflow", "tensorboard", "wandb")
CATCHING_UP = ("mlflow",)  # They can tell what they have of a run, so they are offered all of it.

_PATIENCE_SECONDS = 120


def checked_trackers(names: Sequence[str]) -> list[str]:
    names = [names] if isinstance(names, str) else names
    for name in names:
        if name not in TRACKERS:
            raise unknown("tracker", name, TRACKERS)
        require_extras([name], f"--track {name}")
    return list(dict.fromkeys(names))


@contextmanager
def tracked(
    folder: Path, names: Sequence[str], say: Callable[[str], None], variables: Mapping[str, str] | None = None
) -> Iterator[Callable[..., None]]:
    """The trackers follow the folder's events from now on. Gives a function that takes `config` and `summary`."""
    environment = {**os.environ, **(variables or {})}
    start = str(Tail(folder / "metrics.jsonl").position)
    streams: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-P", "-m", "rampup.report.trackers", str(folder), start]
    processes = {
        name: subprocess.Popen([*command, name], env=environment, start_new_session=True, **streams) for name in names
    }
    ending: dict[str, Any] = {}
    try:
        yield ending.update
    finally:
        for name, process in processes.items():
            problem = b"it did not finish in time"
            with suppress(subprocess.TimeoutExpired):
                problem = process.communicate(json.dumps(ending).encode(), _PATIENCE_SECONDS)[0].strip()
            process.kill()
            if process.wait():
                text = problem.decode(errors="replace")
                if key := environment.get("WANDB_API_KEY"):
                    text = text.replace(key, "(the key)")
                say(f"Warning: the run is not in {name}, since {redacted(text)[:300]}")
