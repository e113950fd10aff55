"""`cuda_graphs=true`: a step's kernels are captured once and then replayed, with no Python in between.

A graph is used only once it has repeated an eager step: from the same weights, batch and seed to the same result.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rampup.distributed.collectives import is_expanded
from rampup.engine.torch.agreement import distance, on_host
from rampup.engine.torch.python_state import first_change
from rampup.engine.torch.update import Loss
from rampup.faults.exceptions import first_line
from rampup.loader.batch import Share, map_batch
from rampup.loader.randomness import generator_positions
from rampup.recipe.schedule import Step

# Both are relative, and guesses. The kernels are the same, but atomic additions come in any order, and Adam magnifies
# a gradient that is nothing but rounding.
_TOLERANCE, _UPDATES_TOLERANCE = 0.01, 0.1
_PATIENCE_STEPS = 64  # A guess at how soon batches show that their shapes repeat.


class Capturable(Protocol):
    """The part of a step that a graph holds."""

    parameters: Sequence[Tensor]

    def compute(self, step: Step, shares: Sequence[Share], for_capture: bool) -> Loss: ...

    def prepare_replay(self) -> None:
        """Writes what differs from step to step, such as the rates, where a captured `compute` reads it."""

    def seed(self, step: Step) -> None: ...

    def changing_tensors(self) -> list[Tensor]:
        """All that `compute` changes in place, besides the parameters."""

    def python_state(self) -> dict[str, Any]: ...


def capture(work: Callable[[], Loss]) -> tuple[Callable[[], None], Loss]:
    """Gives the function that replays `work`, and the result that each replay fills."""
    # Streams of the usual priority come from a pool, from which the one that copies batches comes too.
    stream, graph = torch.cuda.Stream(priority=-1), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        with torch.cuda.stream(stream):
            with _refusing_waits():  # A wait inside a capture would leave CUDA's generator and allocator in disorder.
                work()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                result = work()
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return graph.replay, result


@contextmanager
def _refusing_waits() -> Iterator[None]:
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(before)


@dataclass
class _Graph:
    form: object  # of the batches that it takes
    inputs: list[Tensor]
    replay: Callable[[], None]
    loss: Loss
    gradients: list[Tensor | None]
    python_state: dict[str, Any]


class _Moment(NamedTuple):
    """Copies on the host, from before a step or after it."""

    weights: list[Any]
    state: list[Any]
    loss: list[Any]
    gradients: list[Any]

    @classmethod
    def of(cls, work: Capturable, loss: Loss | None = None) -> "_Moment":
        results = ([loss.total], [each.grad for each in work.parameters]) if loss else ([], [])
        return cls(*map(on_host, (work.parameters, work.changing_tensors(), *results)))

    def restore(self, work: Capturable) -> None:
        for tensor, value in zip([*work.parameters, *work.changing_tensors()], self.weights + self.state, strict=True):
            if not is_expanded(tensor):
                tensor.detach().copy_(value)


def _difference(before: _Moment, eager: _Moment, replayed: _Moment) -> str | None:
    comparisons = {
        "loss": (eager.loss, replayed.loss, None, _TOLERANCE),
        "gradient": (eager.gradients, replayed.gradients, None, _TOLERANCE),
        "change of the buffers and the optimizer": (eager.state, replayed.state, before.state, _TOLERANCE),
        "update": (eager.weights, replayed.weights, before.weights, _UPDATES_TOLERANCE),
    }
    for name, (wanted, found, origin, tolerance) in comparisons.items():
        difference, size = distance(wanted, found), distance(wanted, origin)
        if np.isfinite(size) and not difference <= tolerance * size:
            return f"its {name} is {difference:.3g} away from the eager one, of size {size:.3g}"
    return None


class StepGraph:
    """Replays steps whose batches have the captured shapes, and computes all others eagerly."""

    def __init__(self, work: Capturable, give_up: Callable[[str], None]) -> None:
        self._work, self._give_up = work, give_up
        self._graph: _Graph | None = None
        self._last_form: object = None
        self._repeats = self._captures = self._steps = 0
        self.may_be_stale = False  # Set it whenever other code than a step has had the model.

    def run(self, step: Step, shares: Sequence[Share]) -> Loss:
        if self.may_be_stale and self._graph and first_change(self._graph.python_state, self._work.python_state()):
            self._graph, self._captures = None, 0
        self.may_be_stale = False
        batches, tensors = _taken_apart(step, shares)
        form = batches, [each.data_ptr() for each in self._work.parameters]  # An optimizer may move the weights.
        self._repeats, self._last_form = self._repeats + 1 if form == self._last_form else 0, form
        if self._graph and self._graph.form == form:
            return self._replayed(self._graph, tensors)
        if self._repeats >= 2**self._captures:  # Shapes that come and go are thus not captured again and again.
            return self._captured_and_compared(step, shares, form)
        self._steps = 0 if self._graph else self._steps + 1
        if self._steps > _PATIENCE_STEPS:
            self._give_up("the batches differ in their shapes, or in values that are no tensors")
        return self._work.compute(step, shares, for_capture=False)

    def _replayed(self, graph: _Graph, tensors: list[Tensor]) -> Loss:
        if tensors:
            torch._foreach_copy_(graph.inputs, tensors)
        self._work.prepare_replay()
        graph.replay()
        self._set_gradients(graph.gradients)
        loss: Loss = tree_map_only(Tensor, Tensor.clone, graph.loss)
        return loss

    def _captured_and_compared(self, step: Step, shares: Sequence[Share], form: object) -> Loss:
        """The eager step counts, whatever becomes of the graph."""
        work, self._graph, self._steps = self._work, None, 0
        originals = [cloned(share) for share in shares]
        python, generators, before = work.python_state(), generator_positions(), _Moment.of(work)
        loss = work.compute(step, shares, for_capture=False)
        if loss.taken is not None and not loss.taken:  # It would say nothing of the update.
            return loss
        self._captures += 1
        if generator_positions() != generators:
            self._give_up("a step draws random numbers on the host")
        elif changed := first_change(python, work.python_state()):
            self._give_up(f"a step changes {changed} in Python")
        else:
            eager, gradients = _Moment.of(work, loss), [each.grad for each in work.parameters]
            try:
                graph = self._captured(step, originals, form)
                before.restore(work)
                work.seed(step)
                replayed = _Moment.of(work, self._replayed(graph, _taken_apart(step, originals)[1]))
                flaw = _difference(before, eager, replayed)
            except Exception as error:
                flaw = f"the capture failed: {first_line(error)}"
            eager.restore(work)
            self._set_gradients(gradients)
            if flaw:
                self._give_up(flaw)
            else:
                self._graph = graph
        return loss

    def _captured(self, step: Step, shares: Sequence[Share], form: object) -> _Graph:
        work, static = self._work, [cloned(share) for share in shares]
        work.prepare_replay()
        replay, loss = capture(lambda: work.compute(step, list(map(_repacked, static)), for_capture=True))
        gradients = [each.grad for each in work.parameters]
        return _Graph(form, _taken_apart(step, static)[1], replay, loss, gradients, work.python_state())

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._work.parameters, gradients, strict=True):
            parameter.grad = gradient


def _taken_apart(step: Step, shares: Sequence[Share]) -> tuple[object, list[Tensor]]:
    """Gives all that must stay the same for a replay, and the tensors, whose values may change."""
    tensors: list[Tensor] = []
    leaves: list[object] = []

    def note(leaf: Any) -> None:
        if isinstance(leaf, Tensor) and leaf.layout == torch.strided:
            tensors.append(leaf)
            leaves.append((leaf.shape, leaf.dtype))
        elif isinstance(leaf, np.ndarray):
            leaves.append(leaf.tolist())
        else:
            leaves.append(leaf if isinstance(leaf, str | int | float | None) else object())

    nesting = [(repr(map_batch(note, share.data)), share.real) for share in shares]
    return (step.rows, nesting, leaves), tensors


def cloned(share: Share) -> Share:
    """For a second call of a loss, which may change its batch."""
    return share._replace(data=map_batch(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, share.data))


def _repacked(share: Share) -> Share:
    """Has the same tensors in containers of its own, out of which the loss may take what it likes."""
    return share._replace(data=map_batch(lambda leaf: leaf, share.data))
