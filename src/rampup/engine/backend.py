"""What the loop asks of a framework: six operations, and a way to take the state out and put it back."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

from rampup.engine.scalars import Scalar
from rampup.loader.batch import Share
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.recipe import Recipe
from rampup.recipe.schedule import Step
from rampup.workload import Pooled

GROWTH_INTERVAL = 2000  # as in torch's GradScaler
HOPELESS_OVERFLOWS = 32  # which take the first loss scale from 2**16 to 2**-16


class Sum(NamedTuple):
    """A mean before its one division."""

    total: float
    weight: float

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else math.nan

    def fetched(self) -> "Sum":
        return Sum(float(self.total), float(self.weight))


# Gives a metrics function's values on a share's real rows. Pooled columns are NumPy arrays.
# The values may still be on their way from the device until `evaluating` ends, or until a `tally`.
Measure = Callable[[Callable[..., Any], Share], Mapping[str, Sum | Pooled | Scalar]]


class Built(NamedTuple):
    """What a back end has made of the workload and the recipe."""

    recipe: Recipe  # as it really runs, with the kind and the settings of a workload's own optimizer
    shapes: dict[str, tuple[int, ...]]  # of the whole parameters, as `model()` built them; a lazy one's is ()
    parameters: int
    dense_parameters: int  # those whose whole gradient travels between the ranks
    notes: list[str]  # what the engine picked, in words
    dropped: Mapping[str, str] = MappingProxyType({})  # by recipe key, the fast paths that were given up, and why


class Traits(NamedTuple):
    """What decides which techniques apply."""

    tunable: list[str]  # the recipe keys that could make a step faster, besides the precision and the loader's
    table_scale: float = 1  # how many times as large the embedding tables' initial weights are as the other matrices'


class Tally(NamedTuple):
    """What this rank's steps have come to."""

    loss: Sum  # since the last tally
    own_seconds: float  # a sample of the part of a step in which this rank waits for no other
    gradient_norm: float | None  # of the last step, in a back end that was opened for `check`


@dataclass
class LossScale:
    """Keeps fp16 gradients in range: halves after an overflow, and doubles after a long time without one."""

    value: float = 2.0**16
    good_steps: int = 0
    overflows_in_a_row: int = 0

    def accepts(self, norm: float) -> bool:
        """Whether the gradients are finite. They are already summed, so all ranks reach the same answer."""
        if math.isfinite(norm):
            self.good_steps, self.overflows_in_a_row = self.good_steps + 1, 0
            if self.good_steps % GROWTH_INTERVAL == 0:
                self.value *= 2
            return True
        self.value, self.good_steps, self.overflows_in_a_row = self.value / 2, 0, self.overflows_in_a_row + 1
        return False


class State(Protocol):
    """The weights and all else that a resume needs."""

    # Both are as of the last tally.
    loss_scale: LossScale | None
    skipped_steps: int  # in the whole run

    def weights(self) -> dict[str, Any]:
        """Copies this rank's part of the weights: all of them, unless they are sharded.

        They are as a fresh model would hold them. An entry that is no tensor holds other state of the model's.
        """

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        """Makes the same kind of copy, of whole weights from a file."""

    def load_weights(self, weights: dict[str, Any]) -> None:
        """Takes either kind."""

    def checkpoint(self) -> dict[str, Any]:
        """Gives the weights and what else only this framework has. It is no copy, so the next step changes it."""

    def load_checkpoint(self, saved: dict[str, Any]) -> None: ...

    def on_host(self, tree: Any) -> Any:
        """Copies nested values for rank 0, with every array on the host. The others get None for them.

        Of a sharded torch tensor, each rank gets its own slice.
        """


class Backend(Protocol):
    """A model and its optimizer on one rank. All ranks must call the same methods in the same order."""

    @property
    def state(self) -> State: ...

    def describe(self) -> Built: ...

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        """Yields this rank's share of each span, on the device."""

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> None:
        """Takes the next share of each span as a micro-batch, and one optimizer step on their exact global gradient."""

    def tally(self) -> Tally:
        """Waits for the device, and reports on the steps since the last call."""

    def evaluating(self) -> AbstractContextManager[Measure]: ...

    def call_hook(self, hook: Callable[..., object], step: Step, metrics: Mapping[str, float]) -> object:
        """Calls a workload's hook with the model, after a step."""
