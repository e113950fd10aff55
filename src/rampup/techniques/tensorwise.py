"""A torch optimizer from the rule that updates one tensor. A technique imports this only once it is built."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rampup.recipe import Recipe

# Changes a weight in place, given its gradient, its state, which is empty at first, and its group's settings.
Rule = Callable[[Tensor, Tensor, dict[str, Any], dict[str, Any]], None]
# Gives what is taken from a weight at a rate of 1, given the same but for the weight.
Direction = Callable[[Tensor, dict[str, Any], dict[str, Any]], Tensor]


class _Optimizer(torch.optim.Optimizer):
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Lightning computes the gradients in the `closure`."""
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            self._update()
        return loss

    def _update(self) -> None:
        raise NotImplementedError


class _Tensorwise(_Optimizer):
    rule: Rule

    def _update(self) -> None:
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self.rule(weight, weight.grad, self.state[weight], group)


class _BesideAdamW(_Optimizer):
    direction: Direction
    matrices: set[int]  # by id

    def _update(self) -> None:
        for group in self.param_groups:
            others = []
            for weight in group["params"]:
                if weight.grad is None:
                    continue
                if id(weight) in self.matrices and weight.ndim > 1 and len(weight) > 1 and not weight.is_complex():
                    update = self.direction(weight.grad, self.state[weight], group)
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])
                else:
                    others.append(weight)
            self._adamw(others, group)

    def _adamw(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        """Takes one call of torch's kernel, since a model's many small vectors would each cost ten."""
        states = [self.state[weight] for weight in weights]
        for weight, state in zip(weights, states, strict=True):
            if not state:
                step = torch.zeros((), device=weight.device if group["fused"] else "cpu")
                state.update(step=step, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
        means, squares, steps = ([state[name] for state in states] for name in ("mean", "square", "step"))
        gradients: list[Any] = [weight.grad for weight in weights]
        settings = {key: group[key] for key in ("lr", "weight_decay", "eps", "fused")}
        settings |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "amsgrad": False, "maximize": False}
        adamw(weights, gradients, means, squares, [], steps, has_complex=not group["fused"], **settings)


def optimizer_from(rule: Rule, name: str, groups: list[dict[str, Any]], **defaults: Any) -> torch.optim.Optimizer:
    optimizer: _Tensorwise = _class_named(name, _Tensorwise)(groups, defaults)
    optimizer.rule = rule
    return optimizer


def beside_adamw(
    direction: Direction, name: str, groups: list[dict[str, Any]], recipe: Recipe
) -> torch.optim.Optimizer:
    """Gives AdamW, except that the groups' marked matrices move in `direction`."""
    matrices = {id(weight) for group in groups for weight in group.pop("marked")}
    fused = not any(weight.is_complex() for group in groups for weight in group["params"])
    defaults = {"lr": recipe.peak_lr, "betas": recipe.betas, "eps": recipe.eps, "weight_decay": recipe.weight_decay}
    optimizer: _BesideAdamW = _class_named(name, _BesideAdamW)(groups, defaults | {"fused": fused})
    optimizer.direction, optimizer.matrices = direction, matrices
    return optimizer


@cache
def _class_named(name: str, base: type) -> Any:
    """Messages call an optimizer by its class."""
    return type(name, (base,), {})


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
