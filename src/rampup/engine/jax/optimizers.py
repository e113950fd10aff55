"""The Optax transformation that a recipe or a workload asks for."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import optax

from rampup.engine.context import RunContext
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.techniques.hidden_matrices import TABLE_NAME
from rampup.techniques.registry import optimizer_of
from rampup.workload import Workload

AtRate = Callable[[Any], optax.GradientTransformation]

# The recipe keys that reach a workload's own optimizer only if its function reads them.
_HYPERPARAMETERS = ("momentum", "betas", "eps", "weight_decay", "trust")


def recipe_as_run(run: RunContext, params: Any) -> Recipe:
    """The run's recipe, with `own` for the workload's optimizer, and without the changes that this one ignores."""
    workload, recipe = run.workload, run.recipe
    if workload.optimizer is None:
        if recipe.optimizer == "own":
            raise InputError("optimizer=own needs Workload(optimizer=...). Give one, or name another such as adam.")
        return recipe
    is_chosen = "optimizer" in run.spec.asked_keys or recipe.optimizer != workload.recipe.optimizer
    if is_chosen and recipe.optimizer != "own":
        return recipe
    recipe = recipe.replace(optimizer="own")
    for key in _HYPERPARAMETERS:
        unchanged = recipe.replace(**{key: getattr(workload.recipe, key)})
        if unchanged == recipe or _program(workload, unchanged, params) != _program(workload, recipe, params):
            continue
        if key in run.spec.settings:
            raise InputError(
                f"The workload's optimizer(params, recipe) ignores {key}={getattr(recipe, key)}. "
                f"Have it read recipe.{key}, or name one of rampup's, as in optimizer=adamw."
            )
        recipe = unchanged
    return recipe


def build_optimizer(workload: Workload, recipe: Recipe, params: Any) -> AtRate:
    """Gives a function of a step's rate, which is no constant of the program. The state has one shape at any rate."""
    return with_table_rate(_chosen(workload, recipe, params), recipe, params)


def with_table_rate(at_rate: AtRate, recipe: Recipe, params: Any) -> AtRate:
    if recipe.table_lr_factor == 1:
        return at_rate
    is_table = jax.tree.map_with_path(lambda path, _: bool(TABLE_NAME.search(jax.tree_util.keystr(path))), params)
    if not any(jax.tree.leaves(is_table)):
        raise InputError("table_lr_factor needs a parameter with `embed` or `table` in its name. Leave it out.")
    return lambda lr: optax.chain(at_rate(lr), optax.masked(optax.scale(recipe.table_lr_factor), lambda _: is_table))


def _chosen(workload: Workload, recipe: Recipe, params: Any) -> AtRate:
    """A workload's own optimizer is built at the prototype's rate, and its updates are scaled."""
    if technique := optimizer_of(recipe):
        if technique.for_jax is None:
            raise InputError(f"The optimizer {recipe.optimizer} exists for PyTorch only. Choose another.")
        return partial(technique.for_jax, recipe)
    own = _own(workload, recipe, params)
    return lambda lr: optax.chain(own, optax.scale(lr / workload.recipe.lr))


def _own(workload: Workload, recipe: Recipe, params: Any) -> optax.GradientTransformation:
    assert workload.optimizer is not None
    declared = workload.recipe
    own = workload.optimizer(params, recipe.replace(optimizer=declared.optimizer, lr=declared.lr, lr_scaling="none"))
    if not isinstance(own, optax.GradientTransformation):
        raise InputError(f"optimizer(params, recipe) gave a {type(own).__name__}. Return an Optax transformation.")
    return own


def _program(workload: Workload, recipe: Recipe, params: Any) -> str:
    """The first update of the workload's optimizer as text, which has its constants. Nothing is computed."""
    own = _own(workload, recipe, params)
    first_update = jax.jit(lambda gradients, params: own.update(gradients, own.init(params), params))
    return first_update.lower(params, params).as_text()


def follows_steps(state: Any) -> bool:
    """Whether the optimizer of this state has an Optax schedule inside."""

    def is_schedule(node: Any) -> bool:
        return isinstance(node, optax.ScaleByScheduleState)

    return any(map(is_schedule, jax.tree.leaves(state, is_leaf=is_schedule)))
