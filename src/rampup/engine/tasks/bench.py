"""The run behind `rampup bench`: steady speed after a warm-up, and where a step's time goes."""

import itertools
import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing

import numpy as np
import torch

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.identity import identity_of
from rampup.engine.opening import framework_of, open_backend, peak_memory_bytes
from rampup.engine.timing import IDLING, WARM_STEPS, all_reduce_seconds, require_fast_paths, time_steps
from rampup.engine.torch.tensorrt_inference import engine_call
from rampup.engine.training.loop import take_steps
from rampup.recipe.schedule import Step
from rampup.runs.results import Timing

_ASIDE = 0.25  # A guess: this share of the timed seconds goes to the warm-up, and to each look at single steps.
_BLOCK_SECONDS = 0.25  # A guess: long enough that waiting for the device at its end costs little.


def benchmark(run: RunContext) -> Timing:
    """The throughput is of steps that follow each other freely. Waiting for each slows them, so that comes after."""
    asked, run = run, run.with_recipe(run.recipe.replace(**IDLING, grow_batch=1))
    backend, seconds, mode = open_backend(run), run.spec.max_seconds or 1, run.spec.mode
    stepping: Callable[[RunContext, Backend], Generator[Step, None, None]]
    stepping = {"training": take_steps, "tensorrt": _in_tensorrt}.get(mode, _without_updates)
    with closing(stepping(run, backend)) as steps:
        for _ in range(WARM_STEPS):
            _, step_seconds = time_steps(run, backend, steps, 1)
        count = max(1, round(min(_BLOCK_SECONDS, seconds / 4) / step_seconds))
        _for(seconds * _ASIDE, lambda: time_steps(run, backend, steps, count))
        started = time.time()
        blocks = _for(seconds, lambda: time_steps(run, backend, steps, count))
        window = started, time.time()
        require_fast_paths(backend, run.spec.asked_keys)
        single = [each for _, each in _for(seconds * _ASIDE, lambda: time_steps(run, backend, steps, 1))]
        rows, elapsed = map(sum, zip(*blocks, strict=True))
        metrics = {"samples_per_second": rows / elapsed, "batch_size": min(run.recipe.batch_size, run.rows["train"])}
        metrics |= {f"step_seconds_p{level}": float(np.percentile(single, level)) for level in (50, 90, 99)}
        metrics["peak_memory_bytes"] = peak_memory_bytes(run, backend)
        if mode == "training":
            metrics |= _shares_of_a_step(run, backend, steps, len(single))
    machine = framework_of(run.workload).machine()
    label, identity = run.workload.data_label, identity_of(asked, backend)
    return Timing(identity=identity, metrics=metrics, window=window, machine=machine, data_label=label)


def _without_updates(run: RunContext, backend: Backend) -> Generator[Step, None, None]:
    """The training batches, only read, or also passed forward."""
    feed = run.feeds["train"]
    spans = itertools.chain.from_iterable(map(run.micro_spans, run.steps()))
    with closing(backend.stage(feed, spans)) as shares:
        for step in run.steps():
            for share in itertools.islice(shares, len(run.micro_spans(step))):
                run.heartbeat.mark("in the forward pass", excused=step.number == 1)
                if run.spec.mode == "inference":
                    framework_of(run.workload).infer(backend, share)
            yield step


def _in_tensorrt(run: RunContext, backend: Backend) -> Generator[Step, None, None]:
    """One batch that is already on the device, again and again."""
    step = next(run.steps())
    call = engine_call(run, backend, math.ceil(step.rows / run.world.size))
    while True:
        run.heartbeat.mark("in the forward pass")
        call()
        yield step


def _for(seconds: float, block: Callable[[], tuple[float, float]]) -> list[tuple[float, float]]:
    blocks: list[tuple[float, float]] = []
    while seconds > 0:
        blocks.append(block())
        seconds -= blocks[-1][1]
    return blocks


def _shares_of_a_step(run: RunContext, backend: Backend, steps: Iterator[Step], count: int) -> dict[str, float]:
    """Splits a step's time into data, compute and communication.

    The gradients' all-reduce overlaps the backward pass, so it is timed alone. Its share is thus an upper bound.
    """
    parts = framework_of(run.workload).profile(backend, steps, count).seconds_by_part
    whole, data = sum(parts.values()), parts["data"]
    found, communication = {}, 0.0
    if run.world.size > 1:
        gradients = torch.zeros(backend.describe().dense_parameters, device=run.ranks.device)
        found["all_reduce_seconds"] = all_reduce_seconds(gradients, run.ranks)
        communication = min(whole - data, parts.get("communication", 0) + found["all_reduce_seconds"])
    shares = {"data": data, "compute": whole - data - communication, "communication": communication}
    return found | {f"{part}_share": seconds / whole for part, seconds in shares.items()}
