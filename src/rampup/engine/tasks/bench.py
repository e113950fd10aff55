"""The run behind `rampup bench`: steady speed after a warm-up, and where a step's time goes."""

import itertools
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np
import torch

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.frameworks import framework_of, open_backend
from rampup.engine.hardware import synchronize
from rampup.engine.identity import identity_of
from rampup.engine.tasks.probe import IDLING, time_steps
from rampup.engine.training.loop import take_steps
from rampup.loader.order import Span
from rampup.recipe.schedule import Step
from rampup.runs.results import Timing

_WARM_STEPS = 3
_ASIDE = 0.25  # of the timed seconds, for the warm-up and again for each look at single steps
_BLOCK_SECONDS = 0.25


def benchmark(run: RunContext) -> Timing:
    """The throughput is of steps that follow each other freely. Waiting for each slows them, so that comes after."""
    asked, run = run, run.with_recipe(run.recipe.replace(**IDLING, grow_batch=1))
    backend, seconds, mode = open_backend(run), run.spec.max_seconds or 1, run.spec.mode
    with closing(take_steps(run, backend) if mode == "training" else _without_updates(run, backend)) as steps:
        for _ in range(_WARM_STEPS):
            _, step_seconds = time_steps(backend, steps, 1)
        count = max(1, round(min(_BLOCK_SECONDS, seconds / 4) / step_seconds))
        _for(seconds * _ASIDE, lambda: time_steps(backend, steps, count))
        started = time.time()
        blocks = _for(seconds, lambda: time_steps(backend, steps, count))
        window = started, time.time()
        single = [each for _, each in _for(seconds * _ASIDE, lambda: time_steps(backend, steps, 1))]
        rows, elapsed = map(sum, zip(*blocks, strict=True))
        metrics = {"samples_per_second": rows / elapsed, "batch_size": min(run.recipe.batch_size, run.rows["train"])}
        metrics |= {f"step_seconds_p{level}": float(np.percentile(single, level)) for level in (50, 90, 99)}
        metrics["peak_memory_bytes"] = max(backend.gather(backend.peak_memory_bytes()))
        if mode == "training":
            metrics |= _split(run, backend, steps, len(single))
    machine = framework_of(run.workload).machine()
    label, identity = run.workload.data_label, identity_of(asked, backend)
    timing = Timing(identity=identity, metrics=metrics, window=window, machine=machine, data_label=label)
    if run.world.rank == 0:
        timing.write(run.folder.result)
    return timing


def _without_updates(run: RunContext, backend: Backend) -> Generator[Step, None, None]:
    """The training batches, only read, or also passed forward."""
    feed = run.feeds["train"]
    spans: Iterator[Span] = itertools.chain.from_iterable(map(run.micro_spans, run.steps()))
    with closing(backend.stage(feed, spans)) as shares:
        for step in run.steps():
            for share in itertools.islice(shares, len(run.micro_spans(step))):
                run.heartbeat.mark("in the forward pass", excused=step.number == 1)
                if run.spec.mode == "inference":
                    backend.infer(share)
            yield step


def _for(seconds: float, block: Callable[[], tuple[float, float]]) -> list[tuple[float, float]]:
    blocks: list[tuple[float, float]] = []
    while seconds > 0:
        blocks.append(block())
        seconds -= blocks[-1][1]
    return blocks


def _split(run: RunContext, backend: Backend, steps: Iterator[Step], count: int) -> dict[str, float]:
    """The gradients' all-reduce overlaps the backward pass, so it is timed alone. Its share is thus an upper bound."""
    parts = backend.profile(steps, count).seconds_by_part
    whole, data = sum(parts.values()), parts["data"]
    found = {"all_reduce_seconds": _all_reduce_seconds(run, backend)} if run.world.size > 1 else {}
    communication = min(whole - data, parts.get("communication", 0) + sum(found.values())) if found else 0
    shares = {"data": data, "compute": whole - data - communication, "communication": communication}
    return found | {f"{part}_share": seconds / whole for part, seconds in shares.items()}


def _all_reduce_seconds(run: RunContext, backend: Backend) -> float:
    device, seconds = framework_of(run.workload).collective_device(run.world), []
    gradients = torch.zeros(backend.dense_parameter_count, device=device)
    for _ in range(6):
        backend.sum_over_ranks([0])
        started = time.perf_counter()
        torch.distributed.all_reduce(gradients)
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds[1:])
