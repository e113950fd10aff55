"""Mixed precision: matrix products in TF32, bf16 or fp16, where the hardware has instructions for them."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    native = workload.machine.precisions
    useless = {prototype.precision, "fp16"} if "bf16" in native else {prototype.precision}  # bf16 needs no loss scale.
    return [{"precision": precision} for precision in native if precision not in useless]


mixed_precision = Technique(title="Mixed precision", keys=("precision",), order=40, speed_options=_options)
