"""Parameters that the loss uses but the model does not hold, which only a real step shows."""

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from rampup.engine.torch.graph import leaves_of
from rampup.engine.torch.optimizers import IN_THE_MODULE
from rampup.errors import InputError


def parameters_behind(loss: Tensor) -> list[weakref.ref[nn.Parameter]]:
    """Weakly, so that one which the loss makes anew in each call is gone after the backward pass."""
    return [weakref.ref(leaf) for leaf in leaves_of(loss) if isinstance(leaf, nn.Parameter)]


def require_inside(used: Iterable[weakref.ref[nn.Parameter]], module: nn.Module) -> None:
    """Refuses a parameter that the recipe's optimizer does not know of, and so would never train."""
    inside = {id(parameter) for parameter in module.parameters()}
    for reference in used:
        if (parameter := reference()) is not None and id(parameter) not in inside:
            raise InputError(
                f"The loss uses parameters outside the model, one of shape {tuple(parameter.shape)}, which the "
                f"optimizer would not train. {IN_THE_MODULE} If they are meant to stay fixed, call "
                ".requires_grad_(False) on them."
            )
