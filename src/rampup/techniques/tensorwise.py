"""A torch optimizer from the rule that updates one tensor. A technique imports this only once it is built."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Changes a weight in place, given its gradient, its state, which is empty at first, and its group's settings.
Rule = Callable[[Tensor, Tensor, dict[str, Any], dict[str, Any]], None]


def optimizer_from(rule: Rule, name: str, groups: list[dict[str, Any]], **defaults: Any) -> torch.optim.Optimizer:
    @torch.no_grad()
    def step(self: torch.optim.Optimizer, closure: None = None) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    rule(weight, weight.grad, self.state[weight], group)

    kind: type[torch.optim.Optimizer] = type(name, (torch.optim.Optimizer,), {"step": step})
    return kind(groups, defaults)


def norm(tensor: Tensor) -> Tensor:
    """Gives the norm of the whole tensor, even if this rank holds a slice."""
    value: Any = torch.linalg.vector_norm(tensor)
    whole: Tensor = value.full_tensor() if hasattr(value, "full_tensor") else value
    return whole


def trust_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """Divides two norms. It gives 1 where either is 0, so that a tensor that starts at zero can still move."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)
