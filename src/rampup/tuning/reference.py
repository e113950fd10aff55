"""The prototype's runs, against which everything else is judged."""

import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Description, Result
from rampup.runs.spec import OBJECT, RunSpec, split_reference
from rampup.tuning.clock import Run, held_up, read_events
from rampup.tuning.load import Load
from rampup.tuning.trainable import Trainable
from rampup.wording import settings_text

_POINTS_ON_CURVE = 8


def evaluated_often(prototype: Recipe) -> Recipe:
    """The time to reach a quality is read off the curve, so a coarse curve would flatter the speed-up."""
    halvings = max(0, math.ceil(math.log2(prototype.eval_every * _POINTS_ON_CURVE / prototype.epochs)))
    return prototype.replace(eval_every=prototype.eval_every / 2**halvings)


def read_references(paths: Sequence[Path], ours: Trainable, workload: Description) -> list[Run]:
    """Finished `train` runs, each checked to be this very prototype on this data and this kind of machine."""
    runs: list[Run] = []
    for path in paths:
        folder = RunFolder(path)
        result, theirs = Result.read(folder.result), RunSpec.read(folder.spec)
        if problem := _mismatch(result, theirs, ours, workload, runs[0].result if runs else result):
            raise InputError(f"{path} cannot serve as a reference: {problem}. Leave it out, and it is run anew.")
        if any(run.result.seed == result.seed for run in runs):
            raise InputError(f"{path} repeats seed {result.seed}. Each reference needs a seed of its own.")
        events = read_events(folder)
        runs.append(Run(result, events, Load(lost=held_up(result, events))))
    return runs


def _mismatch(run: Result, theirs: RunSpec, ours: Trainable, workload: Description, first: Result) -> str | None:
    if run.status != "completed" or not run.recipe or not run.machine or not first.recipe:
        return f"its status is {run.status!r}"
    if change := difference(run.identity.without_recipe(), workload.identity, ours.same_code):
        return f"since it ran, {change}"
    if asked := ours.asked_otherwise(theirs):
        return f"it ran with {asked}"
    is_own_code = theirs.workload == OBJECT or split_reference(theirs.workload)[0]
    if run.format == 1 and is_own_code and not ours.same_code:
        return "it does not record its code (if that is unchanged, add --same-code)"
    if "test" not in run.metrics:
        return "it has no test score"
    if changes := run.recipe.changes_from(workload.recipe.replace(eval_every=first.recipe.eval_every)):
        return f"unlike the prototype it has {settings_text(changes)}"
    if (run.machine.device, run.machine.cores) != (workload.machine.device, workload.machine.cores):
        return f"it was timed on {run.machine.device} with {run.machine.cores} cores"
    return None


def warnings_about(given: Sequence[Result]) -> list[str]:
    if not given or not (recipe := given[0].recipe) or evaluated_often(recipe) == recipe:
        return []
    return [
        f"The reference runs have only {len(given[0].curve)} evaluation(s) each, which can overstate the speed-up. "
        f"Train them with --set eval_every={evaluated_often(recipe).eval_every:g}."
    ]


def mean_and_noise(runs: Sequence[Result], split: str) -> tuple[float, float]:
    scores = [run.score(split) for run in runs]
    return statistics.fmean(scores), statistics.stdev(scores)
