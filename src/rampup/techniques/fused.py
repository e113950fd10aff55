"""Faster kernels for what the model and the optimizer already compute. `fused=true` is all parts."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique

_EVERYWHERE = {"optimizer": "Fused optimizer", "allocator": "Memory kept between steps"}
_ON_A_CPU = {
    "lookups": "Faster embedding look-ups",
    "dropout": "Faster dropout",
    "lstm": "Faster packed LSTMs",
    "denormals": "Flushed denormals",
}
_ON_A_GPU = {"autotuner": "cuDNN's autotuner"}


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"fused": True}] if "fused" in workload.tunable else []


def _parts(workload: Description) -> list[tuple[str, Settings]]:
    titles = _EVERYWHERE | (_ON_A_GPU if workload.machine.gpus else _ON_A_CPU)
    return [(title, {"fused": list(titles)[:count]}) for count, title in enumerate(titles.values(), 1)]


fused = Technique(
    title="Fused kernels",
    keys=("fused",),
    keeps_mathematics=True,
    order=45,
    speed_options=_options,
    never_slower=True,
    parts=_parts,
)
