"""What a framework offers beside its back end, for the kinds of run that do more than train."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from rampup.distributed.collectives import Ranks
from rampup.engine.backend import Backend
from rampup.engine.context import RunContext
from rampup.loader.batch import Share
from rampup.recipe.schedule import Step
from rampup.runs.results import Machine, Profile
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
    peak_memory_bytes: Callable[[Any], int]
    infer: Callable[[Any, Share], None]  # the loss's forward pass alone, in the recipe's precision
    profile: Callable[[Any, Iterator[Step], int], Profile]  # Takes about so many steps, and says where their time goes.
    default_predict: Callable[[Any], Callable[..., Any]]  # for a workload that has no `predict`
