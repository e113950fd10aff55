"""What a loss was computed from, read from its autograd graph, such as parameters that the model does not hold."""

import gc
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from rampup.engine.torch.optimizers import IN_THE_MODULE
from rampup.errors import InputError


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


def parameters_behind(loss: Tensor) -> list[weakref.ref[nn.Parameter]]:
    """Weakly, so that one which the loss makes anew in each call is gone after the backward pass."""
    return [weakref.ref(leaf) for leaf in leaves_of(loss) if isinstance(leaf, nn.Parameter)]


def require_inside(used: Iterable[weakref.ref[nn.Parameter]], module: nn.Module) -> None:
    """Refuses a parameter that the recipe's optimizer does not know of, and so would never train."""
    inside = {id(parameter) for parameter in module.parameters()}
    outside = [each for reference in used if (each := reference()) is not None and id(each) not in inside]
    fixed = _in_eval_mode() if outside else set()
    for parameter in outside:
        if id(parameter) not in fixed:
            raise InputError(
                f"The loss uses parameters outside the model, one of shape {tuple(parameter.shape)}, which the "
                f"optimizer would not train. {IN_THE_MODULE} If they are meant to stay fixed, call "
                ".requires_grad_(False) on them."
            )


def _in_eval_mode() -> set[int]:
    """The ids of the parameters of all modules in eval mode, such as a teacher, which nobody means to train."""
    modules = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
    resting = [module for module in modules if not vars(module).get("training", True)]
    return {id(parameter) for module in resting for parameter in module.parameters(recurse=False)}
