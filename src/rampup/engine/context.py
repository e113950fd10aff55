"""A run as one rank sees it: the workload, the recipe, the rows and the other ranks."""

import dataclasses
import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rampup.distributed.collectives import Ranks, Value
from rampup.engine.feeds import halves, open_feeds, reading_by
from rampup.errors import InputError
from rampup.faults.heartbeat import WAITING, Heartbeat
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.loader.randomness import key
from rampup.recipe import Recipe
from rampup.recipe.plateau import Plateau
from rampup.recipe.schedule import Step, count_steps, in_epochs, plan_steps, total_samples
from rampup.runs.folder import RunFolder
from rampup.runs.identity import Identity
from rampup.runs.spec import RunSpec
from rampup.workload import Workload
from rampup.world import World

_PERIOD_MEMBERS = {"train", "test", "transform", "final_metrics"}
_PERIOD_RULE = "It must give train and test, and may give transform and final_metrics."


@dataclass(frozen=True)
class RunContext:
    spec: RunSpec
    folder: RunFolder
    world: World
    workload: Workload
    recipe: Recipe
    feeds: dict[str, Feed]  # by split
    heartbeat: Heartbeat
    ranks: Ranks
    notes: Sequence[str] = ()  # on how the recipe came about
    period: int = 0  # of a workload that has periods
    identity: Identity = dataclasses.field(default_factory=Identity)  # as far as it is known before the model is built

    @property
    def rows(self) -> dict[str, int]:
        return {split: len(feed) for split, feed in self.feeds.items()}

    @property
    def sharded(self) -> bool:
        return self.recipe.strategy == "fsdp" and self.world.size > 1

    @property
    def accumulates(self) -> bool:
        """Whether some step is cut into micro-batches. A later period may have more rows than this one."""
        largest: int = self.recipe.batch_size * 2 ** int(math.log2(self.recipe.grow_batch))
        if not self.workload.periods:
            largest = min(largest, self.rows["train"])
        return (self.recipe.micro_batch_size or math.inf) * self.world.size < largest

    def with_recipe(self, recipe: Recipe) -> "RunContext":
        feeds = {split: reading_by(recipe, self.workload, feed) for split, feed in self.feeds.items()}
        return dataclasses.replace(self, recipe=recipe, feeds=feeds)

    def in_period(self, number: int) -> "RunContext":
        name, members = list((self.workload.periods or {}).items())[number]
        self.heartbeat.mark(f"opening period {name}", excused=True)
        if not {"train", "test"} <= (changes := dict(members())).keys() <= _PERIOD_MEMBERS:
            raise InputError(f"Period {name} gives {', '.join(changes)}. {_PERIOD_RULE}")
        workload = dataclasses.replace(self.workload, **changes)
        seed = key(self.spec.seed, "period", number)
        feeds = open_feeds(workload, self.world, seed, self.recipe)
        return dataclasses.replace(self, workload=workload, feeds=feeds, period=number)

    def after_periods(self, finished: int) -> "RunContext":
        """The run in the period that follows, or in the last. Without periods it stays as it is."""
        return self.in_period(min(finished, len(self.workload.periods) - 1)) if self.workload.periods else self

    def steps(self, samples: int = 0, steps: int = 0) -> Iterator[Step]:
        return plan_steps(self.recipe, len(self.feeds["train"]), self.workload.schedule, samples, steps)

    def count_steps(self) -> int:
        rows = len(self.feeds["train"])
        whole = count_steps(self.recipe, rows, total_samples(self.recipe, rows))
        return min(whole, self.recipe.max_steps or whole)

    def micro_spans(self, step: Step) -> list[Span]:
        """The step cut into global micro-batches, so that all ranks take the same number of them.

        A rank that drives several replicas takes one for each at a time.
        """
        size = self._fitting(-(-step.rows // self.recipe.replicas))
        return Span(step.epoch, step.start, step.stop, step.start).cut(size)

    def evaluation_spans(self, split: str) -> list[Span]:
        return Span(0, 0, len(self.feeds[split])).cut(self.usual_span(training=False))

    def usual_span(self, training: bool) -> int:
        """The rows of a global micro-batch, unless it is an epoch's last or the batch has grown."""
        evaluated = self.workload.eval_batch_size or self.workload.recipe.batch_size
        return self._fitting(self.recipe.batch_size if training else evaluated)

    def fingerprint(self) -> str:
        """A quick digest of a sample of the data. `identity` has the digests of all of it."""
        parts = " ".join(feed.source.fingerprint() for feed in self.feeds.values())
        if self.workload.periods:  # The others are not opened for this, so their names and the label stand for them.
            parts += repr((list(self.workload.periods), self.workload.data_label))
        return hashlib.blake2b(parts.encode(), digest_size=8).hexdigest()

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]:
        self.heartbeat.mark(WAITING)
        return self.ranks.sum(values)

    def gather(self, value: Value) -> list[Value]:
        """Gives each rank's `value`, in rank order. Before the first step, another rank may load for long."""
        self.heartbeat.mark(WAITING, excused=self.heartbeat.step == 0)
        return self.ranks.gather(value)

    def record(self, event: str, **values: object) -> None:
        if self.world.rank == 0:
            self.folder.record(event, **values)

    def _fitting(self, rows: int) -> int:
        micro = self.recipe.micro_batch_size
        return min(rows, micro * self.world.size) if micro else rows


def open_splits(spec: RunSpec, world: World, workload: Workload, recipe: Recipe) -> dict[str, Feed]:
    """Opens a run's feeds, and refuses a recipe that does not fit the workload."""
    feeds = open_feeds(workload, world, spec.seed, recipe)
    for name in ("target", "patience"):
        if getattr(recipe, name) is not None and "valid" not in feeds:
            fix = f"Periods cannot have any, so leave {name} out" if workload.periods else "Add some"
            raise InputError(f"A {name} goes by the validation score, but the workload has no valid= rows. {fix}.")
    _require_validations(workload, recipe, feeds)
    if recipe.command_choices:
        raise InputError("command_choices is for a command that `scale` tunes, and not for a workload. Leave it out.")
    if workload.schedule and recipe.grow_batch > 1:
        raise InputError(
            "grow_batch follows the recipe's decay, which the workload's schedule replaces. Leave one out."
        )
    if workload.periods and recipe.average:
        raise InputError("Periods go on from the last weights and not from an average, so leave average out.")
    if spec.hold_back and "valid" in feeds and "test" not in feeds:
        feeds["valid"], feeds["test"] = halves(feeds["valid"])
    return feeds


def _require_validations(workload: Workload, recipe: Recipe, feeds: dict[str, Feed]) -> None:
    plateau = workload.schedule if isinstance(workload.schedule, Plateau) and not recipe.cooldown else None
    if "valid" not in feeds and (workload.after_validation or plateau):
        what = "ReduceLROnPlateau" if plateau else "after_validation"
        raise InputError(f"{what} follows the validation scores, but the workload has no valid= rows. Add some.")
    prototypes_epochs = in_epochs(workload.recipe, len(feeds["train"])).epochs
    if plateau and plateau.steps > math.ceil(prototypes_epochs / recipe.eval_every):
        raise InputError(
            f"ReduceLROnPlateau needs {plateau.steps} validations in a run, and the recipe has fewer. Lower "
            "eval_every, or the steps that from_scheduler was given."
        )
