"""The hook that keeps a moving average of the weights, which is then scored and saved in their place.

Izmailov et al. 2018, "Averaging Weights Leads to Wider Optima and Better Generalization". It costs one more copy of the
model, and takes in the weights at fixed sample counts, so neither the devices nor a resume change it.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from rampup.engine.training.loop import Stretch, Training


def update_average(training: Training, stretch: Stretch) -> None:
    progress, now, span = training.progress, stretch.last.averaged_at, training.run.recipe.average
    if now is None or span is None:
        return
    share = share_in_average(progress.averaged_at, now, span)
    progress.average, progress.averaged_at = (
        moved_average(progress.average, training.backend.state.weights(), share),
        now,
    )
    training.sync()


@contextmanager
def averaged(training: Training) -> Iterator[None]:
    """Puts the average into the model for a while, if there is one."""
    state, average = training.backend.state, training.progress.average
    if average is None:
        yield
        return
    latest = state.weights()
    state.load_weights(average)
    yield
    state.load_weights(latest)


def share_in_average(before: float, now: float, span: float) -> float:
    """Gives the weight of a snapshot, from the shares of the run that were done at the last one and are done now.

    The average decays by a factor of e within `span`. It is corrected for its start, as Adam's averages are, so the
    initial weights are no part of it.
    """
    return math.expm1((before - now) / span) / math.expm1(-now / span)


def moved_average(average: dict[str, Any] | None, weights: dict[str, Any], share: float) -> dict[str, Any]:
    return {name: _moved((average or {}).get(name), value, share) for name, value in weights.items()}


def _moved(average: Any, latest: Any, share: float) -> Any:
    """Counters and other state keep their latest value. So do constants, such as a mask that holds infinities."""
    is_real = "float" in str(getattr(latest, "dtype", ""))
    if not is_real or getattr(average, "shape", None) != latest.shape or (average == latest).all():
        return latest
    return average + share * (latest - average)
