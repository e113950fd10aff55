"""Opening the back end that a workload needs."""

from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.framework import Framework
from rampup.engine.torch.framework import TORCH
from rampup.extras import require
from rampup.workload import Workload


def framework_of(workload: Workload) -> Framework:
    if not workload.is_jax:
        return TORCH
    require("optax")
    from rampup.engine.jax.framework import JAX

    return JAX


def open_backend(run: RunContext, noiseless: bool = False) -> Backend:
    return framework_of(run.workload).open_backend(run, noiseless)


def peak_memory_bytes(run: RunContext, backend: Backend) -> int:
    """Gives the largest peak of any rank."""
    return max(run.gather(framework_of(run.workload).peak_memory_bytes(backend)))
