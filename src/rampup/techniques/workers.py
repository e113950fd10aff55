"""Decoding rows in worker processes, while the rank computes."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique

_FEW = 4  # A guess at what keeps one device fed.


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    if not workload.decodes_rows:
        return []
    half = workload.machine.cores // 2
    return [{"workers": count} for count in sorted({min(_FEW, half), half}) if count]


workers = Technique(title="Decode workers", keys=("workers",), keeps_mathematics=True, order=70, speed_options=_options)
