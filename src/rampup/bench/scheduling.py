"""The order in which a sweep's attempts get their devices."""

import threading
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import NamedTuple, TypeVar

from rampup.bench.plan import Run
from rampup.launch.executor import Executor
from rampup.launch.pool import Need

Outcome = TypeVar("Outcome")


class Task(NamedTuple):
    run: Run
    repeat: int
    need: Need


def in_parallel(
    executor: Executor,
    tasks: Sequence[Task],
    attempt: Callable[[Task, list[int]], Outcome],
    wanted: Callable[[Task], bool],
    stop: threading.Event,
) -> Generator[tuple[Task, Outcome], None, None]:
    """Starts the earliest tasks whose devices are free. They are listed in rounds, of one repeat of each run."""
    pending = list(tasks)
    running: dict[Future[Outcome], Task] = {}
    try:
        while (pending := list(filter(wanted, pending))) or running:
            rounds = {task.need.kind: task.repeat for task in reversed(pending)}  # Small runs must not race ahead.
            waiting = []
            for task in pending:
                is_running = any(other.run.name == task.run.name for other in running.values())
                if task.repeat <= rounds[task.need.kind] and not is_running and executor.pool.has_free(task.need):
                    running[executor.start(task.need, partial(attempt, task))] = task
                else:
                    waiting.append(task)
            pending = waiting
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                yield running.pop(future), future.result()
    finally:
        stop.set()
        wait(running)
