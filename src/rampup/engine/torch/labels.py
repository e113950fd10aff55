"""Which arguments of a model's call are labels, as in `forward(tokens, targets=None)`, found by leaving each out."""

import inspect
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from rampup.faults.exceptions import is_out_of_memory

# An argument's position or keyword, and then a key if it is an entry of a dict.
Place = tuple[int | str, ...]

# These settle the one case that behaviour cannot: a number for each row comes out both with the argument and without.
_LABEL_NAMES = ("label", "labels", "target", "targets")


class Call(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def tensors(self) -> list[Tensor]:
        return _tensors(self)


def without(call: Call, places: Sequence[Place], model: nn.Module) -> Call:
    """The call with nothing at `places`: an argument is left out if it can be, and is otherwise None."""
    parameters = inspect.signature(model.forward).parameters
    given: dict[int | str, Any] = {**dict(enumerate(call.args)), **call.kwargs}  # type: ignore[dict-item]
    for slot, *keys in (place for place in places if place[0] in given):
        if keys:
            given[slot] = {key: value for key, value in given[slot].items() if key not in keys}
        elif isinstance(slot, int) or (slot in parameters and parameters[slot].default is inspect.Parameter.empty):
            given[slot] = None
        else:
            del given[slot]
    args = tuple(given[position] for position in range(len(call.args)))
    return Call(args, {name: value for name, value in given.items() if isinstance(name, str)})


def label_places(model: nn.Module, call: Call) -> list[Place]:
    """Finds the arguments without which the model computes no loss, and those that it then has no use for."""
    places = dict(_places(call))
    if len(places) < 2 or (whole := _tried(model, call)) is None:
        return []
    labels = [place for place in places if _makes_a_loss(model, call, place, whole)]
    if (plain := _tried(model, without(call, labels, model))) is None:
        return []
    for place, value in places.items():
        if place not in labels and not any(id(tensor) in plain.used for tensor in _tensors(value)):
            rest = _tried(model, without(call, [*labels, place], model))
            if rest and len(rest.outputs) == len(plain.outputs) and all(map(torch.equal, rest.outputs, plain.outputs)):
                labels.append(place)
    return labels


def _makes_a_loss(model: nn.Module, call: Call, place: Place, whole: "_Trial") -> bool:
    """Whether the model gives less of a loss without this argument than in the `whole` call."""
    rest = _tried(model, without(call, [place], model))
    if rest is None or not rest.outputs:
        return False
    names = dict(enumerate(inspect.signature(model.forward).parameters))
    name = names.get(place[0], "") if len(place) == 1 and isinstance(place[0], int) else place[-1]
    only_numbers = all(each.ndim <= 1 for each in whole.outputs)
    return rest.signs_of_a_loss < whole.signs_of_a_loss or (only_numbers and name in _LABEL_NAMES)


def _places(call: Call) -> Iterator[tuple[Place, Any]]:
    arguments: list[tuple[int | str, Any]] = [*enumerate(call.args), *call.kwargs.items()]
    for slot, value in arguments:
        entries = {(slot, key): each for key, each in value.items()} if isinstance(value, dict) else {(slot,): value}
        yield from ((place, each) for place, each in entries.items() if _tensors(each))


class _Trial(TorchFunctionMode):
    """What one forward pass used and gave."""

    def __init__(self) -> None:
        super().__init__()
        self.outputs: list[Tensor] = []
        self.used: set[int] = set()
        self._loss_functions = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.used.update(map(id, _tensors((args, kwargs))))
        name = getattr(func, "__name__", "")
        self._loss_functions += name.endswith("_loss") or "cross_entropy" in name or name == "kl_div"
        return func(*args, **(kwargs or {}))

    @property
    def signs_of_a_loss(self) -> int:
        """Calls of torch's losses, and outputs of a loss's shape. A scalar of zero stands for no loss."""
        floats = [each for each in self.outputs if each.is_floating_point()]
        scalars, by_row = (sum(each.ndim == rank and bool(each.any()) for each in floats) for rank in (0, 1))
        return self._loss_functions + 2 * scalars + by_row  # A scalar loss may give way to a prediction for each row.


def _tried(model: nn.Module, call: Call) -> _Trial | None:
    """Runs one forward pass. None if the model cannot do with these arguments."""
    trial = _Trial()
    try:
        with trial:
            output = model(*call.args, **call.kwargs)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return None
    trial.outputs = _tensors(output)
    return trial


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]
