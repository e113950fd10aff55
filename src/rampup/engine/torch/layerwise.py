"""LARS and LAMB: optimizers that size each tensor's step by the tensor's own norm."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from rampup.engine.torch.fsdp import whole


class Lars(Optimizer):
    """You, Gitman and Ginsburg 2017, "Large Batch Training of Convolutional Networks", algorithm 1."""

    def __init__(self, params: Iterable[Any], lr: float, momentum: float, weight_decay: float, trust: float) -> None:
        super().__init__(params, {"lr": lr, "momentum": momentum, "weight_decay": weight_decay, "trust": trust})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, gradient in _with_gradients(self):
            decay, state = group["weight_decay"], self.state[weight]
            if not state:
                state["velocity"] = torch.zeros_like(weight)
            weight_norm = _norm(weight)
            local_rate = _ratio(group["trust"] * weight_norm, _norm(gradient) + decay * weight_norm)
            update = gradient.add(weight, alpha=decay).mul_(group["lr"] * local_rate)
            weight.sub_(state["velocity"].mul_(group["momentum"]).add_(update))


class Lamb(Optimizer):
    """You et al. 2019, "Large Batch Optimization for Deep Learning", algorithm 2."""

    def __init__(
        self, params: Iterable[Any], lr: float, betas: tuple[float, float], eps: float, weight_decay: float
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group, weight, gradient in _with_gradients(self):
            (beta1, beta2), state = group["betas"], self.state[weight]
            if not state:
                state.update(step=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
            state["step"] += 1
            mean = state["mean"].lerp_(gradient, 1 - beta1) / (1 - beta1 ** state["step"])
            square = state["square"].lerp_(gradient.square(), 1 - beta2) / (1 - beta2 ** state["step"])
            update = mean.div_(square.sqrt_().add_(group["eps"])).add_(weight, alpha=group["weight_decay"])
            weight.sub_(update.mul_(group["lr"] * _ratio(_norm(weight), _norm(update))))


def _with_gradients(optimizer: Optimizer) -> Iterator[tuple[dict[str, Any], Tensor, Tensor]]:
    for group in optimizer.param_groups:
        yield from ((group, weight, weight.grad) for weight in group["params"] if weight.grad is not None)


def _norm(tensor: Tensor) -> Tensor:
    """Of the whole tensor, even if this rank holds a slice."""
    return whole(torch.linalg.vector_norm(tensor))


def _ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
    """1 where either norm is 0, so that a tensor that starts at zero can still move."""
    return torch.where((numerator > 0) & (denominator > 0), numerator / denominator, 1.0)
