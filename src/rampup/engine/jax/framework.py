"""JAX, as the rest of the engine sees it."""

from rampup.engine import hardware
from rampup.engine.framework import Framework
from rampup.engine.jax import devices
from rampup.engine.jax.backend import JaxBackend, refuse_default_predict

JAX = Framework(
    open_backend=JaxBackend,
    machine=devices.describe_machine,
    collective_device=lambda world: hardware.CPU,
    joined=devices.joined,
    peak_memory_bytes=lambda backend: devices.peak_memory_bytes(),
    infer=JaxBackend.infer,
    profile=JaxBackend.profile,
    default_predict=lambda backend: refuse_default_predict(),
)
