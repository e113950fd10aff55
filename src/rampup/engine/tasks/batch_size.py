"""`--batch-size auto`: the smallest batch that comes close to the device's best throughput, within its memory."""

import dataclasses
from typing import Any

from rampup.distributed.collectives import Ranks
from rampup.engine.context import RunContext
from rampup.engine.hardware import device_memory_bytes, pick_device
from rampup.engine.tasks.probe import measurements
from rampup.errors import InputError, OutOfMemoryError
from rampup.faults.heartbeat import Heartbeat
from rampup.recipe.schedule import total_samples
from rampup.runs.results import BatchChoice, Measurement
from rampup.runs.throughput import knee
from rampup.techniques.registry import at_batch_size
from rampup.world import World

_SMALLEST = 8  # rows. These four are guesses.
_NEAR_PEAK = 0.9  # of the best throughput
_MEMORY_SHARE = 0.8  # The rest is for longer rows than were probed, and for the buffers of several ranks.
_LEAST_STEPS = 300  # in a run, or in each period a tenth of that


def choose_batch(run: RunContext) -> BatchChoice:
    """Rank 0 probes alone, since a rank that ran out of memory would leave the others inside a collective.

    The choice is stored, so that a resume keeps it.
    """
    if run.sharded:
        raise InputError("--batch-size auto probes one device, which a sharded model may not fit. Give a number.")
    run.heartbeat.mark("choosing the batch size", excused=True)
    choice = None
    if run.world.rank == 0:
        choice = BatchChoice.read_if_sound(run.folder.batch_choice) or _probe(run)
        choice.write(run.folder.batch_choice)
    chosen = run.ranks.gather(choice)[0]
    assert chosen is not None
    return chosen


def _probe(run: RunContext) -> BatchChoice:
    steps = _LEAST_STEPS // 10 if run.workload.periods else _LEAST_STEPS
    if count := len(run.workload.periods or ()):  # The first may be far from typical.
        typical = dataclasses.replace(run, heartbeat=Heartbeat())
        run = max((typical.in_period(n * count // 5) for n in range(5)), key=lambda each: each.rows["train"])
    recipe, size = run.recipe, run.recipe.replicas * run.world.size
    most = min(run.rows["train"], max(recipe.batch_size, total_samples(recipe, run.rows["train"]) / steps)) / size
    shares = [share for power in range(22) if (share := _SMALLEST * 2**power) <= most] or [max(1, int(most))]
    world = World(local_rank=run.world.local_rank, local_size=run.world.local_size or run.world.size)
    feeds = {split: dataclasses.replace(feed, world=world) for split, feed in run.feeds.items()}
    ranks = Ranks(1, run.ranks.device)
    one_device = recipe.replace(strategy="ddp")
    alone = dataclasses.replace(run, world=world, feeds=feeds, heartbeat=Heartbeat(), ranks=ranks, recipe=one_device)
    measured = list(measurements(alone, [{"batch_size": share} for share in shares], ascending=True))
    room = _MEMORY_SHARE * device_memory_bytes(device := pick_device(run.world))
    return _decide(run, measured, room / (world.local_size if device.type == "cpu" else 1), steps)


def _decide(run: RunContext, measured: list[Measurement], room_bytes: float, steps: int) -> BatchChoice:
    fitting = [each for each in measured if each.status == "completed" and each.peak_memory_bytes <= room_bytes]
    if not fitting:
        if measured[0].status == "failed":
            raise InputError(measured[0].message)
        raise OutOfMemoryError(
            f"Even {_SMALLEST} rows leave no memory to spare. Set micro_batch_size or strategy=fsdp."
        )
    chosen = knee(fitting, _NEAR_PEAK)
    recipe, devices = run.recipe, run.recipe.replicas * run.world.size
    batch_size = chosen.settings["batch_size"] * devices
    if chosen is not fitting[-1]:
        reason = f"the smallest within {1 - _NEAR_PEAK:.0%} of the best throughput"
    elif chosen is not measured[-1]:
        reason = f"the largest that leaves {1 - _MEMORY_SHARE:.0%} of the memory free"
    else:
        reason = f"the fastest that was tried; a larger one would be too slow or leave under {steps} steps"
    each_rank = f" ({chosen.settings['batch_size']:,} on each device)" if devices > 1 else ""
    lines = ["Probing one device:", *map(_line, measured), f"Batch size {batch_size:,}{each_rank}: {reason}."]
    settings: dict[str, Any] = {"batch_size": batch_size}
    if batch_size != recipe.batch_size:
        if "lr" not in run.spec.settings and recipe.lr_scaling == "none":
            settings["lr"] = at_batch_size(recipe, batch_size).lr
            lines.append(f"The rate follows it, from {recipe.lr:g} to {settings['lr']:.3g}. --lr overrides that.")
        lines.append("This is a choice for speed. Whether the quality holds is what `rampup scale` finds out.")
    return BatchChoice(settings=settings, explanation=lines, measurements=measured)


def _line(each: Measurement) -> str:
    found = f"{each.samples_per_second:>10,.0f} samples/s, {each.peak_memory_bytes / 1e6:>7,.0f} MB"
    outcome = found if each.status == "completed" else each.status.replace("_", " ")
    return f"{each.settings['batch_size']:>9,} rows: {outcome}"
