"""What the loop asks of a framework."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeVar

from rampup.engine.scalars import Scalar
from rampup.loader.batch import Share
from rampup.loader.feed import Feed
from rampup.loader.order import Span
from rampup.recipe import Recipe
from rampup.recipe.schedule import Step
from rampup.runs.results import Profile
from rampup.workload import Pooled

Value = TypeVar("Value")


class Sum(NamedTuple):
    """A mean before its one division."""

    total: float
    weight: float

    @property
    def mean(self) -> float:
        return self.total / self.weight if self.weight else math.nan


class Backend(Protocol):
    """A model and its optimizer on one rank. All ranks must call the same methods in the same order."""

    recipe: Recipe  # as it really runs, with the kind and the settings of a workload's own optimizer
    shapes: dict[str, tuple[int, ...]]  # of the whole parameters, as `model()` built them; a lazy one's is ()
    skipped_steps: int

    @property
    def overflowing(self) -> bool:
        """Whether fp16 has overflowed for so many steps in a row that no loss scale will help."""

    @property
    def parameter_count(self) -> int: ...

    @property
    def dense_parameter_count(self) -> int:
        """Of those whose whole gradient travels between the ranks."""

    def tunable(self) -> list[str]:
        """The recipe keys, besides the precision and the workers, that could make this model's step faster."""

    def choices(self) -> list[str]:
        """What the engine picked, in words."""

    def stage(self, feed: Feed, spans: Iterable[Span]) -> Generator[Share, None, None]:
        """This rank's share of each span, on the device."""

    def step(self, step: Step, shares: Iterator[Share], spans: Sequence[Span]) -> None:
        """Takes the next share of each span as a micro-batch, and one optimizer step on their exact global gradient."""

    def infer(self, share: Share) -> None:
        """The loss's forward pass alone, in the recipe's precision."""

    def drain_loss(self) -> Sum:
        """This rank's training loss since the last call. It waits for the device."""

    def gradient_norm(self) -> float:
        """Of the last step, in a back end that was opened for `check`."""

    def profile(self, steps: Iterator[Step], count: int) -> Profile:
        """Takes about `count` of the steps, and says where their time goes."""

    def evaluating(self) -> AbstractContextManager[None]: ...

    def measure(self, metrics: Callable[[Any, Any], Any], share: Share) -> Mapping[str, Sum | Pooled | Scalar]:
        """The metrics of a share's real rows, within `evaluating`. Pooled columns are NumPy arrays."""

    def model_output(self) -> Callable[..., Any]:
        """What stands in for a workload's `predict` if it has none."""

    def sum_over_ranks(self, values: Sequence[float]) -> list[float]: ...

    def gather(self, value: Value) -> list[Value]:
        """Each rank's `value`, in rank order."""

    def own_seconds(self) -> float:
        """A sample, since the last call, of the part of a step in which this rank waits for no other."""

    def weights(self) -> dict[str, Any]:
        """A copy of this rank's part of the weights: all of them, unless they are sharded.

        They are as a fresh model would hold them. An entry that is no tensor holds other state of the model's.
        """

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        """The same kind of copy, of whole weights from a file."""

    def load_weights(self, weights: dict[str, Any]) -> None:
        """Takes either kind."""

    def state(self) -> dict[str, Any]:
        """All that a resume needs. It is no copy, so the next step changes it."""

    def load_state(self, state: dict[str, Any]) -> None: ...

    def on_host(self, tree: Any) -> Any:
        """For rank 0, a copy of nested values with every array whole and on the host. The others get None for them."""

    def peak_memory_bytes(self) -> int: ...
