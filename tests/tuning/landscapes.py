"""Simulated workloads, on which the best recipe is known. Their laws are not those that the search assumes."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from rampup import Recipe
from rampup.runs.results import Description, Evaluation, Machine, Measurement, Result
from rampup.tuning.aim import Aim
from rampup.tuning.clock import Run
from rampup.tuning.load import Load
from rampup.tuning.probe import Speeds
from rampup.tuning.quality_model import Bar
from rampup.tuning.search import Problem, Search
from rampup.tuning.space import Space

ROWS = 100_000
PROTOTYPE = Recipe(lr=0.001, batch_size=64, epochs=10)
SIZES = [16 * 2**power for power in range(10)]
BAR, LOADING_SECONDS = 0.9, 2


@dataclass
class Landscape:
    """The error falls by a power of the useful samples. The prototype, with 1 of those, is just at the bar."""

    best_lr: float = 0.01  # at a batch of 256
    head_start: float = 3
    critical_batch: float = 1000
    gains: dict = field(default_factory=lambda: {"adam": 1, "adamw": 1, "muon": 1.5, "soap": 1.3, "lamb": 0.7})
    free_rows: float = 300  # a step's overhead, in rows
    exponent: float = 0.5
    error: float = 0.03
    noise: float = 0.001
    seed: int = 0
    ceiling: float = 1
    ceiling_by_rate: float = 0  # that each doubling of the rate takes off it, as noisier steps settle less well
    crashes: object = lambda recipe: False

    @classmethod
    def drawn(cls, seed):
        rng = np.random.default_rng(seed)

        def around(middle, doublings):
            return middle * 2 ** rng.normal(0, doublings)

        gains = {"adam": 1, "adamw": 1, "muon": around(1.4, 0.7), "soap": around(1.2, 0.7), "lamb": around(0.7, 0.5)}
        shape = rng.uniform(0.3, 1), around(0.03, 1), around(0.001, 1)
        return cls(around(0.01, 1.7), around(3, 0.8), around(1000, 1.5), gains, around(200, 2), *shape, seed)

    def seconds(self, recipe):
        update = {"muon": 0.6, "soap": 0.5}.get(recipe.optimizer, 0) * self.free_rows
        rows = recipe.epochs * ROWS * (1 + (self.free_rows + update) / recipe.batch_size)
        return 60 * rows / (PROTOTYPE.epochs * ROWS * (1 + self.free_rows / PROTOTYPE.batch_size))

    def rate_for(self, recipe):
        return self.best_lr * (recipe.batch_size / 256) ** 0.35 * (1 if "adam" in recipe.optimizer else 2)

    def quality(self, recipe):
        """None is a divergence."""
        off = math.log2(recipe.lr / self.rate_for(recipe))
        if off > 3:
            return None
        steps = recipe.epochs * ROWS / recipe.batch_size
        useful = recipe.epochs / PROTOTYPE.epochs * self.head_start * self.gains[recipe.optimizer]
        useful /= (1 + recipe.batch_size / self.critical_batch) * (1 + 30 / steps)
        useful /= 2 ** (0.3 * off**2 if off > 0 else math.hypot(off, 2) - 2)
        useful *= 0.8 if recipe.weight_decay else 1
        ceiling = self.ceiling - self.ceiling_by_rate * off
        return min(ceiling, max(0.1, BAR + self.error * (1 - useful**-self.exponent)))

    def best_seconds(self):
        times = [math.inf]
        for optimizer, size in itertools.product(self.gains, SIZES):
            recipe = Recipe(optimizer=optimizer, batch_size=size)
            lengths = (recipe.replace(lr=self.rate_for(recipe), epochs=epochs) for epochs in np.geomspace(0.05, 15, 60))
            times.append(next((self.seconds(each) for each in lengths if self.quality(each) >= BAR), math.inf))
        return min(times)

    def train(self, recipe, seed, slots):
        if self.crashes(recipe):
            return Result(status="failed", message="It crashed.", recipe=recipe)
        quality, seconds = self.quality(recipe), self.seconds(recipe) * slots**0.4
        noisy = (quality or 0) + np.random.default_rng([self.seed, seed]).normal(0, self.noise)
        point = Evaluation(step=1, samples=1, seconds=seconds, quality=noisy, train_loss=0, metrics={})
        scores = {"curve": [point], "quality_measure": "score", "metrics": {"valid": {"score": noisy}}}
        return Result(status="diverged" if quality is None else "completed", seconds=seconds, recipe=recipe, **scores)

    def search(self, seconds=150, slots=2, bar=BAR, prototype=PROTOTYPE):
        """Gives the finished search, and the seconds that it took."""
        machine = Machine.model_construct(gpus=0)
        workload = Description.model_construct(recipe=prototype, rows={"train": ROWS}, steps=15_625, machine=machine)
        speeds = Speeds([self._measurement(size) for size in SIZES])
        gap = self.error * (4**self.exponent - 1)
        space = Space(workload, prototype, speeds, prototype.epochs * ROWS, evaluation_seconds=0)
        aim = Aim(Bar(bar, gap, self.noise), space.samples, 60, lower_bar=Bar(bar - 0.004, gap, self.noise))
        search, spent = Search(Problem(space, aim, 1, range(100), slots)), 0
        while candidates := search.ask(seconds - spent):
            results = [self.train(each.recipe, each.seed, slots) for each in candidates]
            took = LOADING_SECONDS + max(each.seconds for each in results)
            search.tell([Run(each, [], Load(), took / len(results)) for each in results])
            spent += took
        return search, spent

    def _measurement(self, size):
        return Measurement(
            settings={"batch_size": size}, samples_per_second=ROWS / self.seconds(Recipe(batch_size=size))
        )
