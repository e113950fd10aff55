"""The run that measures speed and memory, for a moment each, under several settings."""

import gc
import signal
import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from threading import current_thread, main_thread
from typing import Any

import psutil

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.gpu_start import is_broken
from rampup.engine.hardware import pick_device, reset_peak_memory
from rampup.engine.opening import framework_of, open_backend, peak_memory_bytes
from rampup.engine.timing import IDLING, WARM_STEPS, require_fast_paths, time_steps
from rampup.engine.training.loop import take_steps
from rampup.errors import InputError
from rampup.faults.exceptions import is_out_of_memory, locate
from rampup.loader.lengths import WINDOW_BATCHES
from rampup.recipe.schedule import total_samples
from rampup.runs.results import LaterEpochs, Measurement, Probe
from rampup.wording import duration

# All are guesses, which keep a measurement near half a second unless its steps are slow.
_BLOCK_SECONDS = 0.05
_BLOCKS = 5
_ENOUGH_SECONDS = 0.6
_SLOW_STEP_SECONDS = 2.0
_LEVEL = 1.1  # times the speed of two sizes before, under which a larger batch has nothing to add


def probe(run: RunContext) -> Probe:
    """The result is rewritten after each variant, so what was measured survives a kill for want of memory."""
    found: list[Measurement] = []
    for measurement in measurements(run, run.spec.variants, run.spec.ascending):
        found.append(measurement)
        if run.world.rank == 0:
            Probe(identity=run.identity, measurements=found).write(run.folder.result)
            run.record("probe", progress=len(found) / len(run.spec.variants))
    return Probe(identity=run.identity, measurements=found)


def measurements(run: RunContext, variants: list[dict[str, Any]], ascending: bool) -> Iterator[Measurement]:
    """If each variant is larger than the last, they end with the first that is large enough."""
    found: list[Measurement] = []
    for settings in variants:
        found.append(_try(run, settings))
        yield found[-1]
        if ascending and _large_enough(run, found):
            return


def _try(run: RunContext, settings: dict[str, Any]) -> Measurement:
    gc.collect()
    reset_peak_memory(pick_device(run.world))
    rows = run.rows["train"]
    has_later_epochs = run.spec.kind == "probe" and total_samples(run.recipe, rows) > rows
    try:
        return _measure(run.with_recipe(run.recipe.replace(**settings | IDLING)), settings, has_later_epochs)
    except _TooSlow:
        message = f"It had not taken its first steps after {duration(run.spec.max_seconds or 0)}."
        return Measurement(settings=settings, status="failed", message=message)
    except Exception as error:
        # With several ranks, the others are inside a collective. And a failure of the prototype is the user's to see.
        # After some errors a GPU fails whatever follows, so this variant ends the process.
        if run.world.size > 1 or not settings or is_broken(pick_device(run.world)):
            raise
        message = str(error) if isinstance(error, InputError) else locate(error).splitlines()[0]
        status = "out_of_memory" if is_out_of_memory(error) else "failed"
        return Measurement.model_validate({"settings": settings, "status": status, "message": message})


def _measure(run: RunContext, settings: dict[str, Any], has_later_epochs: bool) -> Measurement:
    # Batches by length differ widely, and after a pause workers have several ready. A median would miss the slow ones.
    is_uneven = run.recipe.group_by_length or run.recipe.workers
    started = time.perf_counter()
    backend = open_backend(run)
    with closing(take_steps(run, backend)) as steps:
        with _time_limit(run):
            warming_rows, _ = time_steps(run, backend, steps, WARM_STEPS - 1)
        require_fast_paths(backend, settings.keys() - {"resident"})  # A search offers that one without timing it.
        warming_seconds = time.perf_counter() - started
        blocks = [time_steps(run, backend, steps, 1)]
        count = max(1, round(_BLOCK_SECONDS / blocks[0][1]))
        most_blocks = WINDOW_BATCHES if is_uneven else _BLOCKS
        while len(blocks) < most_blocks and sum(seconds for _, seconds in blocks) < _ENOUGH_SECONDS:
            blocks.append(time_steps(run, backend, steps, count))
        peak = peak_memory_bytes(run, backend)
        profile = framework_of(run.workload).profile(backend, steps, count * len(blocks)) if run.spec.profile else None
    samples_per_second = statistics.median(rows / seconds for rows, seconds in blocks)
    if is_uneven:
        samples_per_second = sum(rows for rows, _ in blocks) / sum(seconds for _, seconds in blocks)
    timed_steps = count * (len(blocks) - 1) + 1
    return Measurement(
        settings=settings,
        samples_per_second=samples_per_second,
        later_epochs=_later_epochs(run, backend, timed_steps) if has_later_epochs else None,
        startup_seconds=max(0, warming_seconds - warming_rows / samples_per_second),
        peak_memory_bytes=peak,
        profile=profile,
    )


def _later_epochs(run: RunContext, backend: Backend, timed_steps: int) -> LaterEpochs | None:
    """Takes the same steps again, now that their rows are kept. Workers keep them apart, so they would find few."""
    feed = run.feeds["train"]
    if not feed.resident or feed.workers:
        return None
    with closing(take_steps(run, backend)) as steps:
        time_steps(run, backend, steps, WARM_STEPS - 1)
        rows, seconds = time_steps(run, backend, steps, timed_steps)
    return LaterEpochs(after_samples=len(feed), samples_per_second=rows / seconds)


class _TooSlow(BaseException):
    """It is no `Exception`, which a compiler would catch."""


@contextmanager
def _time_limit(run: RunContext) -> Iterator[None]:
    """Interrupts a compiled setting after the spec's `max_seconds`. Several ranks could not agree on that."""
    if not (run.spec.max_seconds and run.recipe.compile and run.world.size == 1 and current_thread() is main_thread()):
        yield
        return

    def interrupt(number: int, frame: object) -> None:
        raise _TooSlow

    handler, timer = (
        signal.signal(signal.SIGALRM, interrupt),
        signal.setitimer(signal.ITIMER_REAL, run.spec.max_seconds),
    )
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler)


def _large_enough(run: RunContext, measurements: list[Measurement]) -> bool:
    """A GPU reports that it is full, but a host that runs out of memory kills something, so it is not tried."""
    last = measurements[-1]
    if last.status != "completed":
        return True
    if run.world.size > 1:
        return False  # Ranks could disagree. The planner asks them only for shares that one device has held.
    if len(measurements) > 2 and last.samples_per_second < _LEVEL * measurements[-3].samples_per_second:
        return True
    slow = last.settings["batch_size"] / last.samples_per_second > _SLOW_STEP_SECONDS
    growth = last.peak_memory_bytes - measurements[0].peak_memory_bytes
    return slow or (pick_device(run.world).type == "cpu" and 4 * growth > psutil.virtual_memory().available)
