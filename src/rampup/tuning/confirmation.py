"""The winner on fresh seeds, in turns with the prototype: whether its quality holds, and how much sooner it is done."""

import statistics
from dataclasses import dataclass

from rampup.errors import RunError
from rampup.recipe import Recipe
from rampup.runs.results import Result
from rampup.tuning import summary
from rampup.tuning.clock import Run
from rampup.tuning.outcome import Verdict
from rampup.tuning.prototype import Prototype, is_scored
from rampup.tuning.speedup import Speedup, first_reach, measure_speedup
from rampup.tuning.timing import Pair, counted, prototype_runs, stretch_seconds
from rampup.tuning.trainable import Request
from rampup.tuning.trials import Trials
from rampup.tuning.verdict import FIRST_LOOK, LOOKS, Attainment, Comparison, attain, compare, mean_and_noise

_CLOCK_SLACK = 1.5  # A guess: the time limit that lets a whole run end, over its expected time.


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    speedup: Speedup | None = None
    comparison: Comparison | None = None
    attainment: Attainment | None = None
    disturbed: bool = False  # The speed-up rests on a disturbed run.


class Confirmation:
    def __init__(self, request: Request, trials: Trials, prototype: Prototype, winner: Recipe) -> None:
        self._request, self._trials, self._prototype, self._winner = request, trials, prototype, winner
        self._say = trials.say
        self._direction = prototype.workload.direction
        self._earlier = list(prototype.runs)
        self._pairs: list[Pair] = []
        self._estimates: list[tuple[float, bool]] = []  # of the prototype's seconds, and whether each was disturbed
        self.winners: list[Run] = []

    @property
    def reference(self) -> list[Result]:
        """The prototype's runs, on the winner's clock as far as they have a partner."""
        timed = prototype_runs(self._pairs) if self._pairs else []
        return timed + [run.result for run in self._prototype.runs[len(timed) :]]

    def run(self) -> Finding:
        """Goes from look to look until both the quality and the gain are settled."""
        finding, target = Finding("inconclusive"), self._request.target
        for seeds in LOOKS:
            while len(self.winners) < seeds:
                if not self._affords(seeds):
                    self._say(f"  The budget does not stretch to {seeds} seeds. Raise --budget and add --resume.")
                    return finding
                if not self._add_seed():
                    return Finding("worse")
            finding = self._against_prototype() if target is None else self._against_target(target)
            if finding.verdict != "inconclusive" or (finding.attainment and finding.attainment.missed):
                return finding
        if finding.comparison and finding.comparison.verdict == "kept":
            return Finding("no_gain", finding.speedup, finding.comparison, disturbed=finding.disturbed)
        return finding

    def _affords(self, seeds: int) -> bool:
        """The first look goes on while any budget is left. A later one begins only if all of it fits."""
        done, left = len(self.winners), self._request.budget_seconds - self._trials.total_seconds
        if done not in LOOKS:
            return seeds > FIRST_LOOK or left > 0
        runs = max(0, seeds - len(self._prototype.runs)) if self._request.target is None else 0
        winner_seconds = statistics.median(run.cost_seconds for run in self.winners)
        return (seeds - done) * winner_seconds + runs * self._prototype.seconds <= left

    def _add_seed(self) -> bool:
        """Runs the winner and then times the prototype. Says whether the winner gave a score."""
        number = len(self.winners)
        taken = [run.result.seed for run in self.winners]
        seed = self._prototype.unused_seed(self._request.first_confirming_seed, taken)
        winner = self._winners_run(seed, number, taken)
        self.winners.append(winner)
        self._say(f"  winner, seed {seed}: {summary.run(winner.result)}")
        if not is_scored(winner.result):
            return False
        if self._request.target is not None:
            self._estimates.append(self._prototype.estimate_beside(seed))
        elif number < len(self._earlier):
            self._pairs.append(Pair(winner, self._earlier[number], self._stretch(self._earlier[number], winner)))
        else:
            reference = self._prototype.add_run([*taken, seed], insist=True)
            if not is_scored(reference.result):
                failed = reference.result
                raise RunError(f"The prototype failed on seed {failed.seed}. {failed.message or ''}")
            self._pairs.append(Pair(winner, reference))
        return True

    def _winners_run(self, seed: int, number: int, taken: list[int]) -> Run:
        """A stored run whose partner never finished may be from another day, so it is timed again."""
        trials, prototype = self._trials, self._prototype
        if self._request.target is not None:
            partnered = True
        elif number < len(self._earlier):
            partnered = trials.has_trained("timing", prototype.recipe, self._earlier[number].result.seed)
        else:
            partnered = trials.has_trained("reference", prototype.recipe, prototype.next_seed([*taken, seed]))
        return trials.confirm(self._winner, seed, f"The winner, seed {seed}", anew=not partnered)

    def _stretch(self, reference: Run, winner: Run) -> Run:
        """Repeats the start of a stored run; or all of it, if it was disturbed and the machine is now quiet."""
        prototype, seed = self._prototype, reference.result.seed
        left = self._request.budget_seconds - self._trials.total_seconds
        seconds = min(run.seconds_at(1) for run in self._earlier) + stretch_seconds(prototype.seconds, left)
        if reference.load.disturbed and not winner.load.disturbed and FIRST_LOOK * prototype.seconds < left:
            seconds = max(seconds, _CLOCK_SLACK * prototype.seconds)
        stretch = self._trials.train("timing", prototype.recipe, seed, f"Timing the prototype, seed {seed}", seconds)
        self._say(f"  prototype, seed {seed}: {summary.stretch(prototype.workload, stretch.result, reference)}")
        return stretch

    def _against_prototype(self) -> Finding:
        winners, reference = [run.result for run in self.winners], self.reference
        quality = mean_and_noise(winners, "valid")[0]
        chosen = counted([pair.disturbed for pair in self._pairs])
        seconds = [first_reach(reference[number], quality).seconds for number in chosen]
        speedup = measure_speedup(seconds, self._prototype.recipe.ranks, [winners[number] for number in chosen])
        theirs, ours = ([run.score("test") for run in side] for side in (reference, winners))
        comparison = compare(theirs, ours, self._direction, self._prototype.margin)
        verdict: Verdict = comparison.verdict
        disturbed = any(self._pairs[each].disturbed for each in chosen)
        if not speedup.is_worthwhile:
            verdict = "inconclusive" if disturbed and speedup.may_be_worthwhile else "no_gain"
        elif verdict == "kept" and not speedup.is_shown:
            verdict = "inconclusive"
        self._say(f"  With {len(winners)} seeds: {verdict}. {summary.bounds(comparison, speedup)}")
        return Finding(verdict, speedup, comparison, disturbed=disturbed)

    def _against_target(self, target: float) -> Finding:
        winners = [run.result for run in self.winners]
        attainment = attain([run.score("test") for run in winners], self._direction, target)
        least = min(self._prototype.seconds, *(seconds for seconds, _ in self._estimates))
        estimates = [least if disturbed else seconds for seconds, disturbed in self._estimates]
        disturbed = [run.load.disturbed or was for run, (_, was) in zip(self.winners, self._estimates, strict=True)]
        chosen = counted(disturbed)
        seconds = [estimates[number] for number in chosen]
        speedup = measure_speedup(seconds, self._prototype.recipe.ranks, [winners[number] for number in chosen])
        self._say(f"  With {len(winners)} seeds: {summary.attained(self._prototype.workload, attainment)}.")
        return Finding(
            "reached_target" if attainment.reached else "inconclusive",
            speedup.model_copy(update={"estimate": True}),
            attainment=attainment,
            disturbed=any(disturbed[number] for number in chosen),
        )
