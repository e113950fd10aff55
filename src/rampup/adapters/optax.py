"""A recipe as one Optax transformation, for a JAX loop of the user's own."""

from functools import partial
from typing import Any, NamedTuple

from rampup.engine.training.averaging import share_in_average
from rampup.errors import InputError
from rampup.extras import require
from rampup.recipe import Recipe
from rampup.recipe.schedule import Step
from rampup.techniques.registry import optimizer_of


class _State(NamedTuple):
    steps: Any
    inner: Any
    average: Any


def for_optax(params: Any, recipe: Recipe, steps: list[Step]) -> Any:
    """It clips, follows the schedule, and with its last update moves the parameters to their average."""
    jax, optax = require("jax"), require("optax")
    from rampup.engine.jax.optimizers import with_table_rate

    technique = optimizer_of(recipe)
    if technique is None or technique.for_jax is None:
        raise InputError(f"The recipe's optimizer is {recipe.optimizer}, which Optax lacks. Keep your own.")
    at_rate = with_table_rate(partial(technique.for_jax, recipe), recipe, params)
    clipping = optax.clip_by_global_norm(recipe.clip_norm) if recipe.clip_norm else optax.identity()
    rates = jax.numpy.array([*(recipe.peak_lr * step.lr_factor for step in steps), 0])
    shares = jax.numpy.array([*_shares_in_average(recipe, steps), 0])

    def init(params: Any) -> _State:
        return _State(jax.numpy.zeros((), "int32"), at_rate(rates[0]).init(params), params if recipe.average else None)

    def update(gradients: Any, state: _State, params: Any) -> tuple[Any, _State]:
        step = jax.numpy.minimum(state.steps, len(steps))
        clipped, _ = clipping.update(gradients, optax.EmptyState())
        updates, inner = at_rate(rates[step]).update(clipped, state.inner, params)
        average = None
        if recipe.average:
            average = optax.incremental_update(optax.apply_updates(params, updates), state.average, shares[step])
            to_average = jax.tree.map(jax.numpy.subtract, average, params)
            updates = jax.tree.map(partial(jax.numpy.where, step == len(steps) - 1), to_average, updates)
        return updates, _State(state.steps + 1, inner, average)

    return optax.GradientTransformation(init, update)


def _shares_in_average(recipe: Recipe, steps: list[Step]) -> list[float]:
    shares, before = [], 0.0
    for step in steps:
        shares.append(share_in_average(before, step.averaged_at, recipe.average or 1) if step.averaged_at else 0)
        before = step.averaged_at or before
    return shares
