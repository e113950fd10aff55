"""All that a model and an optimizer hold, taken out and put back."""

import copy
import random
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves, tree_map

from rampup.distributed.collectives import is_expanded
from rampup.engine.backend import LossScale
from rampup.engine.context import RunContext
from rampup.engine.storage import unstorable
from rampup.engine.torch import slices
from rampup.engine.torch.modes import Modes
from rampup.engine.torch.optimizers import Rates, lacks_a_fused_kernel
from rampup.errors import InputError

_BUFFERS = "rampup.buffers"  # Among the weights, what `state_dict` does not say about the buffers.
_EXTRA_STATE = "_extra_state"


def _copied(tree: Any, copy_tensor: Callable[[Tensor], Any]) -> Any:
    """A copy of nested values that shares nothing with them."""
    return tree_map(lambda leaf: copy_tensor(leaf) if isinstance(leaf, Tensor) else copy.deepcopy(leaf), tree)


class ModelState:
    """A model's `state_dict`, with the buffers that it leaves out as far as they have changed since `model()`."""

    def __init__(self, model: nn.Module, device: torch.device) -> None:
        self.model, self.device = model, device
        slots = list(self._buffer_slots())
        self.built_buffers = {name for name, _, _ in slots}
        self._empty = {name for name, module, key in slots if module._buffers[key] is None}
        self._unsaved = {
            name: buffer.detach().to("cpu", copy=True)
            for name, module, key in slots
            if key in module._non_persistent_buffers_set and (buffer := module._buffers[key]) is not None
        }

    def taken(self) -> dict[str, Any]:
        """The weights and the changed buffers, on the model's own memory."""
        weights = {name: value for name, value in self.model.state_dict().items() if not is_lazy(value)}
        values: dict[str, Tensor | None] = {}
        added = {}
        for name, module, key in self._buffer_slots():
            buffer, persistent = module._buffers[key], key not in module._non_persistent_buffers_set
            if name not in self.built_buffers:
                added[name] = persistent
            if buffer is None and name not in self._empty:
                values[name] = None
            elif buffer is not None and not persistent and not _equal(buffer, self._unsaved.get(name)):
                values[name] = buffer.detach()
        return weights | {_BUFFERS: {"values": values, "added": added}} if values or added else weights

    def require_storable(self) -> None:
        for name, value in self.model.state_dict().items():
            if kind := unstorable(value):
                raise InputError(
                    f"The model's {name} holds a {kind}, which cannot be saved without pickle. Have get_extra_state "
                    "return tensors, NumPy arrays and plain values, in dicts, lists and tuples."
                )

    def load(self, weights: dict[str, Any]) -> None:
        """Puts saved weights and buffers into the model. Extra state that `weights` lacks stays as it is."""
        weights = dict(weights)
        buffers = weights.pop(_BUFFERS, {"values": {}, "added": {}})
        self._register_buffers(buffers["added"])
        self._prepare_buffers(weights, buffers["values"])
        current = self.model.state_dict()
        loaded: Any = OrderedDict()
        loaded._metadata = getattr(current, "_metadata", None)  # Or modules take the weights for an old version's.
        loaded.update({name: value for name, value in current.items() if is_lazy(value) or _is_extra(name, value)})
        for name, value in weights.items():
            if _is_extra(name, value):
                loaded[name] = _copied(value, partial(_like_current, current=current.get(name), device=self.device))
            else:
                loaded[name] = slices.laid_out_like(value, current.get(name))
        try:
            self.model.load_state_dict(loaded)
        except RuntimeError as error:
            first = (str(error).splitlines()[1:] or [str(error)])[0].strip()
            raise InputError(f"The saved weights do not fit this model: {first} Use the same model options.") from None

    def _register_buffers(self, added: dict[str, bool]) -> None:
        modules = dict(self.model.named_modules(remove_duplicate=False))
        for name, persistent in added.items():
            path, _, key = name.rpartition(".")
            if path in modules and key not in modules[path]._buffers:
                vars(modules[path]).pop(key, None)
                modules[path].register_buffer(key, None, persistent)

    def _prepare_buffers(self, weights: dict[str, Any], values: dict[str, Any]) -> None:
        """Gives each buffer the form that it was saved in, and its value too if `load_state_dict` will not."""
        parameters = self.model.named_parameters()
        same_types = all(weights[name].dtype == each.dtype for name, each in parameters if name in weights)
        for name, module, key in self._buffer_slots():
            current, built = module._buffers[key], self._unsaved.get(name)
            saved = weights.get(name, values.get(name, built))
            is_missing = saved is None and name not in values and name not in self._empty
            if is_missing or isinstance(current, nn.UninitializedBuffer):
                continue
            if key in module._non_persistent_buffers_set and _is_regrown_cache(current, saved, built):
                continue
            if saved is None:
                module._buffers[key] = None
            elif current is None or not _fits(current, saved, same_types):
                module._buffers[key] = saved.to(self.device, copy=True)
            elif name not in weights and not _equal(current, saved):
                current.detach().copy_(saved)

    def _buffer_slots(self) -> Iterator[tuple[str, nn.Module, str]]:
        """The full name, the module and the key of each buffer, even of one that is None."""
        for path, module in self.model.named_modules(remove_duplicate=False):
            for key in list(module._buffers.keys()):
                yield f"{path}.{key}" if path else key, module, key


class TorchState:
    """Implements `rampup.engine.backend.State`."""

    def __init__(
        self, run: RunContext, model_state: ModelState, modes: Modes, optimizer: Optimizer, rates: Rates
    ) -> None:
        self._run, self._model_state, self._modes = run, model_state, modes
        self._optimizer, self._rates = optimizer, rates
        self.loss_scale = LossScale() if run.recipe.precision == "fp16" else None
        self.skipped_steps = 0
        self.of_hooks: dict[str, Any] = {}

    def require_storable_hooks(self) -> None:
        if kind := unstorable(self.of_hooks):
            raise InputError(
                f"The hooks' state holds a {kind}, which cannot be saved without pickle. Keep tensors, NumPy arrays "
                "and plain values there, and make a module part of the model."
            )

    def weights(self) -> dict[str, Any]:
        def copy(tensor: Tensor) -> Tensor:
            return tensor.detach().clone() if slices.is_sharded(tensor) else tensor.detach().to("cpu", copy=True)

        with self._modes.as_built():
            weights: dict[str, Any] = _copied(self._model_state.taken(), copy)
        return weights

    def own_part(self, weights: dict[str, Any]) -> dict[str, Any]:
        current = self._model_state.model.state_dict()
        return {name: _copied(value, partial(_copy_like, current.get(name))) for name, value in weights.items()}

    def load_weights(self, weights: dict[str, Any]) -> None:
        with self._modes.as_built():
            self._model_state.load(weights)

    def checkpoint(self) -> dict[str, Any]:
        """Also holds Python's and NumPy's generators, which a model may draw from. Torch's is seeded at every step."""
        self.require_storable_hooks()
        version, words, gaussian = random.getstate()
        return {
            "weights": self._model_state.taken(),
            "optimizer": _optimizer_state(self._optimizer),
            "rates": self._rates.state(),
            "hooks": self.of_hooks,
            "generators": {"python": (version, np.array(words), gaussian), "numpy": np.random.get_state()},
        }

    def load_checkpoint(self, saved: dict[str, Any]) -> None:
        self._model_state.load(saved["weights"])
        _load_optimizer(self._optimizer, saved["optimizer"])
        self._rates.resume(saved.get("rates"))
        self.of_hooks = _copied(saved.get("hooks", {}), lambda each: each.to(self._model_state.device, copy=True))
        if "generators" in saved:
            version, words, gaussian = saved["generators"]["python"]
            random.setstate((version, tuple(words.tolist()), gaussian))
            np.random.set_state(saved["generators"]["numpy"])

    def on_host(self, tree: Any) -> Any:
        def copy(tensor: Tensor) -> Tensor | None:
            if slices.is_sharded(tensor):
                return slices.copied_to_host(tensor)
            if self._run.world.rank:
                return None
            own = slices.copied_to_host(tensor)
            return own.resolve_conj().contiguous() if own.layout == torch.strided else own

        return _copied(tree, copy)


def _copy_like(model: Any, tensor: Tensor) -> Tensor:
    return slices.laid_out_like(tensor, model).clone()


def _is_extra(name: str, value: Any) -> bool:
    return name.endswith(_EXTRA_STATE) or not isinstance(value, Tensor)


def _like_current(tensor: Tensor, current: Any, device: torch.device) -> Tensor:
    """A copy on the device of the extra state that it replaces, which a model need not move with its weights."""
    devices = [leaf.device for leaf in tree_leaves(current) if isinstance(leaf, Tensor)]
    return tensor.to(devices[0] if devices else device, copy=True)


def _is_regrown_cache(current: Tensor | None, saved: Tensor | None, built: Tensor | None) -> bool:
    """Whether this model has resized the buffer since. It may have noted the size elsewhere, so the buffer stays."""
    shape, *others = (None if each is None else each.shape for each in (current, saved, built))
    return shape not in others


def _fits(current: Tensor, saved: Tensor, same_types: bool) -> bool:
    """Whether `saved` can be copied in. If the parameters' types differ too, the model was converted on purpose."""
    if current.layout != torch.strided or saved.layout != torch.strided or current.shape != saved.shape:
        return False
    return not is_expanded(current) and (current.dtype == saved.dtype or not same_types)


def _equal(first: Tensor, second: Tensor | None) -> bool:
    if second is None or (first.shape, first.dtype, first.layout) != (second.shape, second.dtype, second.layout):
        return False
    if first.layout == second.layout == torch.sparse_coo:
        first, second = first.cpu().coalesce(), second.cpu().coalesce()
        return first.indices().equal(second.indices()) and first.values().equal(second.values())
    return first.layout == torch.strided and first.cpu().equal(second.cpu())


def _optimizer_state(optimizer: Optimizer) -> dict[str, Any]:
    saved = optimizer.state_dict()
    parameters = [each for group in optimizer.param_groups for each in group["params"]]
    for number, parameter in enumerate(parameters):
        if slices.is_slice(parameter) and number in saved["state"]:
            saved["state"][number] = tree_map(partial(slices.revealed, parameter=parameter), saved["state"][number])
    return saved


def _load_optimizer(optimizer: Optimizer, saved: dict[str, Any]) -> None:
    """Puts the state back as it was. Torch's own loading casts it to the weights' type and keeps the file's layout."""
    places: dict[int, tuple[Tensor, dict[str, Any]]] = {}
    groups = []
    for group, stored in zip(optimizer.param_groups, saved["param_groups"], strict=False):
        parameters = group["params"]
        if len(stored["params"]) != len(parameters):  # Format 1 left frozen weights out of the recipe's optimizer.
            parameters = [each for each in parameters if each.requires_grad]
        if len(stored["params"]) != len(parameters):
            raise InputError("The saved optimizer has other parameters than this one. Restore the code, or start anew.")
        places |= {number: (each, stored) for number, each in zip(stored["params"], parameters, strict=True)}
        unfused = {"fused": False} if lacks_a_fused_kernel(optimizer, group) else {}
        groups.append(stored | unfused | {"params": range(len(group["params"]))})
    state = {
        key: _restored(value, *places[key]) if key in places else _copied(value, Tensor.clone)
        for key, value in saved["state"].items()
    }
    if type(optimizer).load_state_dict is not Optimizer.load_state_dict:
        optimizer.load_state_dict(_copied(saved | {"state": {}}, Tensor.clone) | {"state": state})
        return
    optimizer.load_state_dict(_copied(saved | {"state": {}, "param_groups": groups}, Tensor.clone))
    for key, value in state.items():
        optimizer.state[places[key][0] if key in places else key] = value


def _restored(state: dict[str, Any], parameter: Tensor, group: dict[str, Any]) -> dict[str, Any]:
    def beside_parameter(tensor: Tensor) -> Tensor:
        tensor = slices.laid_out_like(tensor, slices.revealed(parameter, parameter))
        if slices.is_sharded(tensor):
            return tensor.clone() if slices.is_sharded(parameter) else slices.local(tensor).clone()
        if tensor.shape == parameter.shape and tensor.layout == parameter.layout == torch.strided:
            return torch.empty_like(parameter, dtype=tensor.dtype).copy_(tensor)  # Fused kernels rely on the layout.
        return tensor.to(parameter.device, copy=True)

    counts_on_host = not (group.get("fused") or group.get("capturable"))
    return {
        name: _copied(value, Tensor.clone if name == "step" and counts_on_host else beside_parameter)
        for name, value in state.items()
    }
