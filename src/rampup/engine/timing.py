"""Timing steps, an all-reduce and a matrix product."""

import statistics
import time
import timeit
from collections.abc import Callable, Collection, Iterator
from itertools import islice

import torch

from rampup.distributed.collectives import Ranks
from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.hardware import synchronize
from rampup.errors import UnsupportedError
from rampup.recipe.schedule import Step

WARM_STEPS = 3  # A guess at how many steps go on compiling, tuning and filling caches.

# An endless run that stays at the foot of its warm-up, so that no batch size can diverge while it is timed.
IDLING = {"epochs": 1e9, "warmup": 0.5, "max_steps": None}


def time_steps(run: RunContext, backend: Backend, steps: Iterator[Step], count: int) -> tuple[int, float]:
    """Takes `count` steps. Returns their rows and the slowest rank's seconds, once the devices are done."""
    started = time.perf_counter()
    rows = sum(step.rows for step in islice(steps, count))
    backend.tally()
    return rows, max(run.gather(time.perf_counter() - started))


def require_fast_paths(backend: Backend, keys: Collection[str]) -> None:
    """Refuses a timing that would go under the name of a fast path that was dropped."""
    for key, reason in backend.describe().dropped.items():
        if key in keys:
            raise UnsupportedError(reason)


def all_reduce_seconds(tensor: torch.Tensor, ranks: Ranks, repeats: int = 5) -> float:
    """Gives the slowest rank's median. A first call, which lines the ranks up, does not count."""

    def all_reduce() -> None:
        torch.distributed.all_reduce(tensor)
        synchronize(ranks.device)

    _, *seconds = timeit.repeat(all_reduce, number=1, repeat=1 + repeats)
    return max(ranks.gather(statistics.median(seconds)))


def matmul_size(on_cpu: bool) -> int:
    """Gives a side of a square matrix that is large enough for the peak rate, and takes well under a second."""
    return 1536 if on_cpu else 8192


def matmul_flops_per_second(multiply: Callable[[], object], size: int) -> float:
    return 2 * size**3 / min(timeit.repeat(multiply, number=1, repeat=5))
