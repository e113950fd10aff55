"""The prototype as `scale` knows it: its recipe, its runs so far, and how long one takes."""

import itertools
import math
import statistics
from collections.abc import Sequence
from pathlib import Path

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.schedule import in_epochs
from rampup.runs.folder import RunFolder
from rampup.runs.identity import difference
from rampup.runs.results import Description, Measurement, Result
from rampup.runs.spec import OBJECT, RunSpec, split_reference
from rampup.runs.throughput import seconds_for
from rampup.tuning import summary
from rampup.tuning.clock import Run, held_up, no_slower_than, read_events
from rampup.tuning.load import Load
from rampup.tuning.trainable import Request, Trainable
from rampup.tuning.trials import Probed, Trials
from rampup.tuning.verdict import absolute_margin, learns, mean_and_noise
from rampup.wording import counted, settings_text

_POINTS_ON_CURVE = 8


class Prototype:
    """Making one checks the margin and the given references, and times a few steps, or a command's first run."""

    def __init__(self, request: Request, trials: Trials, workload: Description) -> None:
        self._request, self._trials, self.workload = request, trials, workload
        self.margin_given = workload.margin if request.margin is None else request.margin
        absolute_margin(self.margin_given, 1)
        self.runs = _read_references(request.references, request.trainable, workload)
        given = self.runs[0].result.recipe if self.runs else None
        self.recipe: Recipe = (
            _evaluated_often(in_epochs(workload.recipe, workload.rows["train"]))
            if given is None
            else in_epochs(given, workload.rows["train"])
        )
        self._probed = None if workload.command else self._probe(insist=False)
        if workload.command:
            self.add_run()

    @property
    def profile(self) -> Measurement | None:
        """A command has none."""
        return self._probed.measurements[0] if self._probed else None

    @property
    def doubt(self) -> str:
        """What to add to a sentence that rests on the few steps that were timed."""
        is_disturbed = (self._probed or self.runs[0]).load.disturbed
        return " Other work kept the machine busy, so it may take far less." if is_disturbed else ""

    @property
    def estimated_seconds(self) -> float:
        """Of one run, from the few steps that were timed."""
        return self._estimate(self.profile) if self.profile else self.runs[0].result.seconds

    @property
    def results(self) -> list[Result]:
        """Its runs, the disturbed ones at the best pace that any has shown."""
        paces = [run.pace for run in self.runs]
        if self.profile and all(run.load.disturbed for run in self.runs):
            paces.append(1 / self.profile.samples_per_second)
        return [no_slower_than(run.result, min(paces)) if run.load.disturbed else run.result for run in self.runs]

    @property
    def seconds(self) -> float:
        """Of one run."""
        return statistics.median(run.seconds for run in self.results) if self.runs else self.estimated_seconds

    @property
    def evaluation_seconds(self) -> float:
        """Of one validation, or 0 without a run."""
        spent = [(run.result.seconds - run.result.train_seconds) / max(1, len(run.result.curve)) for run in self.runs]
        return max(0, min(spent, default=0))

    @property
    def margin(self) -> float:
        return absolute_margin(self.margin_given, mean_and_noise(self.results, "test")[0])

    def profile_again_if_disturbed(self) -> None:
        self._probed = self._probed and self._probe(insist=True)

    def estimate_beside(self, seed: int) -> tuple[float, bool]:
        """Times a few steps now. Returns the seconds of a run at that pace, and whether they were disturbed."""
        probed = self._trials.probe("timing", self.recipe, [{}], "Timing the prototype", seed=seed)
        return self._estimate(probed.measurements[0]), probed.load.disturbed

    def unused_seed(self, first: int, taken: Sequence[int]) -> int:
        used = {*taken, *self._request.search_seeds, *(run.result.seed for run in self.runs)}
        return next(seed for seed in itertools.count(first) if seed not in used)

    def next_seed(self, taken: Sequence[int]) -> int:
        return self.unused_seed(self._request.trainable.seed, taken)

    def add_run(self, taken: Sequence[int] = (), insist: bool = False) -> Run:
        """Runs it on a seed that nothing else has used."""
        seed = self.next_seed(taken)
        run = self._trials.train("reference", self.recipe, seed, f"The prototype, seed {seed}", insist=insist)
        self._trials.say(f"  prototype, seed {seed}: {summary.run(run.result)}{summary.disturbance(run.load)}")
        self.runs.append(run)
        return run

    def learns(self) -> bool:
        if not all(is_scored(run.result) for run in self.runs):
            return False
        scores = [run.result.score("test") for run in self.runs]
        return learns(self.workload.untrained, scores, self.workload.direction, self.margin)

    def _probe(self, insist: bool) -> Probed:
        return self._trials.probe("reference", self.recipe, [{}], "Timing the prototype", insist, profile=True)

    def _estimate(self, measured: Measurement) -> float:
        recipe, workload = self.recipe, self.workload
        return seconds_for(measured, min(recipe.epochs * workload.rows["train"], workload.steps * recipe.batch_size))


def is_scored(run: Result) -> bool:
    return run.status == "completed" and all(math.isfinite(run.score(split)) for split in ("valid", "test"))


def _evaluated_often(prototype: Recipe) -> Recipe:
    """The time to reach a quality is read off the curve, so a coarse curve would flatter the speed-up."""
    halvings = max(0, math.ceil(math.log2(prototype.eval_every * _POINTS_ON_CURVE / prototype.epochs)))
    patience = prototype.patience and prototype.patience * 2**halvings  # It waits for as many samples.
    return prototype.replace(eval_every=prototype.eval_every / 2**halvings, patience=patience)


def _read_references(paths: Sequence[Path], ours: Trainable, workload: Description) -> list[Run]:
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
    if changes := run.recipe.changes_from(_validated_like(first.recipe, workload.recipe)):
        return f"unlike the prototype it has {settings_text(changes)}"
    if (run.machine.device, run.machine.cores) != (workload.machine.device, workload.machine.cores):
        return f"it was timed on {run.machine.device} with {run.machine.cores} cores"
    return None


def _validated_like(reference: Recipe, prototype: Recipe) -> Recipe:
    often = _evaluated_often(prototype)
    return often if reference == often else prototype.replace(eval_every=reference.eval_every)


def warnings_about(given: Sequence[Result]) -> list[str]:
    if not given or not (recipe := given[0].recipe) or _evaluated_often(recipe) == recipe:
        return []
    evaluations = counted(len(given[0].curve), "evaluation")
    return [
        f"The reference runs have only {evaluations} each, which can overstate the speed-up. "
        f"Train them with --set eval_every={_evaluated_often(recipe).eval_every:g}."
    ]
