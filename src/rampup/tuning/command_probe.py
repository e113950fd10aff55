"""The probe of a user's command: short runs that show what larger batches and its choices do to its time."""

import math
from dataclasses import dataclass, field

import numpy as np
from scipy.optimize import nnls

from rampup.recipe import Recipe
from rampup.runs.command import Command
from rampup.runs.results import Measurement
from rampup.tuning.probe import Speeds
from rampup.tuning.trials import Trials
from rampup.wording import duration

# All are guesses.
_GROWTHS = (4, 16, 64)  # of the batch
_LEVEL = 1.15  # times the speed of the size before, under which a larger batch has nothing to add
_MOST_STARTUP = 0.9  # of a short run
_SLACK = 3  # of a short run's time limit, over the first one's time


@dataclass
class CommandProber:
    """Its measurements count samples as `Command.rows` does. The gain of a choice goes by `NAME=VALUE`."""

    trials: Trials
    command: Command
    prototype: Recipe
    run_seconds: float  # of the prototype
    deadline: float  # on the trials' clock
    seed: int
    found: Speeds = field(default_factory=Speeds)
    _limit: float | None = None

    def probe(self) -> Speeds:
        short = self.command.shortest(self.prototype)
        share = short.epochs / self.prototype.epochs
        if share == 1 or (seconds := self._seconds(short)) is None:
            short, share, seconds = self.prototype, 1, self.run_seconds
        self._limit = _SLACK * seconds
        startup = 0 if share == 1 else (seconds - share * self.run_seconds) / (1 - share)
        startup = float(np.clip(startup, 0, _MOST_STARTUP * min(seconds, self.run_seconds)))
        working = {1: seconds - startup}  # by the growth of the batch
        for growth in _GROWTHS if "batch_size" in self.command.numbers else ():
            larger = self._seconds(short.replace(batch_size=growth * short.batch_size))
            if larger is None:
                break
            last = working[max(working)]
            working[growth] = max(larger - startup, working[1] / growth)
            if _LEVEL * working[growth] > last:
                break
        for name, options in self.command.choices.items():
            for choice in (f"{name}={option}" for option in options[1:]):
                if chosen := self._seconds(short.replace(command_choices=(choice,)), choice):
                    self.found.gains[choice] = working[1] / max(chosen - startup, working[1] / _GROWTHS[0])
        self.found.by_batch = self._by_batch(working, startup)
        return self.found

    def _by_batch(self, working: dict[int, float], startup: float) -> list[Measurement]:
        """Fits a step that takes a fixed time and a time for each row, and scales it to the prototype's whole run."""
        terms = np.array([[1 / growth, 1] for growth in working])
        by_step, by_row = nnls(terms / np.array([*working.values()])[:, None], np.ones(len(working)))[0]
        if len(working) == 1:
            by_step, by_row = 0, 1
        speed = self.prototype.epochs * self.command.rows / (self.run_seconds - startup)
        may_halve = "batch_size" in self.command.numbers and self.prototype.batch_size > 1
        growths = [2.0**power for power in range(-1 if may_halve else 0, round(math.log2(max(working))) + 1)]
        return [
            Measurement(
                settings={"batch_size": int(growth * self.prototype.batch_size)},
                samples_per_second=speed * (by_step + by_row) / (by_step / growth + by_row),
                startup_seconds=startup,
            )
            for growth in growths
        ]

    def _seconds(self, recipe: Recipe, choice: str | None = None) -> float | None:
        """Gives None for a run that failed, or for which there is no time."""
        trials, found, label = self.trials, self.found, self.command.label(recipe)
        if trials.total_seconds > self.deadline:
            trials.say(f"  There is no time to probe {label}.")
            return None
        run = trials.train("probe", recipe, self.seed, f"Probing {label}", self._limit)
        found.seconds += run.cost_seconds
        found.disturbed |= run.load.disturbed
        if run.result.status in ("completed", "diverged", "out_of_time"):
            trials.say(f"  {label}: {duration(run.result.seconds)}")
            return run.result.seconds
        trials.say(f"  {label}: {run.result.message}")
        if choice:
            found.failures[choice] = run.result.message or ""
        return None
