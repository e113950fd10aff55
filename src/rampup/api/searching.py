"""A search in its folder: the files that it leaves, and what a scheduler's signal does to it."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rampup.api.runner import Runner
from rampup.errors import RunError
from rampup.faults.signals import NOTICES, is_preemption, stop_requests
from rampup.recipe.file import recipe_text
from rampup.report.tracking import tracked
from rampup.runs.files import write_text
from rampup.runs.folder import RunFolder, claim
from rampup.runs.spec import RunSpec
from rampup.tuning.outcome import Outcome
from rampup.tuning.scale import scale
from rampup.tuning.trainable import Request
from rampup.tuning.trial_folders import finished_trials


def run_search(
    request: Request, spec: RunSpec, path: Path, resume: bool, trackers: Sequence[str], runner: Runner
) -> dict[str, Any]:
    with claim(path, spec, resume) as folder, _requeued_if_preempted(folder):
        runner.say(f"Writing to {folder.path}. After an interruption, repeat with --out there and --resume.")
        outcome = scale(request, folder, runner)
        _store(outcome, folder, trackers, runner)
        return folder.returned(outcome)


def _store(outcome: Outcome, folder: RunFolder, trackers: Sequence[str], runner: Runner) -> None:
    from rampup.report.page import render  # Matplotlib takes long to import.

    is_unchanged = outcome.offered == outcome.workload.recipe
    whose = "The prototype's recipe, unchanged." if is_unchanged else "Confirmed by rampup scale."
    if (command := outcome.workload.command) is None:
        write_text(folder.path / "recipe.yaml", recipe_text(outcome.offered, f"{whose}\n{outcome.summary}"))
    outcome.write(folder.outcome)
    write_text(folder.path / "report.html", render(outcome))
    with tracked(folder.path, trackers, runner.say) as record:
        summary = outcome.model_dump(mode="json", include={"speedup", "comparison", "search_seconds"})
        settings = command.values(outcome.offered) if command else outcome.offered.model_dump()
        record(config={"verdict": outcome.verdict, **settings}, summary=summary)


@contextmanager
def _requeued_if_preempted(folder: RunFolder) -> Iterator[None]:
    """An unfinished trial starts anew, so a search that has finished none since the last time would never end."""
    before = finished_trials(folder)
    with stop_requests(NOTICES) as signals:
        try:
            yield
        except KeyboardInterrupt:
            if not is_preemption(signals):
                raise
            if finished_trials(folder) == before:
                raise RunError("Time was up before one more trial had finished. Resume with a longer limit.") from None
            if "SLURM_JOB_ID" in os.environ:
                write_text(folder.requeue, "")
            raise RunError(
                f"Stopped by a signal. The finished trials are kept in {folder.path} for --resume."
            ) from None
