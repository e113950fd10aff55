"""A torch optimizer from the rule that updates one tensor. A technique imports this only once it is built."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor

# Changes a weight in place, given its gradient, its state, which is empty at first, and its group's settings.
Rule = Callable[[Tensor, Tensor, dict[str, Any], dict[str, Any]], None]


class _Tensorwise(torch.optim.Optimizer):
    rule: Rule

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.rule(weight, weight.grad, self.state[weight], group)


def optimizer_from(rule: Rule, name: str, groups: list[dict[str, Any]], **defaults: Any) -> torch.optim.Optimizer:
    optimizer = _class_named(name)(groups, defaults)
    optimizer.rule = rule
    return optimizer


@cache
def _class_named(name: str) -> type[_Tensorwise]:
    """Messages call an optimizer by its class."""
    return type(name, (_Tensorwise,), {})


def norm(tensor: Tensor) -> Tensor:
    """Gives the norm of the whole tensor, even if this rank holds a slice."""
    value: Any = torch.linalg.vector_norm(tensor)
    whole: Tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
    return whole


def on_whole(function: Callable[[Tensor], Tensor], tensor: Any) -> Tensor:
    """Applies a function that needs the whole tensor. If this rank holds a slice, it gets its slice of the result."""
    if not hasattr(tensor, "full_tensor"):
        return function(tensor)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(function(tensor.full_tensor()), tensor.device_mesh, tensor.placements, src_data_rank=None)


def adam_direction(gradient: Tensor, state: dict[str, Any], group: dict[str, Any]) -> Tensor:
    """Updates Adam's two averages, and gives the one over the root of the other."""
    if not state:
        state.update(step=0, mean=torch.zeros_like(gradient), square=torch.zeros_like(gradient))
    state["step"] += 1
    beta1, beta2 = group["betas"]
    mean: Tensor = state["mean"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
    square = state["square"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
    return mean.div_(square.sqrt_().add_(group["eps"]))


def trust_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divides two norms. It gives 1 where either is 0, so that a tensor that starts at zero can still move."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)
