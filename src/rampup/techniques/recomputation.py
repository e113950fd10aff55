"""Activation checkpointing (Chen et al. 2016): a block's forward pass runs again when its gradient is needed.

Only the blocks' inputs are kept. A step computes about a third more, which larger micro-batches may repay.
"""

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.technique import Settings, Technique

_GROWTH = 4  # of the micro-batch. A guess at what fits once the activations are gone.


def _options(workload: Description, prototype: Recipe) -> list[Settings]:
    micro = prototype.micro_batch_size
    applies = "checkpoint_activations" in workload.tunable and not prototype.checkpoint_activations
    # A host that runs out of memory kills something, and local batch norm would see other rows.
    if not (applies and micro and workload.machine.gpus and prototype.batch_norm == "synced"):
        return []
    return [{"checkpoint_activations": True, "micro_batch_size": _GROWTH * micro}]


activation_checkpointing = Technique(
    title="Activation checkpointing",
    keys=("checkpoint_activations",),
    keeps_mathematics=True,
    order=75,
    speed_options=_options,
)
