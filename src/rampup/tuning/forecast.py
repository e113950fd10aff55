"""How long each stage of `scale` is expected to take, from a few timed steps of the prototype."""

import math

from rampup.errors import InputError
from rampup.tuning.allowance import usual_search_seconds
from rampup.tuning.probe import PROBES_SHARE
from rampup.tuning.prototype import Prototype
from rampup.tuning.request import Request
from rampup.tuning.timing import stretch_seconds
from rampup.tuning.verdict import FIRST_LOOK
from rampup.wording import duration

# Rough figures from searches of the built-in workloads
MEASUREMENT_SECONDS = 1
_SETTINGS_MEASURED = 10
_WINNERS_SHARE = 0.25  # of the prototype's time
_MOST_TRIALS = 40
_RUNGS = 10


def expected_seconds(request: Request, prototype: Prototype) -> dict[str, float]:
    """By stage, if three seeds settle the verdict. Raises if the budget cannot hold the reference."""
    run, left = prototype.estimated_seconds, request.budget_seconds
    reference = max(0, FIRST_LOOK - len(prototype.runs)) * run if request.target is None else 0
    if reference > left:
        raise InputError(
            f"The reference alone would take about {duration(reference)}, which is over the budget of "
            f"{duration(left)}.{prototype.doubt} Raise --budget, or skip it with --reference or --target."
        )
    left -= reference
    measurement = prototype.profile.startup_seconds + MEASUREMENT_SECONDS
    sizes = math.log2(max(2, prototype.workload.rows["train"] / prototype.recipe.batch_size))
    probe = min((sizes + _SETTINGS_MEASURED) * measurement, PROBES_SHARE * left)
    winner = _WINNERS_SHARE * run + measurement
    timing = stretch_seconds(run) if request.target is None else measurement
    confirm = min(FIRST_LOOK * (winner + timing), left - probe)
    allowed = left - probe - confirm if left < math.inf else usual_search_seconds(run)
    stages = {"reference": reference, "probe": probe, "search": min(_MOST_TRIALS * winner, allowed), "confirm": confirm}
    return stages | ({"ladder": _RUNGS * winner} if request.ladder else {})
