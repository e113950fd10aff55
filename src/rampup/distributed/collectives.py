"""Collectives over `torch.distributed`, which cost nothing for a single rank."""

import itertools
import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from socket import create_server, socket
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import PrefixStore, Store, TCPStore, _broadcast_coalesced
from torch.nn.parameter import is_lazy

from rampup.distributed.rendezvous import LOOPBACK, WAIT_SECONDS, loopback_interface, torch_address
from rampup.errors import InputError, RunError
from rampup.world import World, number

__all__ = ["Ranks", "Store", "connect", "is_expanded", "joined"]

_WAIT = timedelta(seconds=WAIT_SECONDS)
_NO_TIMEOUT = timedelta(days=7)  # The watchdog ends a stall, since it can say whose fault it is.
_MESSAGE_BYTES = 250 * 2**20  # DDP's own
_connections = itertools.count()

Value = TypeVar("Value")


@dataclass(frozen=True)
class Ranks:
    """Numbers that the host has travel over gloo, so that exchanging them does not wait for a GPU's queue."""

    size: int
    device: torch.device

    def sum(self, values: Sequence[float]) -> list[float]:
        if self.size == 1:
            return [float(value) for value in values]
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def gather_tensor(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        """Each rank's tensor. They must have one shape."""
        tensors = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(tensors, tensor)
        return tensors

    def copy_from_first(self, tensors: Iterable[torch.Tensor]) -> None:
        """Gives all ranks the values of rank 0's dense tensors, in a few large messages as DDP does."""
        dense = [each.data for each in tensors if each.layout == torch.strided and not is_lazy(each)]
        if self.size > 1 and dense:
            _broadcast_coalesced(dist.distributed_c10d._get_default_group(), dense, _MESSAGE_BYTES, 0)

    def copy_buffers_from_first(self, model: torch.nn.Module) -> None:
        """A buffer whose shape differs between the ranks, as a cache that grows with the rows may, stays their own."""
        if self.size == 1:
            return
        buffers = {name: buffer for name, buffer in model.named_buffers() if not is_lazy(buffer)}
        forms = [f"{name} {buffer.shape} {buffer.dtype}" for name, buffer in buffers.items()]
        checksum = zlib.crc32(" ".join(forms).encode())
        extremes = torch.tensor([checksum, -checksum])
        dist.all_reduce(extremes, dist.ReduceOp.MAX)
        common = set(forms) if extremes.sum() == 0 else set(forms).intersection(*self.gather(forms))
        self.copy_from_first(
            buffer
            for form, buffer in sorted(zip(forms, buffers.values(), strict=True), key=lambda pair: pair[0])
            if form in common and not is_expanded(buffer)
        )


def is_expanded(tensor: torch.Tensor) -> bool:
    """Whether several elements share their memory, so that nothing can be copied in."""
    strides = tensor.stride() if tensor.layout == torch.strided else ()
    return any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, strides, strict=False))


def connect(world: World, listener: socket | None = None) -> Store | None:
    """The store in which the ranks meet: on the socket that the local launcher holds, or where another launcher says.

    It is never torch's FileStore, whose clean-up has a race that leaves a rank waiting for a file that is gone.
    """
    if world.size == 1:
        return None
    if dist.is_initialized():
        raise InputError("rampup sets up torch.distributed itself. Leave the call of init_process_group out.")
    host, port = listener.getsockname() if listener else torch_address(world)
    if host == LOOPBACK:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", loopback_interface())
    serves = world.rank == 0 and (listener is not None or os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True")
    try:
        if serves and host == LOOPBACK:
            listener = listener or create_server((host, port))
        descriptor = listener.detach() if serves and listener else None
        store = TCPStore(host, port, None, serves, _WAIT, wait_for_workers=False, master_listen_fd=descriptor)
    except (OSError, RuntimeError) as error:
        fix = "Set MASTER_PORT to a free port." if serves else "Check MASTER_ADDR, the network and whether rank 0 runs."
        reason = str(error).splitlines()[0].rstrip(".")
        raise RunError(
            f"Rank {world.rank} cannot {'listen on' if serves else 'reach'} {host}:{port}: {reason}. {fix}"
        ) from None
    # torchrun keeps its store across restarts, and with it the addresses of ranks that are dead.
    return PrefixStore(f"rampup/{number('TORCHELASTIC_RESTART_COUNT')}/{next(_connections)}", store)


@contextmanager
def joined(world: World, device: torch.device, store: Store | None) -> Iterator[Ranks]:
    if world.size > 1:
        on_gpu = device.type == "cuda"
        if on_gpu:
            torch.cuda.set_device(device)
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if on_gpu else "gloo",
            store=store,
            timeout=_NO_TIMEOUT,
            rank=world.rank,
            world_size=world.size,
            device_id=device if on_gpu else None,
        )
    yield Ranks(world.size, device)
    if world.size > 1:  # Not after an error: the others may be inside a collective, and this would wait for them.
        dist.barrier()
        dist.destroy_process_group()
