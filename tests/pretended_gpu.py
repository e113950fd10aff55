"""What a GPU's paths need, made of a CPU's parts or of the meta device."""

from contextlib import contextmanager

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from rampup.api.request import build_spec
from rampup.distributed.collectives import Ranks
from rampup.engine.context import RunContext, open_splits
from rampup.faults.heartbeat import Heartbeat
from rampup.runs.folder import RunFolder
from rampup.world import World

aten = torch.ops.aten
READS = {aten._local_scalar_dense, aten.nonzero, aten.equal, aten._unique2, aten.masked_select, aten._coalesce}


def context(workload, folder, recipe=None, **settings):
    """A run on one rank in this process, as `execute` would set it up."""
    spec, recipe = build_spec(workload, None, "prototype", 0, None, {}), (recipe or workload.recipe).replace(**settings)
    feeds = open_splits(spec, World(), workload, recipe)
    ranks = Ranks(1, torch.device("cpu"))
    return RunContext(spec, RunFolder(folder), World(), workload, recipe, feeds, Heartbeat(), ranks)


class Recording(TorchDispatchMode):
    """Keeps the operations with their very tensors and numbers, as a CUDA graph keeps kernels and addresses."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket in READS:
            raise RuntimeError("called a synchronizing CUDA operation")
        result = func(*args, **(kwargs or {}))
        if func.namespace == "aten" and not func.is_view:
            self.calls.append((func, *pinned((args, kwargs or {}, result))))
        return result

    def replay(self):
        with torch.no_grad():
            for func, args, kwargs, result in self.calls:
                fresh = func(*args, **kwargs)
                for old, new in zip(tree_leaves(result), tree_leaves(fresh), strict=True):
                    if isinstance(old, Tensor) and not func._schema.is_mutable:
                        for target, source in zip(memory_of(old), memory_of(new), strict=True):
                            target.copy_(source)


def pinned(tree):
    """Tensors on the memory that these have now, whatever is later assigned to their `data`."""
    return torch.utils._pytree.tree_map_only(Tensor, lambda each: each if each.is_sparse else each.data, tree)


def memory_of(tensor):
    return (tensor._indices(), tensor._values()) if tensor.is_sparse else (tensor,)


def recorded_capture(work):
    with Recording() as recording:
        result = work()
    return recording.replay, result


@contextmanager
def strays():
    """Collects the operations in which a tensor from the host meets the meta device, where a GPU would wait."""
    found = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            kwargs = kwargs or {}
            tensors = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
            goes_there = any(each.is_meta for each in tensors) or kwargs.get("device") == torch.device("meta")
            is_queued = kwargs.get("non_blocking") or (func is aten.copy_.default and args[2:] == (True,))
            if goes_there and not is_queued and any(each.is_cpu and each.ndim for each in tensors):
                found.append(str(func))
            return func(*args, **kwargs)

    with Watching():
        yield found
