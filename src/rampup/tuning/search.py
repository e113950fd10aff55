"""The search for the quickest recipe whose validation quality reaches a bar. It never sees a test score."""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from rampup.recipe import Recipe
from rampup.recipe.scaling import rounded
from rampup.runs.results import Measurement, Result
from rampup.runs.throughput import knee, seconds_for
from rampup.techniques.registry import all_techniques, at_batch_size, optimizer_of
from rampup.techniques.technique import Settings, Technique
from rampup.techniques.warmup import with_warmup_and_decay
from rampup.tuning.probe import NEAR_PEAK

# All are guesses.
_FIRST_TRIAL_STEPS = 300  # at the least, or its batch is too large to learn anything
_SHORT_TRIAL_STEPS = 100
_SHORT_RUNS = (1 / 12, 1 / 5, 1 / 2)  # of the prototype's length
_SHORTER, _LONGER, _MUCH_LONGER = 0.7, 1.25, 1.5  # factors on the epochs
_FEWER_SAMPLES = 0.55  # the most that halving the batch can save
_RATE_DOUBLINGS = 6
_MOVES = 9  # to strengthen a finalist
_RIVAL_SHARE = 0.9  # of the best time so far, which a rival must promise to beat
CLOCK_SLACK = 1.5  # of a time limit over the expected time


class Candidate(NamedTuple):
    recipe: Recipe
    seed: int
    max_seconds: float


@dataclass(frozen=True)
class Problem:
    prototype: Recipe
    rows: int
    speeds: Sequence[Measurement]  # by batch size
    direction: int
    bar: float  # the validation quality that the finalist should reach, over several seeds
    floor: float  # that a single trial must reach to pass, which allows for its noise
    epochs: float  # that the prototype needs for the bar
    seconds: float  # and its time for them
    seeds: Sequence[int]  # The first explores, and the others check the finalist.
    own_schedule: bool = False
    hard_bar: bool = False  # No margin lies below the bar, so the finalist must clear it by its seed noise.

    @property
    def longest(self) -> float:
        """In epochs. Past this, a recipe needs a smaller batch and not more time."""
        return _MUCH_LONGER * max(self.epochs, self.prototype.epochs)


class Search:
    """A local search over complete schedules, since a decayed run shows its worth only at the end.

    Args:
        try_round: Is asked for a round of candidates, which may run side by side, and tells their results in order.
        may_go_on: `may_go_on(exploring)` says whether there is time for another; `exploring` is false for the finalist.
    """

    def __init__(
        self, problem: Problem, try_round: Callable[[list[Candidate]], list[Result]], may_go_on: Callable[[bool], bool]
    ) -> None:
        self._problem, self._try_round, self._may_go_on = problem, try_round, may_go_on
        self._speeds = {each.settings["batch_size"]: each for each in problem.speeds}
        self._bar, self._floor = problem.direction * problem.bar, problem.direction * problem.floor
        self._pinned: Settings = {}
        self.results: dict[tuple[Recipe, int], Result] = {}

    @property
    def has_passed(self) -> bool:
        return any(self._quality(run) >= self._floor for run in self.results.values())

    def winner(self) -> Recipe | None:
        first = self._first_to_pass()
        if first is None:
            return None
        best = self._shortened(first)
        for factor in (2, 0.5):
            while rival := self._at_another_batch(best, factor):
                best = self._shortened(rival)
        for technique in all_techniques():
            if not technique.is_remedy and (rival := self._with_rival_technique(technique, best)):
                best = self._shortened(rival)
        return self._checked(best)

    def _first_to_pass(self) -> Recipe | None:
        """Starts at the knee of the throughput curve, and goes down to smaller batches until quality holds."""
        problem = self._problem
        samples = problem.epochs * problem.rows
        roomy = [each for size, each in self._speeds.items() if size * _FIRST_TRIAL_STEPS <= samples]
        start = knee(roomy or problem.speeds[:1], NEAR_PEAK).settings["batch_size"]
        scheduled = with_warmup_and_decay(problem.prototype, problem.own_schedule)
        recipe = self._moved(scheduled.replace(max_steps=None, target=None, patience=None), start)

        if self.expected_seconds(recipe.replace(epochs=problem.epochs)) > problem.seconds / 3:
            # Faster steps gain little here, so the gain must come from fewer, and short trials find the rate cheaply.
            for share in _SHORT_RUNS:
                if problem.epochs * share * problem.rows >= _SHORT_TRIAL_STEPS * start:
                    recipe = self._with_best_rate(recipe.replace(epochs=rounded(problem.epochs * share)))
                    if self._passes(recipe):
                        return recipe

        sizes = [size for size in reversed(self._speeds) if size <= start]
        for size in sizes[:-1:2] + sizes[-1:]:
            recipe = self._with_best_rate(self._moved(recipe, size).replace(epochs=rounded(problem.epochs)))
            recipe = self._remedied(recipe, self._remedies() if size == start else [self._lengthened])
            if self._passes(recipe):
                return recipe
        return None

    def _remedies(self) -> list[Callable[[Recipe], Recipe]]:
        """Lists what to try, in turn, where a large batch falls short at every rate."""
        prototype = self._problem.prototype
        techniques = [each for each in all_techniques() if each.is_remedy]
        remedies: list[Callable[[Recipe], Recipe]] = [self._lengthened, self._without_approximations]
        remedies += [partial(self._with_remedy, each) for each in techniques]
        optimizers = {(each.start_from(prototype, prototype) or prototype).optimizer for each in techniques}
        if optimizers <= {prototype.optimizer}:  # The remedies may have moved the best rate, and none has tuned it.
            remedies.append(self._with_best_rate)
        return remedies

    def _remedied(self, recipe: Recipe, remedies: Sequence[Callable[[Recipe], Recipe]]) -> Recipe:
        """Keeps each remedy that helps, until the recipe passes."""
        for remedy in remedies:
            if self._passes(recipe):
                break
            recipe = max(recipe, remedy(recipe), key=self._score)
        return recipe

    def _with_remedy(self, technique: Technique, recipe: Recipe) -> Recipe:
        changed = technique.start_from(recipe, self._problem.prototype) or recipe
        return changed if changed.optimizer == recipe.optimizer else self._with_best_rate(changed)

    def _with_rival_technique(self, technique: Technique, best: Recipe) -> Recipe | None:
        """Gives a recipe with the technique, if one passes in fewer epochs than `best`."""
        shorter = best.replace(epochs=rounded(best.epochs * _SHORTER))
        if (rival := technique.start_from(shorter, self._problem.prototype)) is None:
            return None
        rival = self._with_best_rate(rival)
        return rival if self._passes(rival) else None

    def _without_approximations(self, recipe: Recipe) -> Recipe:
        """If the cheaper steps that change the mathematics clearly cost quality, they stay off at any batch size."""
        keys = [key for technique in all_techniques() if not technique.keeps_mathematics for key in technique.keys]
        exact = {key: getattr(self._problem.prototype, key) for key in keys}
        rival = recipe.replace(**exact)
        if self._passes(rival) or self._score(rival) > self._score(recipe) + 2 * (self._bar - self._floor):
            self._pinned = exact
            return rival
        return recipe

    def _lengthened(self, recipe: Recipe) -> Recipe:
        return recipe.replace(epochs=rounded(min(self._problem.longest, _MUCH_LONGER * recipe.epochs)))

    def _shortened(self, recipe: Recipe) -> Recipe:
        while recipe.epochs * self._problem.rows * _SHORTER >= recipe.batch_size:
            shorter = recipe.replace(epochs=rounded(recipe.epochs * _SHORTER))
            if self.expected_seconds(shorter) > _RIVAL_SHARE * self.expected_seconds(recipe):
                break
            if not self._passes(shorter := self._with_best_rate(shorter)):
                between = shorter.replace(epochs=rounded(recipe.epochs * math.sqrt(_SHORTER)))
                return between if self._passes(between) else recipe
            recipe = shorter
        return recipe

    def _at_another_batch(self, best: Recipe, factor: float) -> Recipe | None:
        """A passing recipe at a neighbouring batch size, with as many epochs as still make it quicker than `best`."""
        size = int(best.batch_size * factor)
        if size not in self._speeds:
            return None
        speed = self._speeds[size]
        seconds = _RIVAL_SHARE * self.expected_seconds(best) - speed.startup_seconds
        epochs = seconds * speed.samples_per_second / self._problem.rows
        # A larger batch does not learn from fewer samples, and a smaller one not from far fewer.
        if epochs < best.epochs * (1 if factor > 1 else _FEWER_SAMPLES):
            return None
        epochs = min(epochs, self._problem.longest)
        rival = self._with_best_rate(self._moved(best, size).replace(epochs=rounded(epochs)))
        return rival if self._passes(rival) else None

    def _with_best_rate(self, recipe: Recipe) -> Recipe:
        """Doubles or halves the rate while that helps, and stops as soon as a trial passes."""
        start = recipe
        for factor in (2.0, 0.5):
            for _ in range(_RATE_DOUBLINGS):
                if self._passes(recipe):
                    return recipe
                rival = recipe.replace(lr=rounded(recipe.lr * factor))
                if self._score(recipe) == -math.inf:  # Only a divergence is the rate's fault, and the way out is down.
                    if factor > 1 or not self._diverged(recipe):
                        break
                elif self._score(rival) <= self._score(recipe):
                    break
                recipe = rival
            if recipe != start:
                break
        return recipe

    def _checked(self, recipe: Recipe) -> Recipe:
        """The quickest of many trials was probably lucky. Strengthens it until it reaches the bar on other seeds.

        It is made longer while that clearly helps. Then it gets half the rate too, since short trials favour a high
        one. Otherwise it moves towards the prototype, whose quality is known.
        """
        scores = {recipe: self._on_other_seeds(recipe)}
        lengthen = halve_rate = True
        for move in range(_MOVES):
            if scores[recipe] >= self._bar:
                return recipe
            longer = recipe.replace(epochs=rounded(recipe.epochs * _LONGER))
            calmer = longer.replace(lr=rounded(recipe.lr / 2))
            if longer.epochs <= self._problem.longest and (lengthen or halve_rate):
                rival = longer if lengthen else calmer
            else:
                rival = self._gentler(recipe, move)
            if self.expected_seconds(rival) > _RIVAL_SHARE * self._problem.seconds:
                break
            scores[rival] = self._on_other_seeds(rival)
            helped = scores[rival] - scores[recipe] > (self._bar - scores[recipe]) / 3
            if rival is longer and not helped:
                lengthen = False
            elif rival is calmer and not helped:
                halve_rate = False
            else:
                recipe, lengthen = rival, True
        return max(scores, key=scores.__getitem__)

    def _on_other_seeds(self, recipe: Recipe) -> float:
        """Stops early only once the seeds that are left could not make up the shortfall, even with luck."""
        seeds, lucky = self._problem.seeds[1:], self._bar + 2 * (self._bar - self._floor)
        scores: list[float] = []
        for seed in seeds:
            scores.append(self._score(recipe, seed))
            if statistics.fmean(scores + [lucky] * (len(seeds) - len(scores))) < self._bar:
                break
        mean = statistics.fmean(scores)
        if not self._problem.hard_bar or len(scores) < 2 or not math.isfinite(mean):
            return mean
        return min(*scores, mean - statistics.stdev(scores))

    def _gentler(self, recipe: Recipe, move: int) -> Recipe:
        """Half the batch, with a rate and a length that are part of the way to the prototype's."""
        prototype, size = self._problem.prototype, recipe.batch_size // 2
        moved = self._moved(recipe, size if size in self._speeds else recipe.batch_size)
        part = 1 / max(3, math.log2(recipe.batch_size / prototype.batch_size))
        epochs = recipe.epochs * max(1, self._problem.epochs / recipe.epochs) ** max(part, (move / (_MOVES - 1)) ** 2)
        same = recipe.optimizer == prototype.optimizer
        lr = recipe.lr * (prototype.peak_lr / recipe.lr) ** part if same else recipe.lr / 2
        return moved.replace(lr=rounded(lr), epochs=rounded(epochs))

    def _diverged(self, recipe: Recipe) -> bool:
        run = self.results.get((recipe, self._problem.seeds[0]))
        return run is not None and run.status in ("diverged", "completed") and self._quality(run) == -math.inf

    def _passes(self, recipe: Recipe) -> bool:
        return self._score(recipe) >= self._floor

    def _score(self, recipe: Recipe, seed: int | None = None) -> float:
        """Validation quality, higher being better; minus infinity for a trial that failed or was never run."""
        key, finalist = (recipe, self._problem.seeds[0] if seed is None else seed), seed is not None
        if key not in self.results:
            passed = [run.seconds for run in self.results.values() if self._quality(run) >= self._floor]
            if not self._may_go_on(not finalist):
                return -math.inf
            # A trial that has outlasted the best so far cannot win.
            limit = self._problem.seconds if finalist else min([self._problem.seconds, *passed])
            (self.results[key],) = self._try_round([Candidate(*key, CLOCK_SLACK * limit + 1)])
        return self._quality(self.results[key])

    def _quality(self, run: Result) -> float:
        return self._problem.direction * run.best.quality if run.status == "completed" and run.best else -math.inf

    def expected_seconds(self, recipe: Recipe) -> float:
        return seconds_for(self._speeds[recipe.batch_size], recipe.epochs * self._problem.rows)

    def _moved(self, recipe: Recipe, size: int) -> Recipe:
        """`recipe` at a batch size, with the settings that were fastest there."""
        prototype = self._problem.prototype
        unset = {key: getattr(prototype, key) for each in self._speeds.values() for key in each.settings}
        moved = at_batch_size(recipe, size)
        if optimizer := optimizer_of(recipe):
            moved = moved.replace(**optimizer.follow_batch(moved, prototype))
        return moved.replace(**unset | self._speeds[size].settings | self._pinned, lr=rounded(moved.lr))
