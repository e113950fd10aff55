"""A `Dataset`'s rows decoded once, if they fit the memory budget and nothing about them is random."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"resident": True}] if "resident" in workload.tunable else []


resident = Technique(
    title="Rows decoded once",
    keys=("resident",),
    keeps_mathematics=True,
    never_slower=True,
    order=46,
    speed_options=_options,
)
