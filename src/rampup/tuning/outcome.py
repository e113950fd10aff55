"""`scale.json`: all that `scale` found, and all that its report shows."""

import math
from typing import Literal

from rampup.recipe import Recipe
from rampup.runs.files import Record, Score, Stored
from rampup.runs.results import Description, Measurement, Result, Status
from rampup.tuning.check import Difference
from rampup.tuning.speedup import Speedup
from rampup.tuning.verdict import Attainment, Comparison

Verdict = Literal["kept", "worse", "inconclusive", "no_gain", "reached_target", "same_result"]

CONFIRMED = ("kept", "reached_target", "same_result")
SEARCH_METHOD = 2


class Trial(Record):
    """A run, in brief."""

    recipe: Recipe
    seed: int
    status: Status
    seconds: float
    valid: Score
    test: Score
    curve: list[tuple[float, Score]]  # seconds and validation quality
    peak_memory_bytes: int = 0

    @classmethod
    def of(cls, run: Result) -> "Trial":
        valid, test = (run.score(split) if split in run.metrics else math.nan for split in ("valid", "test"))
        curve = [(point.seconds, point.quality) for point in run.curve]
        return cls.model_validate(dict(run) | {"valid": valid, "test": test, "curve": curve})


class Rung(Record):
    name: str
    trial: Trial
    aside: bool = False  # The rungs above do not build on it.


class Contribution(Record):
    """What one technique gave."""

    title: str
    basis: Literal["timed", "modelled", "untimed", "failed"]
    gain: float | None = None  # by which it shortens a run
    is_used: bool = False  # by the winner
    message: str | None = None  # of its failure


class Outcome(Stored):
    format: int = 2
    verdict: Verdict
    summary: str
    advice: list[str] = []  # what to do next, where no recipe is offered
    learns: bool = True
    warnings: list[str] = []
    speedup: Speedup | None = None
    comparison: Comparison | None = None
    differences: list[Difference] = []  # of the first steps, for `--quick`
    target: float | None = None
    attainment: Attainment | None = None
    search_seconds: float  # the probes and the search
    seconds: dict[str, float]  # by stage, start-up of each run included
    runs_to_repay: int | None = None  # after this many runs, the time saved exceeds all that was spent
    prototype: Recipe
    winner: Recipe | None = None
    winner_command: str | None = None  # for a shell, once the winner of a command is confirmed
    reference: list[Trial] = []  # on the clock of the confirmation
    bar: float | None = None  # the validation quality that the search aimed at
    search: list[Trial] = []
    search_method: int = 1  # A search by an earlier one cannot be replayed, so a resume keeps its winner.
    contributions: list[Contribution] = []
    confirmation: list[Trial] = []
    ladder: list[Rung] = []
    probes: list[Measurement] = []
    profiles: dict[str, Measurement] = {}  # of the prototype and the winner
    name: str
    workload: Description
    command: str

    @property
    def is_confirmed(self) -> bool:
        return self.verdict in CONFIRMED

    @property
    def offered(self) -> Recipe:
        """What `recipe.yaml` holds: the winner only once its quality is shown."""
        return self.winner if self.winner and self.is_confirmed else self.workload.recipe
