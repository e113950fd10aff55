"""The main job: reference, probe, search, confirm, explain."""

import math
import statistics
from collections.abc import Mapping
from typing import Any

from rampup.errors import InputError, RunError
from rampup.recipe import Recipe
from rampup.runs.folder import RunFolder
from rampup.runs.results import Description, Result
from rampup.tuning import summary
from rampup.tuning.budget import MEASUREMENT_SECONDS, Allowance, expected_seconds
from rampup.tuning.confirmation import Confirmation
from rampup.tuning.ladder import climb
from rampup.tuning.opening import open_search
from rampup.tuning.outcome import Outcome, Trial, Verdict
from rampup.tuning.patience import REPEATED_RUNS, Patience
from rampup.tuning.probe import PROBES_SHARE, Prober, Speeds
from rampup.tuning.prototype import Prototype, warnings_about
from rampup.tuning.run_warnings import warnings_of
from rampup.tuning.search import Candidate, Problem, Search
from rampup.tuning.speedup import first_reach
from rampup.tuning.timing import stretch_seconds
from rampup.tuning.trainable import Request
from rampup.tuning.trials import Runner
from rampup.tuning.verdict import FIRST_LOOK, absolute_margin, mean_and_noise, resolvable_margin, row_noise
from rampup.wording import score, settings_text


def scale(request: Request, folder: RunFolder, runner: Runner) -> Outcome:
    return _Scaling(request, folder, runner).run()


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
        self._request, self._say = request, runner.say
        self.workload, self._trials = open_search(request.trainable, folder, runner)
        _require_a_direction(request.target, self.workload)
        self._prototype = Prototype(request, self._trials, self.workload)
        self._candidate = None if request.candidate is None else self._checked_candidate(request.candidate)
        if FIRST_LOOK * self._prototype.estimated_seconds > request.budget_seconds:
            self._be_patient()
            self._prototype.profile_again_if_disturbed()  # A busy moment is no ground for a refusal.
        self.expected = expected_seconds(request, self._prototype)
        self._warnings: list[str] = []
        self._out_of_time = False
        self._searched: dict[tuple[Recipe, int], Result] = {}
        self._found: dict[str, Any] = {}

    def run(self) -> Outcome:
        workload, prototype, target = self.workload, self._prototype, self._request.target
        self._say(summary.introduction(workload, prototype.recipe))
        self._say(summary.forecast(prototype.profile, prototype.estimated_seconds, self.expected) + prototype.doubt)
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
        candidate = self._prototype.recipe.replace(**settings)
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
        """Probes and searches. If other work disturbed the probes and then ended, it does both once more."""
        aim, seed, began = self._aim(), self._request.trainable.seed, self._trials.total_seconds
        speeds = self._probe(aim, seed)
        searched = not self._has_calmed(speeds, began)
        winner = self._explore(aim, speeds) if searched else None
        if self._has_calmed(speeds, began):
            self._say("\nOther work disturbed the probes, and has ended.")
            speeds = self._probe(aim, seed + 1)  # On another seed they are trials of their own.
            if not (searched and speeds.disturbed):
                winner = self._explore(aim, speeds) or winner
        self._warn([summary.PROBES_DISTURBED] if speeds.disturbed else [])
        return winner

    def _has_calmed(self, speeds: Speeds, began: float) -> bool:
        """Whether disturbed probes can now be bettered, at a cost that the prototype's length and the budget allow."""
        spent, probing = self._trials.total_seconds, len(speeds.everything) * MEASUREMENT_SECONDS
        in_proportion = probing <= REPEATED_RUNS * self._prototype.seconds
        in_budget = 2 * (spent - began) < self._request.budget_seconds - spent
        return speeds.disturbed and not self._trials.latest_load.disturbed and in_proportion and in_budget

    def _probe(self, aim: dict[str, Any], seed: int) -> Speeds:
        request, trials, workload, prototype = self._request, self._trials, self.workload, self._prototype.recipe
        self._say("\nProbe")
        samples, devices = aim["epochs"] * workload.rows["train"], request.devices or max(1, workload.machine.gpus)
        deadline = trials.total_seconds + PROBES_SHARE * (request.budget_seconds - trials.total_seconds)
        speeds = Prober(trials, workload, prototype, samples, deadline, seed).probe(devices, request.nodes)
        self._found["probes"] = speeds.everything
        if not speeds.by_batch:
            raise RunError("The prototype runs, but every probe failed. The messages above say how.")
        return speeds

    def _explore(self, aim: dict[str, Any], speeds: Speeds) -> Recipe | None:
        request, workload, trials, prototype = self._request, self.workload, self._trials, self._prototype
        self._say(f"\nSearch for a validation {workload.quality_measure} of {score(aim['bar'])}")
        timing_seconds = stretch_seconds(prototype.seconds) if request.target is None else 0
        allowance = Allowance(request.budget_seconds, prototype.seconds, timing_seconds, lambda: trials.total_seconds)

        def try_out(recipe: Recipe, seed: int, max_seconds: float) -> Result:
            label = summary.trial_label(recipe, prototype.recipe, seed - request.search_seeds[0])
            trial = trials.try_out(recipe, seed, label, max_seconds)
            allowance.charge(trial, search.expected_seconds(recipe))
            self._say(f"  {label}: {summary.run(trial.result)}{summary.disturbance(trial.load)}")
            return trial.result

        def try_round(candidates: list[Candidate]) -> list[Result]:
            return [try_out(*candidate) for candidate in candidates]

        problem = Problem(
            prototype=prototype.recipe,
            rows=workload.rows["train"],
            speeds=speeds.by_batch,
            direction=workload.direction,
            seeds=request.search_seeds,
            own_schedule=workload.own_schedule,
            hard_bar=request.target is not None,
            **aim,
        )
        search: Search = Search(problem, try_round, lambda exploring: allowance.has_time(search.has_passed, exploring))
        winner = search.winner()
        self._searched |= search.results
        # Without a budget, a search that has found something ends by its time as a matter of course.
        is_cut_off = allowance.ran_out and (not winner or request.budget_seconds < math.inf)
        self._out_of_time = speeds.cut_short or is_cut_off
        return winner

    def _aim(self) -> dict[str, Any]:
        """The bar is the prototype's validation quality, less a little of the margin if seed noise leaves room.

        A target is judged on other rows than the search sees, so the bar lies above it by what that may cost.
        """
        prototype, workload, direction = self._prototype, self.workload, self.workload.direction
        if (target := self._request.target) is not None:
            bar = target + row_noise(target, direction, workload.rows["valid"], workload.rows["test"])
            return {"bar": bar, "floor": target, "epochs": prototype.recipe.epochs, "seconds": prototype.seconds}
        mean, noise = mean_and_noise(prototype.results, "valid")
        margin = absolute_margin(prototype.margin_given, mean)
        bar = mean - direction * max(0.0, margin - resolvable_margin(noise, FIRST_LOOK)) / 3
        reached = [first_reach(run, bar) for run in prototype.results]
        return {
            "bar": bar,
            "floor": bar - direction * margin / 3,
            "epochs": statistics.median(point.samples for point in reached) / workload.rows["train"],
            "seconds": statistics.median(point.seconds for point in reached),
        }

    def _confirmed(self, winner: Recipe) -> Outcome:
        workload, trials, prototype = self.workload, self._trials, self._prototype
        self._say(f"\nConfirming {settings_text(winner.changes_from(prototype.recipe))}")
        self._be_patient()
        confirmation = Confirmation(self._request, trials, prototype, winner)
        finding = confirmation.run()
        reference, winners = confirmation.reference, [run.result for run in confirmation.winners]
        self._warn(warnings_of(prototype.runs, confirmation.winners))
        self._warn([summary.TIMING_DISTURBED] if finding.disturbed else [])
        if finding.speedup or finding.verdict == "worse":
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
        seconds, speedup = self._trials.seconds, found.get("speedup")
        repays = verdict in ("kept", "reached_target") and speedup and speedup.is_shown
        saved = speedup.prototype_seconds - speedup.winner_seconds if speedup and repays else 0
        found = {"reference": [Trial.of(run) for run in self._prototype.results], **self._found, **found}
        return Outcome(
            verdict=verdict,
            summary=sentence,
            warnings=self._warnings,
            target=self._request.target,
            search_seconds=seconds.get("probe", 0) + seconds.get("search", 0),
            seconds=seconds,
            runs_to_repay=math.ceil(self._trials.total_seconds / saved) if saved else None,
            prototype=self._prototype.recipe,
            search=[Trial.of(result) for result in self._searched.values()],
            profiles={"prototype": self._prototype.profile, **found.pop("profiles", {})},
            name=self._request.trainable.name,
            workload=self.workload,
            command=self._request.command,
            **found,
        )
