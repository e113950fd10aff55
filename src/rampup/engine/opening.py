"""The framework that a workload needs: its back end, and what it offers for the runs that do more than train."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from rampup.distributed.collectives import Ranks
from rampup.engine import hardware
from rampup.engine.backend import Backend, Traits
from rampup.engine.context import RunContext
from rampup.engine.torch.backend import TorchBackend
from rampup.engine.torch.call_tracing import model_output
from rampup.engine.torch.profiling import profile_steps, trace_steps
from rampup.engine.torch.sanity_check import sanity_check
from rampup.engine.torch.traits import traits_of
from rampup.extras import require
from rampup.loader.batch import Share
from rampup.recipe.schedule import Step
from rampup.runs.results import Machine, Profile, Timeline
from rampup.workload import Workload
from rampup.world import World


@dataclass(frozen=True, kw_only=True)
class Framework:
    """A first argument of type `Any` is a back end that `open_backend` made."""

    open_backend: Callable[[RunContext, bool], Backend]  # True opens it for `check`, without random draws.
    machine: Callable[[], Machine]
    collective_device: Callable[[World], torch.device]  # on which the ranks add up numbers and agree
    # Its own connections, once the ranks have found each other.
    joined: Callable[[World, Ranks], AbstractContextManager[None]] = lambda world, ranks: nullcontext()
    # Tries a few rows apart from the run. Raises `InputError` for a mistake, and returns notes.
    sanity_check: Callable[[RunContext], list[str]] = lambda run: []
    traits: Callable[[Any], Traits]
    peak_memory_bytes: Callable[[Any], int]
    infer: Callable[[Any, Share], None]  # the loss's forward pass alone, in the recipe's precision
    profile: Callable[[Any, Iterator[Step], int], Profile]  # Takes about so many steps, and says where their time goes.
    timeline: Callable[[Any, Iterator[Step], int, Path | None], Timeline]  # Traces so many steps into a file.
    default_predict: Callable[[Any], Callable[..., Any]]  # for a workload that has no `predict`


_TORCH = Framework(
    open_backend=TorchBackend,
    machine=hardware.describe_machine,
    collective_device=hardware.pick_device,
    sanity_check=sanity_check,
    traits=traits_of,
    peak_memory_bytes=lambda backend: hardware.peak_memory_bytes(backend.device),
    infer=TorchBackend.infer,
    profile=profile_steps,
    timeline=trace_steps,
    default_predict=lambda backend: model_output(backend.run, backend.model, backend.device),
)


def framework_of(workload: Workload) -> Framework:
    if not workload.is_jax:
        return _TORCH
    require("optax")
    from rampup.engine.jax import devices, timeline
    from rampup.engine.jax.backend import JaxBackend, refuse_default_predict

    return Framework(
        open_backend=JaxBackend,
        machine=devices.describe_machine,
        collective_device=lambda world: hardware.CPU,
        joined=devices.joined,
        traits=lambda backend: Traits(["compile_cache"]),
        peak_memory_bytes=lambda backend: devices.peak_memory_bytes(),
        infer=JaxBackend.infer,
        profile=JaxBackend.profile,
        timeline=timeline.trace_steps,
        default_predict=lambda backend: refuse_default_predict(),
    )


def open_backend(run: RunContext, noiseless: bool = False) -> Backend:
    return framework_of(run.workload).open_backend(run, noiseless)


def peak_memory_bytes(run: RunContext, backend: Backend) -> int:
    """Gives the largest peak of any rank."""
    return max(run.gather(framework_of(run.workload).peak_memory_bytes(backend)))
