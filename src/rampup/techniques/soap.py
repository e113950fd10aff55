"""SOAP: Adam in the eigenbasis of each hidden matrix's gradients. Tables, the head and all vectors take AdamW.

Vyas et al. 2024, "SOAP: Improving and Stabilizing Shampoo using Adam". The paper starts from an eigendecomposition of
the first gradient, which rounding decides wherever that has a low rank. Here the basis starts as the identity and
follows by damped power iterations, so that devices do not change the answer. A rotated side of size n costs 2 n^2 more
numbers of state.
"""

from collections.abc import Callable
from typing import Any

from rampup.recipe import Recipe
from rampup.runs.results import Description
from rampup.techniques.adam import as_adamw, shorter_first_beta
from rampup.techniques.hidden_matrices import beside_adamw_in_jax, hidden_in_torch
from rampup.techniques.technique import OptimizerTechnique

_STEPS_BETWEEN_BASES = 10  # the paper's
_RATE_OVER_ADAMS = 2  # A guess from short runs, in which it bears a higher rate.
_DAMPING = 1e-4  # of the mean eigenvalue. A guess at what float32 resolves.
# Rotating a side costs as much as so many more rows in the batch, so a long one is rotated only if it is the shorter.
_MOST_FOR_LONGER, _MOST_FOR_SHORTER = 256, 4096

# Adam's `mean` and `square` in the rotated space, and for each rotated axis its `gram` and its `basis`, as in "gram0".
# The functions below take torch's arrays and JAX's alike, and a matrix may have leading axes.
State = dict[str, Any]


def _first_state(rows: int, columns: int, zeros: Callable[..., Any], identity: Callable[[int], Any]) -> State:
    state = {"mean": zeros(rows, columns), "square": zeros(rows, columns)}
    for axis, (size, other) in enumerate([(rows, columns), (columns, rows)]):
        if size <= (_MOST_FOR_SHORTER if size <= other else _MOST_FOR_LONGER):
            state |= {f"gram{axis}": zeros(size, size), f"basis{axis}": identity(size)}
    return state


def _rotated_axes(state: State) -> list[int]:
    return [axis for axis in (0, 1) if f"basis{axis}" in state]


def _rotated(matrix: Any, basis: Any, axis: int) -> Any:
    return matrix @ basis if axis else basis.mT @ matrix


def _is_basis_due(step: Any) -> Any:
    """At first the basis moves fast, so it is also renewed at each power of two."""
    return (step % _STEPS_BETWEEN_BASES == 0) | ((step < _STEPS_BETWEEN_BASES) & (step & (step - 1) == 0))


def _step(gradient: Any, state: State, step: Any, betas: tuple[float, float], eps: float) -> tuple[Any, State]:
    """Gives the update and the new state."""
    state, rotated = dict(state), gradient
    for axis in _rotated_axes(state):
        gram = gradient.mT @ gradient if axis else gradient @ gradient.mT
        state[f"gram{axis}"] = betas[1] * state[f"gram{axis}"] + gram
        rotated = _rotated(rotated, state[f"basis{axis}"], axis)
    state["mean"] = betas[0] * state["mean"] + (1 - betas[0]) * rotated
    state["square"] = betas[1] * state["square"] + (1 - betas[1]) * rotated**2
    update = state["mean"] / (1 - betas[0] ** step) / ((state["square"] / (1 - betas[1] ** step)) ** 0.5 + eps)
    for axis in _rotated_axes(state):
        update = _rotated(update, state[f"basis{axis}"].mT, axis)
    return update, state


def _with_new_bases(state: State, qr: Callable[[Any], Any]) -> State:
    """Takes one power iteration, and carries Adam's averages over to the new bases."""
    state = dict(state)
    for axis in _rotated_axes(state):
        gram, old = state[f"gram{axis}"], state[f"basis{axis}"]
        mean_eigenvalue = gram.diagonal(0, -2, -1).mean()
        new = qr(gram @ old / (mean_eigenvalue + (mean_eigenvalue == 0)) + _DAMPING * old)[0]
        turn = old.mT @ new
        state["mean"], state["square"] = _rotated(state["mean"], turn, axis), _rotated(state["square"], turn**2, axis)
        state[f"basis{axis}"] = new
    return state


def _for_torch(groups: list[dict[str, Any]], recipe: Recipe) -> Any:
    import torch

    from rampup.techniques.tensorwise import beside_adamw, on_whole

    def of_whole(gradient: torch.Tensor, state: State, group: dict[str, Any]) -> Any:
        """Every rank holds the whole state. Its leading axis keeps a checkpoint from taking it for a weight's slice."""
        matrix = gradient.flatten(1)[None].to(torch.promote_types(gradient.dtype, torch.float32))
        if not state:
            zeros, identity = (
                (lambda *shape: matrix.new_zeros(1, *shape)),
                (lambda size: matrix.new_ones(size).diag()[None]),
            )
            state.update(_first_state(matrix.shape[1], matrix.shape[2], zeros, identity), step=0)
        state["step"] += 1
        update, after = _step(matrix, state, state["step"], group["betas"], group["eps"])
        state.update(_with_new_bases(after, torch.linalg.qr) if _is_basis_due(state["step"]) else after)
        return update.reshape(gradient.shape).to(gradient.dtype)

    def direction(gradient: torch.Tensor, state: State, group: dict[str, Any]) -> torch.Tensor:
        return on_whole(lambda whole: of_whole(whole, state, group), gradient)

    return beside_adamw(direction, "Soap", groups, recipe)


def _for_jax(recipe: Recipe, lr: Any) -> Any:
    import jax
    import jax.numpy as jnp
    import optax

    def as_matrix(leaf: Any) -> Any:
        return leaf.reshape(-1, leaf.shape[-1]).astype(jnp.promote_types(leaf.dtype, jnp.float32))

    def first_state(matrix: Any) -> State:
        rows, columns = matrix.shape
        return _first_state(
            rows, columns, lambda *shape: jnp.zeros(shape, matrix.dtype), lambda size: jnp.eye(size, dtype=matrix.dtype)
        )

    def init(params: Any) -> tuple[Any, list[State]]:
        return jnp.zeros((), jnp.int32), [first_state(as_matrix(leaf)) for leaf in jax.tree.leaves(params)]

    def renewed(states: list[State]) -> list[State]:
        return [_with_new_bases(state, jnp.linalg.qr) for state in states]

    def update(gradients: Any, before: tuple[Any, list[State]], params: Any = None) -> tuple[Any, Any]:
        leaves, tree = jax.tree.flatten(gradients)
        step, updates, states = before[0] + 1, [], []
        for leaf, state in zip(leaves, before[1], strict=True):
            matrix, state = _step(as_matrix(leaf), state, step, recipe.betas, recipe.eps)
            updates.append(matrix.reshape(leaf.shape).astype(leaf.dtype))
            states.append(state)
        return jax.tree.unflatten(tree, updates), (step, jax.lax.cond(_is_basis_due(step), renewed, list, states))

    return beside_adamw_in_jax(optax.GradientTransformation(init, update), recipe, lr)


def _in_place_of_adam(recipe: Recipe, workload: Description) -> Recipe | None:
    adamw = as_adamw(recipe)
    return adamw and adamw.replace(optimizer="soap", lr=_RATE_OVER_ADAMS * adamw.lr)


soap = OptimizerTechnique(
    row_by_row=True,
    title="SOAP",
    order=22,
    for_torch=_for_torch,
    marks=hidden_in_torch,
    for_jax=_for_jax,
    follow_batch=shorter_first_beta,
    start_from=_in_place_of_adam,
    expected_gain=1.3,
)
