"""The training loop. It takes steps, and a few times a second it syncs the ranks and calls the hooks.

Between two syncs it never waits for the device. At a sync all ranks know the same loss and the same time, so each hook
comes to the same decision on all of them.
"""

import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Literal

from rampup.engine.backend import HOPELESS_OVERFLOWS, Backend, Sum, Tally
from rampup.engine.context import RunContext
from rampup.engine.training.progress import Progress
from rampup.loader.order import Span
from rampup.recipe.schedule import Step, total_samples

Ending = Literal[
    "epochs",
    "max_steps",
    "target",
    "patience",
    "after_validation",
    "interrupted",
    "preempted",
    "diverged",
    "out_of_time",
    "no_direction",
]

_SECONDS_BETWEEN_SYNCS = 0.25  # Often enough for a progress bar and a prompt stop, and too seldom to cost time.


class Training:
    """What the hooks see. One that replaces `run`, as for a new period, has the loop go on with that one's steps."""

    def __init__(self, run: RunContext, backend: Backend, progress: Progress) -> None:
        self.run, self.backend, self.progress = run, backend, progress
        self._origin = time.perf_counter() - progress.seconds

    @property
    def total_samples(self) -> int:
        return total_samples(self.run.recipe, self.run.rows["train"])

    @property
    def is_at_the_end(self) -> bool:
        return self.progress.samples == self.total_samples

    @property
    def overflowing(self) -> bool:
        """Whether fp16 has overflowed for so many steps in a row that no loss scale will help."""
        return self.overflows_in_a_row >= HOPELESS_OVERFLOWS

    @property
    def overflows_in_a_row(self) -> int:
        scale = self.backend.state.loss_scale
        return scale.overflows_in_a_row if scale else 0

    def sync(self, *values: float) -> list[float]:
        """Sets the clock to the mean of the ranks' clocks, and returns `values` summed over the ranks."""
        seconds, *sums = self.run.sum_over_ranks([time.perf_counter() - self._origin, *values])
        self.progress.seconds = seconds / self.run.world.size
        return sums


@dataclass(frozen=True)
class Stretch:
    """The steps from one sync to the next."""

    last: Step
    steps: int
    samples: int
    seconds: float
    loss: Sum  # of all ranks
    tally: Tally  # of this rank


# A hook may end the run, and then the later ones are not called. One that takes long calls `training.sync()` after its
# work, or that time would count as the next stretch's.
Hook = Callable[[Training, Stretch], Ending | None]


def train(training: Training, hooks: Sequence[Hook]) -> Ending:
    """Trains until a hook ends the run or no step is left."""
    run = None
    while run is not training.run:
        run = training.run
        with closing(_stretches(training)) as stretches:
            for stretch in stretches:
                for hook in hooks:
                    if ending := hook(training, stretch):
                        return ending
    return "epochs" if training.is_at_the_end else "max_steps"


def _stretches(training: Training) -> Generator[Stretch, None, None]:
    """Takes the remaining steps, and yields at each sync. There is one before each evaluation and at the end."""
    backend, progress = training.backend, training.progress
    stride = 1  # steps from one sync to the next
    with closing(take_steps(training.run, backend, progress)) as steps:
        for step in steps:
            count = step.number - progress.steps
            if count < stride and not (step.evaluate or step.averaged_at or training.overflowing):
                continue
            tally, began = backend.tally(), progress.seconds
            loss = Sum(*training.sync(*tally.loss))
            stretch = Stretch(step, count, step.samples - progress.samples, progress.seconds - began, loss, tally)
            progress.advance(step, loss, stretch.seconds)
            stride = max(1, min(2 * stride, int(_SECONDS_BETWEEN_SYNCS * count / stretch.seconds)))
            if overflows := training.overflows_in_a_row:
                stride = min(stride, HOPELESS_OVERFLOWS - overflows)
            yield stretch


def take_steps(run: RunContext, backend: Backend, progress: Progress | None = None) -> Generator[Step, None, None]:
    """Takes the run's remaining steps, and yields each once it is taken."""
    feed, progress = run.feeds["train"], progress or Progress()
    samples, steps = progress.samples, progress.steps

    def spans() -> Iterator[Span]:
        for step in run.steps(samples, steps):
            run.heartbeat.reading_step = 0 if feed.plans_ahead else step.number
            yield from run.micro_spans(step)

    with closing(backend.stage(feed, spans())) as shares:
        for step in run.steps(samples, steps):
            if progress.rate_factor != 1:
                step = replace(step, lr_factor=step.lr_factor * progress.rate_factor)
            run.heartbeat.step = step.number
            backend.step(step, shares, run.micro_spans(step))
            yield step
