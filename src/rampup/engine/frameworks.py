"""The one place that knows which back end a workload needs."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from rampup.distributed.collectives import Ranks
from rampup.engine import hardware
from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.engine.torch import sanity_check
from rampup.engine.torch.backend import TorchBackend
from rampup.extras import require
from rampup.runs.results import Machine
from rampup.workload import Workload
from rampup.world import World


class Framework(NamedTuple):
    backend: Callable[[RunContext, bool], Backend]
    collective_device: Callable[[World], torch.device]  # on which the ranks add up numbers and agree
    joined: Callable[[World, Ranks], AbstractContextManager[None]]  # its own connections, once the ranks have met
    machine: Callable[[], Machine]


def framework_of(workload: Workload) -> Framework:
    if not workload.is_jax:
        return Framework(TorchBackend, hardware.pick_device, lambda *_: nullcontext(), hardware.describe_machine)
    require("optax")
    from rampup.engine.jax import devices
    from rampup.engine.jax.backend import JaxBackend

    return Framework(JaxBackend, lambda _: hardware.CPU, devices.joined, devices.describe_machine)


def rehearse(run: RunContext) -> list[str]:
    """Tries the workload on a few rows, apart from the run. Raises `InputError` for a mistake, and returns notes."""
    return [] if run.workload.is_jax else sanity_check.rehearse(run)


def open_backend(run: RunContext, noiseless: bool = False) -> Backend:
    return framework_of(run.workload).backend(run, noiseless)
