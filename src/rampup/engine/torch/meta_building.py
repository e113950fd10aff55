"""Building a model of which no rank holds the large weights whole, with the values that one device would get.

While `model()` runs, a large tensor is only a shape on the meta device and this rank's rows. A random fill draws the
whole tensor's numbers a piece at a time and keeps its own. Dry runs first find the tensors to which `model()` does
anything else, or that will not be sharded. Those are built whole.
"""

import gc
import weakref
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from rampup.engine.hardware import CPU
from rampup.engine.torch import slices

aten = torch.ops.aten

_LEAST_ELEMENTS = 2**16  # A guess. Smaller tensors are not worth it.
_PIECE = 2**22  # numbers. Torch draws normal ones 16 at a time, so pieces of a multiple of that continue each other.
_MOST_DRY_RUNS = 12
# By the operation that makes a tensor, the one that then fills it.
_FACTORIES: dict[Any, Callable[..., object]] = {
    aten.empty.memory_format: lambda tensor: None,
    aten.zeros.default: lambda tensor: _in_place(aten.zero_.default, tensor),
    aten.ones.default: lambda tensor: _in_place(aten.fill_.Scalar, tensor, 1),
    aten.randn.default: lambda tensor: _in_place(aten.normal_.default, tensor),
    aten.rand.default: lambda tensor: _in_place(aten.uniform_.default, tensor),
}
_DRAWS = (aten.normal_.default, aten.uniform_.default)
_FILLS = (aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor, aten.copy_.default)


class MetaModel(NamedTuple):
    model: nn.Module
    own_rows: dict[nn.Parameter, Tensor]  # of its parameters on the meta device


def build_on_meta(build: Callable[[], nn.Module], sharded: Callable[[nn.Module], Iterable[Tensor]]) -> MetaModel:
    """`sharded(model)` gives the parameters of which a rank will keep only its rows."""
    whole: set[torch.Size] = set()
    for _ in range(_MOST_DRY_RUNS):
        try:
            model, made = _attempt(build, sharded, _Building(whole, is_dry=True))
        except _NeedsWhole as needed:
            whole |= needed.shapes
        except Exception:  # The ordinary build shows whether that is the model's own fault.
            break
        else:
            return _attempt(build, sharded, _Building(whole, is_dry=False))[0] if made else model
    return MetaModel(build(), {})


class _NeedsWhole(BaseException):
    """It is no `Exception`, which `model()` might catch."""

    def __init__(self, memories: Iterable["_Memory"]) -> None:
        self.shapes = {memory.shape for memory in memories}


@dataclass(eq=False)
class _Memory:
    """Of one large tensor, which its views share."""

    shape: torch.Size
    own: Tensor  # this rank's rows, flat. In a dry run it is on the meta device.
    living: "weakref.WeakSet[_Memory]" = field(repr=False)

    def __post_init__(self) -> None:
        self.living.add(self)

    @property
    def start(self) -> int:
        return slices.own_rows(self.shape[0]).start * self.shape[1:].numel()

    def __deepcopy__(self, memo: Any) -> "_Memory":
        return _Memory(self.shape, self.own.clone(), self.living)


class _Building(TorchDispatchMode):
    def __init__(self, whole: Collection[torch.Size], is_dry: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._whole, self._is_dry = whole, is_dry
        self.living: weakref.WeakSet[_Memory] = weakref.WeakSet()
        self.has_made_any = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func not in _FACTORIES:
            return func(*args, **kwargs)
        shape, dtype = torch.Size(args[0]), kwargs.get("dtype") or torch.get_default_dtype()
        is_plain = str(kwargs.get("device") or "cpu") == "cpu" and dtype in (torch.float32, torch.float64)
        if not is_plain or len(shape) < 2 or shape.numel() < _LEAST_ELEMENTS or shape in self._whole:
            return func(*args, **kwargs)
        self.has_made_any = True
        count = len(slices.own_rows(shape[0])) * shape[1:].numel()
        own = torch.empty(count, dtype=dtype, device="meta" if self._is_dry else "cpu")
        _FACTORIES[func](tensor := _Large.of(_Memory(shape, own, self.living)))
        return tensor


class _Large(Tensor):
    """It says that it is on the CPU, since torch's initialisers pass over tensors on the meta device."""

    form: Tensor  # on the meta device, with this view's shape, strides and offset
    memory: _Memory

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def of(cls, memory: _Memory, form: Tensor | None = None) -> "_Large":
        form = torch.empty(memory.shape, dtype=memory.own.dtype, device="meta") if form is None else form
        tensor: Any = Tensor._make_wrapper_subclass(cls, form.shape, form.stride(), dtype=form.dtype, device=CPU)
        tensor.form, tensor.memory = form, memory
        large: _Large = tensor
        return large

    @property
    def is_all_of_it(self) -> bool:
        return self.form.shape == self.memory.shape and self.form.is_contiguous()

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Tensor) -> None:
        if not isinstance(other, _Large):
            raise _NeedsWhole([self.memory])
        Tensor.data.__set__(self, other)  # type: ignore[attr-defined]
        self.form, self.memory = other.form, other.memory

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        first, others = args[0], tensors[1:]
        if isinstance(first, _Large) and not any(isinstance(each, _Large) for each in others):
            is_by_element = torch.Tag.pointwise in func.tags and all(each.ndim == 0 for each in others)
            if func.is_view:
                return tree_map(lambda form: cls.of(first.memory, form), func(first.form, *args[1:], **kwargs))
            if func._schema.is_mutable and first.form.is_contiguous() and (is_by_element or func in _DRAWS + _FILLS):
                return _in_place(func, *args, **kwargs)
            is_a_copy = (
                func in (aten.clone.default, aten._to_copy.default) and str(kwargs.get("device") or "cpu") == "cpu"
            )
            if not func._schema.is_mutable and first.is_all_of_it and (is_by_element or is_a_copy):
                options = {name: value for name, value in kwargs.items() if name not in ("memory_format", "device")}
                own = func(first.memory.own, *args[1:], **options)
                return cls.of(_Memory(first.memory.shape, own, first.memory.living))
        raise _NeedsWhole(each.memory for each in tensors if isinstance(each, _Large))


def _in_place(func: Any, tensor: _Large, *args: Any, **kwargs: Any) -> _Large:
    """Applies it to what this rank has of a contiguous view."""
    memory, count = tensor.memory, tensor.numel()
    if func in _DRAWS and tensor.dtype not in (torch.float32, torch.float64):
        raise _NeedsWhole([memory])
    if memory.own.is_meta:
        return tensor
    shift = int(tensor.form.storage_offset()) - memory.start  # from a place in the view to one in `own`

    def overlap(start: int, stop: int) -> tuple[Tensor, slice]:
        first = min(stop, max(start, -shift))
        last = max(first, min(stop, len(memory.own) - shift))
        return memory.own[max(0, first + shift) :][: last - first], slice(first - start, last - start)

    if func in _DRAWS:
        starts = range(0, max(1, count - _PIECE + 1), _PIECE)  # The last piece takes the remainder along.
        for start, stop in zip(starts, [*starts[1:], count], strict=True):
            own, places = overlap(start, stop)
            own.copy_(func(torch.empty(stop - start, dtype=tensor.dtype), *args, **kwargs)[places])
    elif func is aten.copy_.default:
        own, places = overlap(0, count)
        own.copy_(args[0].expand(tensor.shape).reshape(-1)[places])
    else:
        func(overlap(0, count)[0], *args, **kwargs)
    return tensor


def _attempt(
    build: Callable[[], nn.Module], sharded: Callable[[nn.Module], Iterable[Tensor]], building: _Building
) -> tuple[MetaModel, bool]:
    """Also says whether any tensor was large."""
    with building:
        model = build()
    own_rows = _move_to_meta(model, {id(each) for each in sharded(model)})
    if building.living:
        gc.collect()
    if building.living:  # Something else than a sharded parameter holds them.
        raise _NeedsWhole(building.living)
    return MetaModel(model, own_rows), building.has_made_any


def _move_to_meta(model: nn.Module, sharded: set[int]) -> dict[nn.Parameter, Tensor]:
    own_rows: dict[nn.Parameter, Tensor] = {}
    replacements: dict[int, nn.Parameter] = {}
    large: list[Any] = [each for each in model.parameters() if isinstance(each, _Large) and id(each) in sharded]
    for old in large:
        if old.is_all_of_it and sum(each.memory is old.memory for each in large) == 1:
            new = replacements[id(old)] = nn.Parameter(torch.empty_like(old.form), old.requires_grad)
            vars(new).update({name: value for name, value in vars(old).items() if name not in _OF_A_LARGE_TENSOR})
            own_rows[new] = old.memory.own.view(-1, *old.shape[1:])
    for module in model.modules():
        for name, parameter in module._parameters.items():
            module._parameters[name] = replacements.get(id(parameter), parameter)
    return own_rows


_OF_A_LARGE_TENSOR = ("form", "memory", "_is_param")
