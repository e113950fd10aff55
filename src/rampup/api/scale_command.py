"""`rampup scale -- COMMAND`."""

import math
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from rampup.api.request import PathLike, require_alone, require_seed
from rampup.api.runner import Runner
from rampup.api.searching import run_search
from rampup.distributed.allocation import allocated_nodes
from rampup.durations import parse_duration
from rampup.errors import InputError
from rampup.recipe.recipe import checked_settings
from rampup.report.live import Display
from rampup.report.tracking import checked_trackers
from rampup.runs.command import Command
from rampup.runs.folder import RunFolder, out_path, require_free
from rampup.runs.spec import RunSpec
from rampup.secrets import hidden_words, shell_line
from rampup.tuning.trainable import Request, TrainableCommand
from rampup.tuning.verdict import absolute_margin


def scale_command(
    words: Sequence[str | Path],
    *,
    valid: str,
    test: str | None = None,
    lower_is_better: bool = False,
    timeout: str | float | None = None,
    stall_seconds: float | None = None,
    nodes: int | None = None,
    margin: str | float | None = None,
    budget: str | float | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    resume: bool = False,
    same_code: bool = False,
    dry_run: bool = False,
    track: Sequence[str] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Does the job of `scale` for a script that stays as it is. The winning line is the result's `winner_command`.

    Args:
        words: The command, with marks such as `{lr=0.001}` and `{seed}`.
        valid: A regular expression with one group. Its last match in the output is the run's validation score.
        test: The same for the test score, which the search never sees. The default is the validation score.
        lower_is_better: The scores are errors or losses.
        timeout: The time limit of each run, in seconds or as in "30m".
        stall_seconds: A run that neither prints nor computes for so long is ended.
    """
    spec = command_spec(words, valid, test, lower_is_better, timeout, stall_seconds, budget, seed, same_code)
    assert spec.command is not None
    require_alone("scale")
    absolute_margin("1%" if margin is None else margin, 1)
    runner, trackers = Runner(None, Display(quiet)), checked_trackers(track)
    most_nodes = max(1, allocated_nodes()) if nodes is None else nodes
    runner.require(1, most_nodes)
    flags = {"valid": valid, "test": test, "timeout": timeout, "nodes": nodes, "margin": margin, "budget": budget}
    given = [f"--{name}={value}" for name, value in (flags | {"seed": seed or None}).items() if value is not None]
    given += ["--lower-is-better"] * lower_is_better + [f"--set=stall_seconds={stall_seconds}"] * bool(stall_seconds)
    request = Request(
        trainable=TrainableCommand(spec),
        command=shell_line(["rampup", "scale", *given, "--", *spec.command.words]),
        nodes=most_nodes,
        margin=margin,
        budget_seconds=spec.command.budget_seconds or math.inf,
    )
    path = out_path(out, spec.workload, "scale", resume)
    with closing(runner):
        if not dry_run:
            return run_search(request, spec, path, resume, trackers, runner)
        require_free(RunFolder(path), spec, resume)
        today = spec.command.line_for(spec.command.prototype, seed)
        return {"status": "dry_run", "prototype_command": today, "marks": spec.command.marks}


def command_spec(
    words: Sequence[str | Path],
    valid: str,
    test: str | None = None,
    lower_is_better: bool = False,
    timeout: str | float | None = None,
    stall_seconds: float | None = None,
    budget: str | float | None = None,
    seed: int = 0,
    same_code: bool = False,
) -> RunSpec:
    """Finds every mistake that shows without a run."""
    if isinstance(words, str) or not words:
        raise InputError("Give the command as a list of words, as in ['python', 'train.py', '--seed', '{seed}'].")
    require_seed(seed)
    command = Command(
        words=hidden_words(list(map(str, words))),
        valid=valid,
        test=test,
        lower_is_better=lower_is_better,
        timeout_seconds=None if timeout is None else parse_duration(timeout, "timeout"),
        budget_seconds=None if budget is None else parse_duration(budget, "budget"),
    )
    command.require_sound()
    settings = {} if stall_seconds is None else checked_settings({"stall_seconds": stall_seconds})
    return RunSpec(
        kind="scale", workload=command.name, command=command, settings=settings, seed=seed, same_code=same_code
    )
