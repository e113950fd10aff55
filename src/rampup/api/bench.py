"""`rampup bench`."""

import shlex
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rampup.api.request import build_spec, command_line
from rampup.api.runner import Runner
from rampup.bench.init_file import starter_file
from rampup.bench.plan import Workloads
from rampup.bench.sweep import Sweeper
from rampup.errors import InputError
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers
from rampup.runs.files import write_text


def init(path: Path) -> None:
    if path.exists():
        raise InputError(f"{path} exists already. Give another name, or remove it.")
    write_text(path, starter_file(shlex.quote(path.name)))


def bench(
    path: Path,
    out: Path | None,
    dry_run: bool,
    retry: bool,
    track: Sequence[str],
    display: Display,
    built_in: bool = False,
    same_code: bool = False,
) -> dict[str, Any]:
    """Does what is left of the file's runs. Returns the content of `sweep.json`, or for a dry run the plan."""
    with closing(Runner("bench", display)) as runner:
        sweeper = Sweeper(path, out, built_in, Workloads(build_spec, command_line, runner.describe), display)
        wandb = sweeper.attempts.file.wandb
        trackers = checked_trackers([*track, "wandb"] if wandb and wandb.active else track)
        if dry_run:
            return {"status": "dry_run", "runs": sweeper.plan()}
        sweep = sweeper.run(runner.executor, trackers, retry, same_code)
    return {**sweep.model_dump(mode="json"), "out": str(sweeper.out)}
