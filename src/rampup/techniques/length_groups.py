"""Batches of similar lengths, with their padding trimmed. Other rows share a batch, so the mathematics changes."""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    return [{"group_by_length": True}] if "group_by_length" in workload.tunable else []


length_groups = Technique(
    title="Batches of similar lengths", keys=("group_by_length",), order=65, speed_options=_options
)
