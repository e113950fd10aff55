"""Images laid out with their channels innermost, as the fastest convolution kernels want them."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"channels_last": True}] if "channels_last" in workload.tunable else []


channels_last = Technique(
    title="Channels last", keys=("channels_last",), keeps_mathematics=True, order=48, speed_options=_options
)
