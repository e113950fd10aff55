"""Files of a model that no rank holds whole: a checkpoint's shards, and the one file of the final weights."""

import json
import struct
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import torch
import torch.distributed as dist
from safetensors.torch import save
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from rampup.engine.storage import weights_as_stored
from rampup.engine.torch import slices
from rampup.runs.files import replacing

_STAND_IN = "rampup.sharded"  # the key of a dict that stands for a sharded tensor
_MESSAGE_BYTES = 2**26


def sharded_shapes(tree: Any) -> set[torch.Size]:
    return {leaf.shape for leaf in tree_leaves(tree) if slices.is_sharded(leaf)}


def take_out_shards(tree: Any) -> tuple[Any, dict[str, Tensor]]:
    """Gives the tree with a stand-in for each sharded tensor, and those tensors by the names that it has for them."""
    shards: dict[str, Tensor] = {}

    def stand_in(leaf: Any) -> Any:
        if not slices.is_sharded(leaf):
            return leaf
        shards[name := str(len(shards))] = leaf
        return {_STAND_IN: name, "shape": list(leaf.shape), "dtype": leaf.dtype}

    return tree_map(stand_in, tree), shards


def save_shards(folder: Path, shards: dict[str, Tensor], group: Any) -> Path:
    """Each rank writes its slices through torch's distributed checkpoint, without pickle, and returns its file."""
    from rampup.engine.torch.shard_writer import ShardWriter, shard_name

    dcp = _distributed_checkpoint()
    try:
        dcp.save(shards, storage_writer=ShardWriter(folder, dist.get_rank()), process_group=group)
    except dcp.CheckpointException as failed:  # It is no `Exception`.
        error, _ = next(iter(failed.failures.values()))
        raise error from None
    return folder / shard_name(dist.get_rank())


def put_back_shards(tree: Any, folder: Path, now_sharded: Collection[torch.Size]) -> Any:
    """Reads this rank's slice of each tensor whose shape is `now_sharded`, and all of any other."""
    dcp = _distributed_checkpoint()
    targets: dict[str, Tensor] = {}

    def target(leaf: Any) -> Any:
        if not _is_stand_in(leaf):
            return leaf
        shape = torch.Size(leaf["shape"])
        if shape in now_sharded:
            own = torch.empty((len(slices.own_rows(shape[0])), *shape[1:]), dtype=leaf["dtype"])
            return targets.setdefault(leaf[_STAND_IN], slices.as_sharded(own, shape[0]))
        return targets.setdefault(leaf[_STAND_IN], torch.empty(shape, dtype=leaf["dtype"]))

    tree = tree_map(target, tree, is_leaf=_is_stand_in)
    with catch_warnings(action="ignore"):  # that each rank reads by itself
        dcp.load(targets, storage_reader=dcp.HuggingFaceStorageReader(str(folder)), no_dist=True)
    return tree


def _distributed_checkpoint() -> Any:
    """It takes a second to import, which a run that is not sharded is spared."""
    return import_module("torch.distributed.checkpoint")


def _is_stand_in(node: Any) -> bool:
    return isinstance(node, dict) and _STAND_IN in node


def save_sharded_weights(path: Path, weights: dict[str, Any]) -> None:
    """Writes what `save_weights` would. Rank 0 streams the file, and the others send it their rows piece by piece."""
    tensors, metadata = weights_as_stored(weights)
    in_order = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)  # so that each is aligned
    with _opened(path, _header(in_order, metadata)) as file:
        for _, tensor in in_order:
            if slices.is_sharded(tensor):
                for piece in _pieces_for_rank_0(tensor):
                    file.write(piece.numpy())
            elif file:
                file.write(_as_bytes(tensor).cpu().numpy())


def _header(tensors: list[tuple[str, Tensor]], metadata: dict[str, str]) -> bytes:
    entries: dict[str, Any] = {"__metadata__": metadata}
    stop = 0
    for name, tensor in tensors:
        start, stop = stop, stop + tensor.numel() * tensor.dtype.itemsize
        kind = json.loads(save({"": torch.empty(0, dtype=tensor.dtype)})[8:])[""]["dtype"]  # safetensors' name for it
        entries[name] = {"dtype": kind, "shape": list(tensor.shape), "data_offsets": [start, stop]}
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return struct.pack("<Q", len(text)) + text


@contextmanager
def _opened(path: Path, header: bytes) -> Iterator[Any]:
    """Yields the file on rank 0, and None on the others."""
    if dist.get_rank():
        yield None
        return
    with replacing(path) as partial, partial.open("wb") as file:
        file.write(header)
        yield file


def _pieces_for_rank_0(tensor: Tensor) -> Iterator[Tensor]:
    own = _as_bytes(slices.local(tensor))
    for piece in own.split(_MESSAGE_BYTES) if len(own) else ():
        if dist.get_rank():
            dist.send(piece.cpu(), 0)
        else:
            yield piece.cpu()
    row_bytes = tensor.shape[1:].numel() * tensor.dtype.itemsize
    for rank in range(1, dist.get_world_size()) if dist.get_rank() == 0 else ():
        count = len(slices.own_rows(len(tensor), rank)) * row_bytes
        for start in range(0, count, _MESSAGE_BYTES):
            dist.recv(piece := torch.empty(min(_MESSAGE_BYTES, count - start), dtype=torch.uint8), rank)
            yield piece


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)
