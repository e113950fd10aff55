"""Taking chance out of a model, so that its result does not depend on which rows share a device."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.dropout import _DropoutNd
from torch.utils._python_dispatch import TorchDispatchMode

from rampup.engine.torch.batch_norm import batch_norm_by_row, batch_norm_frozen
from rampup.engine.torch.slices import whole
from rampup.engine.torch.temporary_changes import replaced

# What a uniform and a normal draw become. Any values would do that leave no term of a loss at 0.
_UNIFORM, _NORMAL = 0.75, 0.5
# A gradient under this many roundings of the largest one is rounding itself. A guess with room on both sides.
_ROUNDINGS = 100
# After so many draws in one call they are random again, or rejection sampling would never end. A guess.
_MOST_DRAWS = 5000


def has_dropout(model: nn.Module) -> bool:
    return any(isinstance(module, _DropoutNd) for module in model.modules()) or any(_drop_rates(model))


@contextmanager
def without_draws(model: nn.Module) -> Iterator[None]:
    """No dropout, and other draws are constants. The model stays in training mode, which its loss may depend on."""
    constant_draws = _ConstantDraws()  # type: ignore[no-untyped-call]
    with replaced((module, name, 0.0) for module, name in _drop_rates(model)), constant_draws:
        yield


@contextmanager
def without_noise(model: nn.Module) -> Iterator[None]:
    """As `without_draws`, with batch norm frozen too."""
    with without_draws(model), batch_norm_frozen(model), batch_norm_by_row():
        yield


def zero_rounding_gradients(parameters: Iterable[Tensor]) -> None:
    """Zeroes each gradient that is nothing but rounding, as a bias's is before batch norm. Adam would magnify it."""
    gradients = [each.grad for each in parameters if each.grad is not None and each.numel() and not each.grad.is_sparse]
    sizes = [float(whole(gradient.abs().max())) for gradient in gradients]
    for gradient, size in zip(gradients, sizes, strict=True):
        if size < _ROUNDINGS * torch.finfo(torch.float32).eps * max(sizes):
            gradient.zero_()


def _drop_rates(model: nn.Module) -> Iterator[tuple[nn.Module, str]]:
    for module in model.modules():
        kind = type(module).__name__
        drops = isinstance(module, _DropoutNd) or "Stochastic" in kind or "Dropout" in kind
        for name, value in list(vars(module).items()):
            if isinstance(value, float) and 0 < value < 1 and ("drop" in name or (drops and name in ("p", "rate"))):
                yield module, name


class _ConstantDraws(TorchDispatchMode):
    """Every element of a random tensor gets the same draw. Permutations stay, since they mix rows."""

    _draws = 0

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return result
        self._draws += 1
        if self._draws > _MOST_DRAWS:
            return result
        schema = func._schema.arguments
        given = {each.name: each.default_value for each in schema}
        given |= {each.name: value for each, value in zip(schema, args, strict=False)} | (kwargs or {})
        name = func.overloadpacket.__name__.strip("_").removesuffix("_like")
        if name == "native_dropout" and given["train"] is not False and given["p"] < 1:
            return given["input"] / (1 - given["p"]), torch.ones_like(result[1])
        if (constant := _constant(name, given)) is not None:
            result.copy_(torch.as_tensor(constant))
        return result


def _constant(operation: str, given: dict[str, Any]) -> Any:
    match operation:
        case "randn" | "normal":
            return given.get("mean", 0) + _NORMAL * given.get("std", 1)
        case "rand" | "uniform":
            return (1 - _UNIFORM) * given.get("from", 0) + _UNIFORM * given.get("to", 1)
        case "randint":
            return int((1 - _UNIFORM) * given.get("low", 0) + _UNIFORM * (given["high"] - 1))
        case "bernoulli":  # Where each element has a chance of its own, the likelier outcome.
            chance = given.get("p", given["self"])
            return chance > 0.5 if isinstance(chance, Tensor) else chance > 0
        case "multinomial":
            return given["self"].topk(1 if given["replacement"] else given["num_samples"]).indices
        case "exponential" | "cauchy" | "log_normal" | "geometric":
            return 1
        case "poisson" | "standard_gamma":
            return given["self"]
        case "sample_dirichlet":
            return given["self"] / given["self"].sum(-1, keepdim=True)
    return None
