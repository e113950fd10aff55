"""PyTorch, as the rest of the engine sees it."""

from rampup.engine import hardware
from rampup.engine.framework import Framework
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.call_tracing import model_output
from rampup.engine.torch.profiling import profile_steps
from rampup.engine.torch.sanity_check import sanity_check

TORCH = Framework(
    open_backend=TorchBackend,
    machine=hardware.describe_machine,
    collective_device=hardware.pick_device,
    sanity_check=sanity_check,
    peak_memory_bytes=lambda backend: hardware.peak_memory_bytes(backend.device),
    infer=TorchBackend.infer,
    profile=profile_steps,
    default_predict=lambda backend: model_output(backend.run, backend.model, backend.device),
)
