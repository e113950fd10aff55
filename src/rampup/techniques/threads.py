"""Fewer threads than cores, since on a CPU they can spend a small step waiting for each other."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    machine = workload.machine
    if machine.gpus or "threads" not in workload.tunable:
        return []
    return [{"threads": count} for count in sorted({machine.cores // 2, machine.cores // 4}) if count]


threads = Technique(
    title="Fewer threads",
    keys=("threads",),
    keeps_mathematics=True,
    order=50,
    speed_options=_options,
    spread=lambda settings, cores: {},
)
