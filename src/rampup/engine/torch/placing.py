"""Putting a fresh model on this rank's device: whole, or its slices of it."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor, nn

from rampup.engine.context import RunContext
from rampup.engine.torch import fsdp, slices, sparse
from rampup.engine.torch.building import build_model
from rampup.engine.torch.meta_building import MetaModel, build_on_meta
from rampup.engine.torch.objective import Objective
from rampup.engine.torch.sharded_tables import keep_own_rows, shardable_tables
from rampup.errors import InputError


def build_own_part(run: RunContext, device: torch.device) -> MetaModel:
    build = partial(build_model, run, device)
    if not (run.sharded or (run.recipe.shard_tables and run.world.size > 1)):
        return MetaModel(build(), {})

    def sharded(model: nn.Module) -> Iterable[Tensor]:
        return model.parameters() if run.sharded else [table.weight for table in _tables_to_shard(run, model)]

    return build_on_meta(build, sharded)


def place(
    run: RunContext, objective: Objective, device: torch.device, own_rows: dict[nn.Parameter, Tensor]
) -> list[sparse.Table]:
    """Returns the tables of which this rank now has only its rows."""
    model = objective.model
    tables = _tables_to_shard(run, model)
    for table in tables:
        keep_own_rows(table, device, own_rows)
    if not run.sharded:
        model.to(device)
        run.ranks.copy_from_first(each for each in model.parameters() if not slices.is_slice(each))
    elif all(map(slices.is_slice, sparse.sparse_weights(model))):
        fsdp.shard(objective, device, own_rows)
    else:
        raise InputError(
            "strategy=fsdp cannot shard a row-sparse table that is tied to another layer, has max_norm or is of a "
            "class of your own. Turn sparse off, or use strategy=ddp."
        )
    return tables


def _tables_to_shard(run: RunContext, model: nn.Module) -> list[sparse.Table]:
    """FSDP would gather a table whole and give it a dense gradient, so a row-sparse one is always sharded by rows."""
    if run.world.size == 1:
        return []
    return [table for table in shardable_tables(model) if run.recipe.shard_tables or (run.sharded and table.sparse)]
