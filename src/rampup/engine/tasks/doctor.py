"""The run behind `rampup doctor`: what each rank sees, and a real all-reduce between them."""

import socket

import torch
import torch.distributed as dist

from rampup.distributed.collectives import Ranks
from rampup.engine.hardware import describe_machine, device_memory_bytes, device_name
from rampup.engine.timing import all_reduce_seconds
from rampup.runs.results import AllReduce, Examination, RankSeen
from rampup.world import World

_LARGE_BYTES = {"cpu": 2**25, "cuda": 2**28}  # Guesses: enough for the bandwidth to outweigh the latency.


def examine(world: World, ranks: Ranks) -> Examination:
    device = ranks.device
    seen = RankSeen(
        host=socket.gethostname(),
        device=str(device),
        name=device_name(device),
        memory_bytes=device_memory_bytes(device),
        cores=world.cores,
        torch=str(torch.__version__),
    )
    machine, everyone = describe_machine(), ranks.gather(seen)
    all_reduce = _all_reduce(world, ranks) if world.size > 1 else None
    return Examination(machine=machine, ranks=everyone, all_reduce=all_reduce, torch_cuda=torch.version.cuda)


def _all_reduce(world: World, ranks: Ranks) -> AllReduce:
    small = torch.zeros(1, device=ranks.device)
    large = torch.empty(_LARGE_BYTES[ranks.device.type] // 4, device=ranks.device)
    dist.all_reduce(large.fill_(world.rank + 1))
    correct = all(ranks.gather(bool((large == world.size * (world.size + 1) // 2).all())))
    seconds = all_reduce_seconds(large.zero_(), ranks)
    return AllReduce(
        backend="nccl" if ranks.device.type == "cuda" else "gloo",
        correct=correct,
        latency_seconds=all_reduce_seconds(small, ranks, repeats=50),
        bytes=large.nbytes,
        # Each rank sends and receives this much, so the figure can be held against the link's speed.
        bus_bytes_per_second=2 * (world.size - 1) / world.size * large.nbytes / seconds,
    )
