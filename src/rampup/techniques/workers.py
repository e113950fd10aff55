"""Decoding rows in worker processes, while the rank computes."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique

_FEW = 4  # A guess at what keeps one device fed.


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    if not workload.decodes_rows:
        return []
    cores = workload.machine.cores
    if workload.machine.gpus or "threads" not in workload.tunable:
        return [{"workers": count} for count in sorted({min(_FEW, cores // 2), cores // 2}) if count]
    # On a CPU they share the cores with the step, and where decoding is most of the work they may as well have all.
    return [{"workers": count, "threads": cores // 2} for count in (cores // 2, cores) if cores > 1]


def _spread(settings: Settings, cores: int) -> Settings:
    """Each rank has workers of its own, and needs a core for itself."""
    return {"workers": min(settings["workers"], cores - 1)}


workers = Technique(
    title="Decode workers",
    keys=("workers",),
    keeps_mathematics=True,
    order=70,
    speed_options=_options,
    shortens="data",
    spread=_spread,
)
