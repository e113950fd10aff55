"""What a loss was computed from, read from its autograd graph."""

from collections.abc import Iterator
from typing import Any

from torch import Tensor


def nodes_of(loss: Tensor) -> Iterator[Any]:
    """Each node of the graph once."""
    waiting = [loss.grad_fn] if loss.grad_fn else []
    seen = set(waiting)
    while waiting:
        yield (node := waiting.pop())
        for earlier, _ in node.next_functions:
            if earlier is not None and earlier not in seen:
                seen.add(earlier)
                waiting.append(earlier)


def leaves_of(loss: Tensor) -> list[Tensor]:
    """The tensors that a backward pass would give a gradient, but for any that a node reaches by a pass of its own."""
    return [node.variable for node in nodes_of(loss) if node.name() == "torch::autograd::AccumulateGrad"]
