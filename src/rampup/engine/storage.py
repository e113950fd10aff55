"""Weights and checkpoints as safetensors files. Nothing is pickled."""

import base64
import json
from collections import Counter, OrderedDict, defaultdict, deque
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save, save_file
from torch import Tensor

from rampup.engine.followed_numbers import Followed
from rampup.errors import InputError, RunError, require_format
from rampup.runs.files import cannot_write, replacing

FORMAT = 2

_REST = "rampup.rest"  # Of a model's state, what is not a plain tensor.
_MOST_HEADER_BYTES = 50_000_000  # Safetensors allows 100 MB, and base64 adds a third.
_SEQUENCES = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset, "size": torch.Size}
_MAPPINGS = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_FACTORIES = {kind.__name__: kind for kind in (int, float, list, dict, set)}  # of a defaultdict
_COMPRESSED = {"csr": torch.sparse_csr, "csc": torch.sparse_csc}


class _UnstorableError(Exception):
    """Its argument is the name of the type."""


def save_weights(path: Path, weights: dict[str, Any]) -> None:
    save_tensors(path, *weights_as_stored(weights))


def weights_as_stored(weights: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, str]]:
    """Plain tensors go under their names, as `load_state_dict` wants them. The rest goes into the file's metadata."""
    tensors = {name: value for name, value in weights.items() if _is_plain(value)}
    if len(tensors) == len(weights):
        return tensors, _marks(version=1)
    parts: dict[str, Tensor] = {}
    metadata = {"tree": _as_text({name: value for name, value in weights.items() if name not in tensors}, parts)}
    if len(packed := save(parts)) < _MOST_HEADER_BYTES:
        metadata[_REST] = base64.b64encode(packed).decode()
    else:
        tensors[_REST] = torch.frombuffer(bytearray(packed), dtype=torch.uint8)
    return tensors, _marks(FORMAT) | metadata


def load_weights(path: Path) -> dict[str, Any]:
    tensors, metadata = _load(path)
    if "tree" not in metadata:
        return tensors
    packed = base64.b64decode(metadata[_REST]) if _REST in metadata else tensors.pop(_REST).numpy().tobytes()
    rest: dict[str, Any] = _decode(json.loads(metadata["tree"]), load(packed))
    return tensors | rest


def save_tree(path: Path, tree: Any) -> None:
    """Nested containers of host tensors, NumPy arrays and plain values. The nesting goes into the file's metadata."""
    tensors: dict[str, Tensor] = {}
    save_tensors(path, tensors, _marks(FORMAT) | {"tree": _as_text(tree, tensors)})


def load_tree(path: Path) -> Any:
    tensors, metadata = _load(path)
    return _decode(json.loads(metadata["tree"]), tensors)


def unstorable(tree: Any) -> str | None:
    """The type of the first value in `tree` that no file can hold, if there is one."""
    try:
        _encode(tree, None)
    except _UnstorableError as error:
        return str(error)
    return None


def _marks(version: int) -> dict[str, str]:
    return {"format": "pt", "rampup_format": str(version)}


def save_tensors(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # What the umask allows. Safetensors makes a file that only its owner can read.
        try:
            save_file(tensors, partial, metadata)
        except SafetensorError as error:
            raise cannot_write(path, str(error).rpartition("error: ")[2]) from None
        if partial.stat().st_mode != mode:
            partial.chmod(mode)


def _load(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    """The tensors are mapped from the file, so a rank reads only what it copies."""
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            require_format(path, metadata.get("rampup_format", 1), FORMAT)
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is missing or damaged ({error}). Restore it, or start a new run.") from None


def _is_plain(value: Any) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return value.dtype == torch.complex64 or not value.is_complex()


def _as_text(tree: Any, tensors: dict[str, Tensor]) -> str:
    try:
        return json.dumps(_encode(tree, tensors))
    except _UnstorableError as error:
        raise RunError(
            f"The model's extra state or the optimizer's state holds a {error}, which cannot be saved without pickle. "
            "Keep tensors, NumPy arrays and plain values only."
        ) from None


def _encode(node: Any, tensors: dict[str, Tensor] | None) -> Any:
    """JSON that refers to `tensors`, which it adds to. Without them it only checks the types."""
    kind = type(node)
    if node is None or kind in (bool, int, float, str):
        return node
    if isinstance(node, Followed):
        return node.plain
    if isinstance(node, Tensor) and not node.is_quantized:
        return None if tensors is None else _encode_tensor(node.detach(), tensors)
    if isinstance(node, np.ndarray | np.generic) and node.dtype.kind in "biufcmMSU" and not np.ma.isMaskedArray(node):
        content = torch.from_numpy(np.frombuffer(node.tobytes(), np.uint8).copy())
        form = {"dtype": node.dtype.str, "shape": node.shape, "scalar": isinstance(node, np.generic)}
        return {"array": _encode(content, tensors), **form}
    if kind is bytes:
        return {"bytes": _encode(np.frombuffer(node, np.uint8), tensors)}
    if kind is complex:
        return {"complex": [node.real, node.imag]}
    if kind in (torch.dtype, torch.device):
        return {f"torch_{kind.__name__}": str(node).removeprefix("torch.")}
    if kind is deque:
        return {"deque": _encode(list(node), tensors), "maxlen": node.maxlen}
    if kind is defaultdict and node.default_factory in _FACTORIES.values():
        return {"defaultdict": _encode(dict(node), tensors), "factory": node.default_factory.__name__}
    for name, sequence in _SEQUENCES.items():
        if kind is sequence:
            return {name: [_encode(value, tensors) for value in node]}
    for name, mapping in _MAPPINGS.items():
        if kind is mapping:  # As pairs, because an optimizer's keys are numbers.
            return {name: [[_encode(key, tensors), _encode(value, tensors)] for key, value in node.items()]}
    raise _UnstorableError("quantized tensor" if isinstance(node, Tensor) else kind.__name__)


def _encode_tensor(tensor: Tensor, tensors: dict[str, Tensor]) -> Any:
    if tensor.is_sparse:
        tensor = tensor.coalesce()
        return {"coo": _encode([tensor.indices(), tensor.values(), tensor.shape], tensors)}
    for name, layout in _COMPRESSED.items():
        if tensor.layout == layout:
            return {"compressed": _encode(tensor.to_sparse_coo(), tensors), "layout": name}
    if tensor.is_complex():
        return {"pairs": _encode(torch.view_as_real(tensor.resolve_conj()), tensors)}
    tensors[name := str(len(tensors))] = tensor.to_dense().contiguous()
    return {"tensor": name}


def _decode(node: Any, tensors: dict[str, Tensor]) -> Any:
    match node:
        case {"tensor": name}:  # Format 1 held a sparse tensor as a dense one.
            return tensors[name].to_sparse(node["sparse_dim"]) if node.get("sparse_dim") else tensors[name]
        case {"coo": parts}:
            return torch.sparse_coo_tensor(*_decode(parts, tensors), check_invariants=True).coalesce()
        case {"compressed": coo, "layout": layout}:
            return _decode(coo, tensors).to_sparse(layout=_COMPRESSED[layout])
        case {"pairs": pairs}:
            return torch.view_as_complex(_decode(pairs, tensors).clone())  # The file aligns it as real numbers only.
        case {"array": content, "dtype": dtype, "shape": shape, "scalar": scalar}:
            array = np.ndarray(shape, dtype, bytearray(_decode(content, tensors).numpy()))
            return array[()] if scalar else array
        case {"bytes": array}:
            return _decode(array, tensors).tobytes()
        case {"complex": parts}:
            return complex(*parts)
        case {"torch_dtype": name}:
            return getattr(torch, name)
        case {"torch_device": name}:
            return torch.device(name)
        case {"deque": values, "maxlen": maxlen}:
            return deque(_decode(values, tensors), maxlen)
        case {"defaultdict": content, "factory": factory}:
            return defaultdict(_FACTORIES[factory], _decode(content, tensors))
        case dict():
            ((name, parts),) = node.items()
            if name in _SEQUENCES:
                return _SEQUENCES[name]([_decode(part, tensors) for part in parts])
            return _MAPPINGS[name]({_decode(key, tensors): _decode(value, tensors) for key, value in parts})
    return node
