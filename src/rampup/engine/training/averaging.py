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
    """The average decays by a factor of e within the recipe's share of the run.

    It is corrected for its start, as Adam's averages are, so the initial weights are no part of it.
    """
    progress, now, span = training.progress, stretch.last.averaged_at, training.run.recipe.average
    if now is None or span is None:
        return
    weights = training.backend.state.weights()
    share = math.expm1((progress.averaged_at - now) / span) / math.expm1(-now / span)
    earlier = progress.average or {}
    progress.average = {name: _moved(earlier.get(name), value, share) for name, value in weights.items()}
    progress.averaged_at = now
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


def _moved(average: Any, latest: Any, share: float) -> Any:
    """Counters and other state keep their latest value. So do constants, such as a mask that holds infinities."""
    is_real = "float" in str(getattr(latest, "dtype", ""))
    if not is_real or getattr(average, "shape", None) != latest.shape or (average == latest).all():
        return latest
    return average + share * (latest - average)
