"""The search for the quickest recipe whose validation quality reaches a bar. It never sees a test score.

It is asked for a round of trials and told their results. Each is a complete schedule on a seed of its own, since a run
whose rate decays shows its worth only at the end. Nothing in it is random, so a resume asks for the same rounds.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rampup.recipe import Recipe
from rampup.tuning.aim import Aim
from rampup.tuning.clock import Run
from rampup.tuning.failures import Failures
from rampup.tuning.outlook import Outlook, kind_of
from rampup.tuning.quality_model import QualityModel
from rampup.tuning.space import FIRST_SWITCH, LENGTH, OPTIMIZER, Points, Space
from rampup.tuning.summary import trial_label
from rampup.tuning.time_model import TimeModel
from rampup.tuning.trials import Candidate

# All are guesses.
_MOST_EXPLORING, _MOST_TRIALS = 48, 64
_LEAST_TRIALS = 6  # before the model is trusted to say that nothing more is to be gained
_WORTH_KNOWING = 0.015  # doublings of speed that one more trial is expected to bring, which is 1%
_WORTH_A_CHANGE = 1.1  # times the speed of the prototype, or of a recipe that has been checked
_SHORTEST = 2  # doublings that the first trials fall short of the bar by. It shrinks to 0 as the time is used up.
_CAUTION = 1  # standard deviations of the model's doubt, by which a safe point is ahead of the bar
_CHECKS, _NEARBY = 2, 0.6  # So many of the winner's own trials lie within so many doublings of its length.
_CHECKING_ROUNDS, _MOST_FOR_CHECKING = 2, 0.4  # The second is a share of the search's time.
_NEAR_THE_BAR = 1  # doublings that a trial may fall short by, for the bar to count as within reach
_BEFORE_LOWERING = 0.5  # of the search's time
_CLOCK_SLACK, _SLACK_SECONDS = 3, 10  # of a trial's time limit over its expected cost


@dataclass(frozen=True)
class Problem:
    space: Space
    aim: Aim
    direction: int
    seeds: Sequence[int]
    slots: int = 1


class Search:
    """First it tries the techniques' own recipes, then whatever would teach the most, and then it checks the best.

    If none is safe by then, it looks among slower recipes.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem, self._space, self._aim = problem, problem.space, problem.aim
        self.bar = problem.aim.bar
        self.points = np.zeros((0, FIRST_SWITCH + len(self._space.switches)))
        self.runs: list[Run] = []
        self._qualities = np.zeros(0)  # Higher is better, and minus infinity is a trial without a score.
        self.ran_out = False  # of time, while there was still something to learn or to check
        self._asked: list[Points] = []
        self._overheads: list[float] = []
        self._spent_seconds = self._whole_seconds = 0.0
        self._exploring = True
        self._seconds_to_beat = self._aim.seconds / _WORTH_A_CHANGE
        self.outlook = self._fitted()

    def ask(self, seconds_left: float) -> list[Candidate]:
        """Gives the next round, or none once the search is over."""
        self._whole_seconds = self._spent_seconds + seconds_left
        self._asked = []
        if len(self.outlook.points) and len(self.runs) < _MOST_TRIALS:
            if self._spent_seconds > _BEFORE_LOWERING * self._whole_seconds:
                self._lower_the_bar_if_out_of_reach()
            self._asked = self._to_explore(seconds_left) if self._exploring else []
            if not self._asked and self._lower_the_bar_if_out_of_reach():
                self._asked = self._to_explore(seconds_left)
            self._exploring = bool(self._asked)
            self._asked = self._asked or self._to_check(seconds_left) or self._to_leave_a_plateau(seconds_left)
        return [self._candidate(point, len(self.runs) + number) for number, point in enumerate(self._asked)]

    def tell(self, runs: Sequence[Run]) -> None:
        for point, run in zip(self._asked, runs, strict=True):
            self.points = np.vstack([self.points, point])
            self.runs.append(run)
            quality = self._problem.direction * run.result.score("valid") if run.has_score else -math.inf
            self._qualities = np.append(self._qualities, quality)
        seconds = sum(run.cost_seconds for run in runs)
        self._spent_seconds += min(seconds, self.round_seconds) if any(run.load.disturbed for run in runs) else seconds
        self._overheads.append(max(0, seconds - max(run.result.seconds for run in runs)))
        self.outlook = self._fitted()

    @property
    def failures(self) -> dict[str, str]:
        """The message of each technique that crashed, by its title."""
        return self.outlook.failures.by_technique

    @property
    def round_seconds(self) -> float:
        """What the round that was last asked for is expected to take."""
        return float(self.outlook.time.cost(np.array(self._asked)).max())

    def safe_best(self) -> Points | None:
        """Gives the quickest point that is safe by the model, among those that were tried at some length."""
        safe = self._safe(self._scored)
        return next((point for point in safe if self._is_checked(point)), safe[0] if len(safe) else None)

    def choice(self) -> Points | None:
        """Gives the point to confirm. If none is safe, that is the quick trial that is furthest ahead of the bar.

        On a plateau near the bar no point may ever be safe, and a search that is cut short may not have got that far.
        """
        if (best := self.safe_best()) is not None:
            return best
        quick = self._quick(self._scored[self.outlook.failures.allow(self._scored)])
        leads = self.outlook.quality.mean(quick)
        return quick[leads.argmax()] if leads.max(initial=-1) >= 0 else None

    def winner(self) -> Recipe | None:
        return None if (choice := self.choice()) is None else self._space.recipe(choice)

    # The rounds

    def _lower_the_bar_if_out_of_reach(self) -> bool:
        """Where the prototype is at the best that the model can do, an equal recipe is never surely as good."""
        lower_bar = self._aim.lower_bar
        if lower_bar is None or self.bar == lower_bar or not self.runs or len(self._finalists()):
            return False
        if len(self.runs) < _LEAST_TRIALS and self._expects_a_gain():
            return False
        self.bar, self._exploring = lower_bar, True
        self.outlook = self._fitted()
        return True

    def _expects_a_gain(self) -> bool:
        return bool(self.outlook.merits.max() >= -math.log2(self._seconds_to_beat))

    def _finalists(self) -> Points:
        return self._safe(np.vstack([self.outlook.leaders(), self.points]))

    def _to_explore(self, seconds_left: float) -> list[Points]:
        outlook, problem = self.outlook, self._problem
        checking = _CHECKING_ROUNDS * float(outlook.time.cost(outlook.best[None])[0])
        most_seconds = seconds_left - min(checking, _MOST_FOR_CHECKING * self._whole_seconds)
        if len(self.runs) >= _MOST_EXPLORING:
            return []
        chosen = [point for point in self._first_trials() if outlook.time.cost(point[None])[0] <= most_seconds]
        chosen = chosen[: problem.slots]
        for point in chosen:
            outlook.quality.expect(point)
        shortest = _SHORTEST * most_seconds / (most_seconds + self._spent_seconds) if most_seconds > 0 else 0
        while len(chosen) < problem.slots:
            free_seconds = max((float(outlook.time.cost(point[None])[0]) for point in chosen), default=0)
            found = outlook.most_telling(self._seconds_to_beat, free_seconds, most_seconds, shortest)
            self.ran_out |= found is None and not chosen
            if found is None or (not chosen and found[1] < _WORTH_KNOWING and len(self.runs) >= _LEAST_TRIALS):
                break
            chosen.append(found[0])
            outlook.quality.expect(found[0])
        return chosen

    def _first_trials(self) -> list[Points]:
        """Gives a short trial of each promising optimizer that has had none."""
        points = []
        for number, technique in enumerate(self._space.optimizers):
            is_promising = technique is None or technique.expected_gain > 1
            best = self.outlook.best_with(number)
            if is_promising and number not in self.points[:, OPTIMIZER] and best is not None:
                points.append(self._space.at_lengths(best[None], best[LENGTH] - 1)[0])
        return points

    def _to_check(self, seconds_left: float) -> list[Points]:
        """The quickest of many trials was probably lucky, and most were short. So it runs in full, on more seeds.

        It first runs just past where it is expected to reach the bar, since that says most about the length it needs.
        """
        outlook = self.outlook
        safe = self._finalists()
        if not len(safe) and not self._expects_a_gain():
            return []
        finalist = safe[0] if len(safe) else outlook.best
        limit = _WORTH_A_CHANGE * outlook.time.seconds(finalist[None])[0]
        rivals = [finalist, *safe[outlook.time.seconds(safe) <= limit]]
        if any(self._is_checked(point, max(_CHECKS, self._aim.checks)) for point in rivals):
            return []
        expected = outlook.at_the_bar(finalist[None])[0][0]
        near_the_bar = self._space.at_lengths(finalist[None], min(finalist[LENGTH], expected[LENGTH] + _NEARBY / 3))[0]
        for point in (finalist if self._is_checked(expected) else near_the_bar, outlook.best):
            if outlook.time.cost(point[None])[0] <= seconds_left:
                lengths = point[LENGTH] - np.linspace(0, _NEARBY / 2, self._problem.slots)
                return list(self._space.at_lengths(np.tile(point, (len(lengths), 1)), lengths))
        self.ran_out = True
        return []

    def _to_leave_a_plateau(self, seconds_left: float) -> list[Points]:
        """The quickest recipes may level off below the bar. The time left then goes to any that may pass it.

        Some untried recipe nearly always may, so an end of the time here does not count as running out.
        """
        came_near = (self.outlook.quality.mean(self._scored) > -_NEAR_THE_BAR).any()
        if not came_near or self.safe_best() is not None:
            return []
        chosen: list[Points] = []
        while len(chosen) < self._problem.slots:
            if (point := self.outlook.most_hopeful(self._seconds_to_beat, seconds_left)) is None:
                break
            chosen.append(point)
            self.outlook.quality.expect(point)
        return chosen

    def _candidate(self, point: Points, number: int) -> Candidate:
        recipe = self._space.trial(point)
        max_seconds = _CLOCK_SLACK * float(self.outlook.time.cost(point[None])[0]) + _SLACK_SECONDS
        label = trial_label(self._space.workload, recipe, self._space.prototype)
        return Candidate(recipe, self._problem.seeds[number], max_seconds, label)

    # What is known

    @property
    def _scored(self) -> Points:
        scored: Points = self.points[np.isfinite(self._qualities)]
        return scored

    def _fitted(self) -> Outlook:
        space, qualities = self._space, self._qualities
        is_telling = np.array([run.result.status in ("completed", "diverged") for run in self.runs], bool)
        quality = QualityModel(space, self.bar, self.points[is_telling], qualities[is_telling])
        time = TimeModel(space, self._problem.slots, self.points, self.runs, self._overheads)
        return Outlook(space, quality, time, Failures(space, self.points, self.runs), self.points)

    def _safe(self, points: Points) -> Points:
        """No margin lies below a target, so there a safe point must also clear the bar by its seed noise."""
        safe = self.outlook.safe(points, _CAUTION, noises=0 if self._aim.lower_bar else 1)
        return self._quick(safe)

    def _quick(self, points: Points) -> Points:
        """Gives those that are enough faster than the prototype to be worth a change."""
        return points[self.outlook.time.seconds(points) < self._seconds_to_beat]

    def _is_checked(self, point: Points, trials: int = _CHECKS) -> bool:
        nearby = self._scored[abs(self._scored[:, LENGTH] - point[LENGTH]) <= _NEARBY]
        return sum(kind_of(each) == kind_of(point) for each in nearby) >= trials
