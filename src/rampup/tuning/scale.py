"""The main job: reference, probe, search, confirm, explain."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.recipe.schedule import in_epochs
from rampup.runs.folder import RunFolder
from rampup.runs.results import Description
from rampup.tuning import summary
from rampup.tuning.advice import advice
from rampup.tuning.budget import expected_seconds
from rampup.tuning.confirmation import Confirmation
from rampup.tuning.exploring import Explorer
from rampup.tuning.ladder import climb
from rampup.tuning.opening import open_search
from rampup.tuning.outcome import CONFIRMED, SEARCH_METHOD, Outcome, Trial, Verdict
from rampup.tuning.patience import Patience
from rampup.tuning.prototype import Prototype, warnings_about
from rampup.tuning.quick import quick
from rampup.tuning.run_warnings import warnings_of
from rampup.tuning.trainable import Request
from rampup.tuning.trials import Runner
from rampup.tuning.verdict import FIRST_LOOK
from rampup.wording import score


def scale(request: Request, folder: RunFolder, runner: Runner) -> Outcome:
    return quick(request, folder, runner) if request.quick else _Scaling(request, folder, runner).run()


def plan(request: Request, folder: RunFolder, runner: Runner) -> dict[str, Any]:
    """Makes every check of `scale` and times a few steps. Returns the workload's description and the expected time."""
    scaling = _Scaling(request, folder, runner)
    return {"status": "dry_run", **scaling.workload.model_dump(mode="json"), "expected_seconds": scaling.expected}


def _require_a_direction(target: float | None, workload: Description) -> None:
    """A target that needs no training most likely belongs to a measure of which less is better."""
    if target is None or workload.direction_is_stated or not workload.untrained:
        return
    untrained = statistics.fmean(workload.untrained)
    if workload.direction * (untrained - target) >= 0:
        raise InputError(
            f"The untrained model's {workload.quality_measure} of {score(untrained)} already meets the target of "
            f"{target:g}, if higher is better. Say which it is with higher_is_better= on the workload."
        )


class _Scaling:
    """Whatever `scale` refuses, making one refuses."""

    def __init__(self, request: Request, folder: RunFolder, runner: Runner) -> None:
        self._request, self._runner, self._say = request, runner, runner.say
        self._earlier = Outcome.read_if_sound(folder.outcome)  # One of a newer format must not be replaced.
        self.workload, self._trials = open_search(request.trainable, folder, runner, FIRST_LOOK)
        if "valid" not in self.workload.rows:
            raise InputError("scale compares recipes on validation rows, and the workload has none. Add valid=.")
        _require_a_direction(request.target, self.workload)
        self._prototype = Prototype(request, self._trials, self.workload)
        self._candidate = None if request.candidate is None else self._checked_candidate(request.candidate)
        if FIRST_LOOK * self._prototype.estimated_seconds > request.budget_seconds:
            self._be_patient()
            self._prototype.profile_again_if_disturbed()  # A busy moment is no ground for a refusal.
        self.expected = expected_seconds(request, self._prototype)
        self._warnings: list[str] = []
        self._out_of_time = False
        self._earlier_seconds: dict[str, float] = {}  # of a search that is not replayed
        self._found: dict[str, Any] = {"search_method": SEARCH_METHOD}

    def run(self) -> Outcome:
        workload, prototype, target = self.workload, self._prototype, self._request.target
        self._say(summary.introduction(workload, prototype.recipe))
        self._say(summary.forecast(prototype.profile, prototype.estimated_seconds, self.expected) + prototype.doubt)
        if workload.command:
            self._warn([] if workload.command.test else [summary.WITHOUT_TEST])
        else:
            self._warn(warnings_about(prototype.results))
        if target is None:
            self._say("\nReference")
            while len(prototype.runs) < FIRST_LOOK and all(run.result.status == "completed" for run in prototype.runs):
                prototype.add_run()
            self._warn(warnings_of(prototype.runs, []))
            if not prototype.learns():
                return self._outcome("inconclusive", summary.does_not_learn(workload, prototype.results), learns=False)
            self._say(summary.noise(workload, prototype.results, prototype.margin))

        self._be_patient()
        prototype.profile_again_if_disturbed()
        if winner := self._candidate or self._search():
            return self._confirmed(winner)
        verdict: Verdict = "no_gain" if target is None and not self._out_of_time else "inconclusive"
        return self._outcome(verdict, summary.nothing_found(workload, target, self._out_of_time))

    def _checked_candidate(self, settings: Mapping[str, Any]) -> Recipe:
        """Takes a few steps with it, so that one that cannot run costs no reference."""
        try:
            candidate = in_epochs(self._prototype.recipe.replace(**settings), self.workload.rows["train"])
        except InputError as error:
            raise InputError(f"The --candidate file does not go with the prototype's recipe. {error}") from None
        if candidate in (self._prototype.recipe, self.workload.recipe):
            raise InputError("The candidate is the prototype's own recipe. Change a setting in its file.")
        (tried,) = self._trials.probe("confirm", candidate, [{}], "Trying the candidate", insist=False).measurements
        if tried.status != "completed":
            raise InputError(f"The candidate cannot be trained. {tried.message}")
        return candidate

    def _be_patient(self) -> None:
        left = self._request.budget_seconds - self._trials.total_seconds
        self._trials.patience = Patience(self._prototype.seconds, left, self._say)

    def _warn(self, warnings: list[str]) -> None:
        for warning in warnings:
            if warning not in self._warnings:
                self._warnings.append(warning)
                self._say(f"Warning: {warning}")

    def _search(self) -> Recipe | None:
        earlier = self._earlier
        if earlier and earlier.search_method < SEARCH_METHOD and earlier.is_confirmed and earlier.search:
            self._found |= {"probes": earlier.probes, "search": earlier.search, "search_method": earlier.search_method}
            self._earlier_seconds = {stage: earlier.seconds.get(stage, 0) for stage in ("probe", "search")}
            return earlier.winner
        explored = Explorer(self._request, self._trials, self._runner, self._prototype).run()
        self._found |= {"probes": explored.probes, "search": explored.trials, "contributions": explored.contributions}
        self._found["bar"] = explored.bar
        self._out_of_time = explored.out_of_time
        self._warn([summary.PROBES_DISTURBED] if explored.disturbed else [])
        return explored.winner

    def _confirmed(self, winner: Recipe) -> Outcome:
        workload, trials, prototype = self.workload, self._trials, self._prototype
        self._say(f"\n{summary.confirming(workload, winner, prototype.recipe)}")
        self._be_patient()
        confirmation = Confirmation(self._request, trials, prototype, winner)
        finding = confirmation.run()
        reference, winners = confirmation.reference, [run.result for run in confirmation.winners]
        self._warn(warnings_of(prototype.runs, confirmation.winners))
        self._warn([summary.TIMING_DISTURBED] if finding.disturbed else [])
        if not workload.command and (finding.speedup or finding.verdict == "worse"):
            probed = trials.probe("confirm", winner, [{}], "Timing the winner", profile=True)
            self._found["profiles"] = {"winner": probed.measurements[0]}
            if self._request.ladder:
                self._say("\nLadder")
                self._found["ladder"] = climb(trials, workload, prototype.recipe, winner, winners[0].seed)

        verdict = finding.verdict
        if finding.speedup is None:
            sentence = summary.unsafe(winners[-1]) if verdict == "worse" else summary.UNCONFIRMED
        elif finding.attainment:
            sentence = summary.against_target(workload, finding.attainment, finding.speedup)
        elif verdict == "no_gain" and self._out_of_time:
            verdict, sentence = "inconclusive", summary.nothing_found(workload, None, out_of_time=True)
        else:
            assert finding.comparison is not None
            sentence = summary.against_prototype(
                verdict, workload, reference, winners, finding.comparison, finding.speedup
            )
        return self._outcome(
            verdict,
            sentence,
            winner=winner,
            reference=[Trial.of(run) for run in reference],
            confirmation=[Trial.of(run) for run in winners],
            speedup=finding.speedup,
            comparison=finding.comparison,
            attainment=finding.attainment,
        )

    def _outcome(self, verdict: Verdict, sentence: str, **found: Any) -> Outcome:
        seconds, speedup = self._earlier_seconds | self._trials.seconds, found.get("speedup")
        repays = verdict in CONFIRMED and speedup and speedup.is_shown
        saved = speedup.prototype_seconds - speedup.winner_seconds if speedup and repays else 0
        found = {"reference": [Trial.of(run) for run in self._prototype.results], **self._found, **found}
        profile, command = self._prototype.profile, self.workload.command
        if command and verdict in CONFIRMED:
            found["winner_command"] = command.line_for(found["winner"], self._request.trainable.seed)
        outcome = Outcome(
            verdict=verdict,
            summary=sentence,
            warnings=self._warnings,
            target=self._request.target,
            search_seconds=seconds.get("probe", 0) + seconds.get("search", 0),
            seconds=seconds,
            runs_to_repay=math.ceil(self._trials.total_seconds / saved) if saved else None,
            prototype=self._prototype.recipe,
            profiles=({"prototype": profile} if profile else {}) | found.pop("profiles", {}),
            name=self._request.trainable.name,
            workload=self.workload,
            command=self._request.command,
            **found,
        )
        return outcome.model_copy(update={"advice": advice(outcome, self._out_of_time)})
