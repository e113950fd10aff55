"""The two stages that find a winner, the probe and the search, with their time and what they say meanwhile."""

import math
from dataclasses import dataclass, field

from rampup.errors import RunError
from rampup.launch.slots import Slot, slots_for
from rampup.recipe import Recipe
from rampup.runs.results import Measurement
from rampup.tuning import summary
from rampup.tuning.aim import aim_at_prototype, aim_at_target
from rampup.tuning.budget import Allowance, most_probe_seconds
from rampup.tuning.command_probe import CommandProber
from rampup.tuning.command_space import CommandSpace
from rampup.tuning.contributions import probed_contributions, searched_contributions
from rampup.tuning.outcome import Contribution, Trial
from rampup.tuning.patience import REPEATED_RUNS
from rampup.tuning.probe import MEASUREMENT_SECONDS, PROBES_SHARE, Prober, Speeds
from rampup.tuning.prototype import Prototype
from rampup.tuning.search import Problem, Search
from rampup.tuning.space import Space
from rampup.tuning.timing import stretch_seconds
from rampup.tuning.trainable import Request
from rampup.tuning.trials import Runner, Trials
from rampup.wording import score

_MEMORY_SHARE = 0.5  # of the machine's, that trials side by side may take on a CPU. A guess.


@dataclass
class Explored:
    bar: float
    winner: Recipe | None = None
    probes: list[Measurement] = field(default_factory=list)
    trials: list[Trial] = field(default_factory=list)
    contributions: list[Contribution] = field(default_factory=list)
    out_of_time: bool = False
    disturbed: bool = False  # the probes were


class Explorer:
    def __init__(self, request: Request, trials: Trials, runner: Runner, prototype: Prototype) -> None:
        self._request, self._trials, self._runner, self._prototype = request, trials, runner, prototype
        self._workload, self._say = prototype.workload, runner.say
        self._aim = aim_at_prototype(prototype) if request.target is None else aim_at_target(prototype, request.target)
        self._has_safe_winner = False
        self._found = Explored(self._workload.direction * self._aim.bar.quality)

    def run(self) -> Explored:
        """Probes and searches. If other work disturbed the probes and then ended, it does both once more."""
        seed, began = self._request.trainable.seed, self._trials.total_seconds
        speeds = self._probe(seed)
        searched = not self._has_calmed(speeds, began)
        if searched:
            self._search(speeds)
        if self._has_calmed(speeds, began):
            self._say("\nOther work disturbed the probes, and has ended.")
            speeds = self._probe(seed + 1)  # On another seed they are trials of their own.
            if not (searched and speeds.disturbed):
                self._search(speeds)
        self._found.disturbed = speeds.disturbed
        return self._found

    def _has_calmed(self, speeds: Speeds, began: float) -> bool:
        """Whether disturbed probes can now be bettered, at a cost that the prototype's length and the budget allow."""
        spent, probing = self._trials.total_seconds, len(speeds.everything) * MEASUREMENT_SECONDS
        in_proportion = probing <= REPEATED_RUNS * self._prototype.seconds
        in_budget = 2 * (spent - began) < self._request.budget_seconds - spent
        return speeds.disturbed and not self._trials.latest_load.disturbed and in_proportion and in_budget

    def _probe(self, seed: int) -> Speeds:
        request, trials, workload = self._request, self._trials, self._workload
        self._say("\nProbe")
        deadline = trials.total_seconds + PROBES_SHARE * (request.budget_seconds - trials.total_seconds)
        prototype = self._prototype
        if workload.command:
            deadline = min(deadline, trials.total_seconds + most_probe_seconds(prototype.seconds))
            return CommandProber(trials, workload.command, prototype.recipe, prototype.seconds, deadline, seed).probe()
        profile = prototype.profile.profile if prototype.profile else None
        prober = Prober(trials, workload, prototype.recipe, profile, self._aim.samples, deadline, seed)
        speeds = prober.probe(request.devices or max(1, workload.machine.gpus), request.nodes)
        self._found.probes = speeds.everything
        if not speeds.by_batch:
            raise RunError("The prototype runs, but every probe failed. The messages above say how.")
        return speeds

    def _search(self, speeds: Speeds) -> None:
        request, workload, prototype, aim = self._request, self._workload, self._prototype, self._aim
        slots = self._slots(speeds)
        beside = f", with {len(slots)} trials side by side" if slots else ""
        self._say(f"\nSearch for a validation {workload.quality_measure} of {score(self._found.bar)}{beside}")
        space = (
            CommandSpace(workload, prototype.recipe, speeds, aim.samples)
            if workload.command
            else Space(workload, prototype.recipe, speeds, aim.samples, prototype.evaluation_seconds)
        )
        search = Search(Problem(space, aim, workload.direction, request.search_seeds, max(1, len(slots))))
        self._run_rounds(search, slots, self._allowance(speeds))

        found, winner, is_safe = self._found, search.winner(), search.safe_best() is not None
        found.trials += [Trial.of(run.result) for run in search.runs]
        if found.winner and (not winner or (self._has_safe_winner and not is_safe)):
            return  # The earlier search did better.
        found.winner, self._has_safe_winner = winner, is_safe
        found.bar = workload.direction * search.bar.quality
        found.contributions = [
            *searched_contributions(search, space, aim.seconds),
            *probed_contributions(speeds, prototype.recipe, winner),
        ]
        # Without a budget, a search that has found a safe recipe ends by its time as a matter of course.
        wants_more = not is_safe or request.budget_seconds < math.inf
        found.out_of_time = speeds.cut_short or (search.ran_out and wants_more)

    def _run_rounds(self, search: Search, slots: list[Slot], allowance: Allowance) -> None:
        while True:
            # A budget must leave time to confirm any winner. Without one, only a safe winner shortens the search.
            best = search.choice() if self._request.budget_seconds < math.inf else search.safe_best()
            cost = None if best is None else float(search.outlook.time.cost(best[None])[0])
            seconds_left = allowance.seconds_left(cost)
            bar, candidates = search.bar, search.ask(seconds_left)
            if search.bar != bar:
                lowered = score(self._workload.direction * search.bar.quality)
                self._say(f"  No recipe surely reaches that, so the search aims at {lowered}, which the margin allows.")
            if not candidates:
                break
            gain = None if best is None else self._aim.seconds / float(search.outlook.time.seconds(best[None])[0])
            self._runner.show_status(summary.standing(gain, seconds_left))
            runs = self._trials.try_round(candidates, slots)
            for candidate, run in zip(candidates, runs, strict=True):
                self._say(f"  {candidate.label}: {summary.run(run.result)}{summary.disturbance(run.load)}")
            allowance.charge(runs, search.round_seconds)
            search.tell(runs)
        self._runner.show_status("")

    def _allowance(self, speeds: Speeds) -> Allowance:
        request, trials, run_seconds = self._request, self._trials, self._prototype.seconds
        timing_seconds = stretch_seconds(run_seconds) if request.target is None else 0
        return Allowance(
            request.budget_seconds, run_seconds, timing_seconds, speeds.seconds, lambda: trials.total_seconds
        )

    def _slots(self, speeds: Speeds) -> list[Slot]:
        """Each has room for the largest of the recipes that the probe has left."""
        if self._runner.is_a_rank:
            return []
        if command := self._workload.command:  # Without a folder each, its runs could write to the same files.
            nodes = self._request.nodes if "out" in command.marks else 1
            return slots_for(gpus=0, devices=1, nodes=1, threads=1, most_here=1, most_nodes=nodes)
        machine = self._workload.machine
        recipes = [self._prototype.recipe.replace(**each.settings) for each in speeds.by_batch]
        devices, nodes = max(each.devices for each in recipes), max(each.nodes for each in recipes)
        peak_bytes = devices * max(1, *(each.peak_memory_bytes for each in speeds.by_batch))
        return slots_for(
            gpus=min(machine.gpus, self._request.devices or machine.gpus),
            devices=devices,
            nodes=nodes,
            most_nodes=self._request.nodes,
            threads=max(each.threads or 1 for each in recipes),
            most_here=machine.gpus or int(_MEMORY_SHARE * machine.memory_bytes / peak_bytes),
        )
