"""Rows that stay near the step: arrays on the GPU, and a `Dataset`'s rows in memory once they are decoded."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"resident": True}] if "resident" in workload.tunable else []


resident = Technique(
    title="Data kept in memory",
    keys=("resident",),
    keeps_mathematics=True,
    never_slower=True,
    order=46,
    speed_options=_options,
)
