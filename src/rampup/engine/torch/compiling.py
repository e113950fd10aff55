"""`compile=true`: the compiled loss is used only once it has given the eager loss and gradients on a real batch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from rampup.engine.torch.agreement import distance, on_host
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.temporary_changes import untouched
from rampup.faults.exceptions import first_line

# Relative, of the loss and of the gradient. They are guesses, which leave room for fused kernels' other rounding.
_TOLERANCES = {"fp32": (1e-3, 0.03)}
_WITH_FEWER_DIGITS = (0.03, 0.25)
_NOISES = 3  # Compiled code draws other random numbers. It may be so many times as far off as other seeds are.
_OTHER_SEEDS = 3

# Given a seed, it computes a batch's loss and gradients, and returns them with the loss first.
Pass = Callable[[int], Sequence[Tensor | None]]


def try_compiling(objective: Objective, loss: Callable[..., Any], one_pass: Pass, precision: str) -> str | None:
    """Leaves the compiled loss in the objective, and says what is wrong with it, if anything is."""

    def results(seed: int) -> list[Tensor | None]:
        with untouched(objective.model):
            return on_host(one_pass(seed))

    eager = results(0)
    noises = [_distances(eager, results(seed)) for seed in range(1, 1 + _OTHER_SEEDS)]
    torch.compiler.reset()  # Earlier runs in this process would count against the limit on recompilations.
    objective.compiled = torch.compile(loss)
    try:
        differences = _distances(eager, results(0))
    except Exception as error:
        return f"it failed: {first_line(error)}"
    if objective.compile_failure:
        return f"it failed: {first_line(objective.compile_failure)}"
    sizes = _distances(eager, [None] * len(eager))
    tolerances = _TOLERANCES.get(precision, _WITH_FEWER_DIGITS)
    for part, name in enumerate(("loss", "gradient")):
        allowed = tolerances[part] * sizes[part] + _NOISES * max(noise[part] for noise in noises)
        if math.isfinite(allowed) and not differences[part] <= allowed:
            return f"its {name} is {differences[part]:.3g} away from the eager one, of size {sizes[part]:.3g}"
    return None


def _distances(ones: list[Tensor | None], others: list[Tensor | None]) -> tuple[float, float]:
    return distance(ones[:1], others[:1]), distance(ones[1:], others[1:])
