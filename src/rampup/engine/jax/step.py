"""The pure functions that are compiled. They see the global batch, and XLA adds the collectives."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.sharding import NamedSharding

from rampup.engine.jax.mixed_precision import autocast, matmul_precision
from rampup.engine.jax.mixing import mixes_rows
from rampup.engine.jax.optimizers import AtRate
from rampup.errors import InputError
from rampup.recipe import Recipe
from rampup.workload import Workload


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Padded:
    """A global batch, with the filler that makes the ranks' shares equal, which the workload's functions never see.

    Its true size is static, so a function is compiled once for each.
    """

    batch: Any
    rows: int = field(metadata={"static": True})
    by_row: NamedSharding = field(metadata={"static": True})

    def real(self) -> Any:
        """The batch at its true size. XLA shares rows among ranks that do not divide them, if inside `jit`."""
        if self.rows == len(self.batch.mask):
            return self.batch
        (places,) = jnp.nonzero(self.batch.mask, size=self.rows)
        return jax.lax.with_sharding_constraint(jax.tree.map(lambda leaf: leaf[places], self.batch), self.by_row)

    def spread(self, column: Any) -> Any:
        """Values of the real rows, each on the rank and in the place where its row was read."""
        if self.rows != len(self.batch.mask):
            column = column[jnp.cumsum(self.batch.mask) - 1]
        return jax.lax.with_sharding_constraint(column, self.by_row)


class Carried(NamedTuple):
    """From step to step, on the devices."""

    params: Any
    state: Any
    optimizer: Any
    tally: Any  # the loss's total and weight, and the skipped steps, since the host last looked


class Partial(NamedTuple):
    """Of the micro-batches so far."""

    gradients: Any
    total: Any
    weight: Any


class Controls(NamedTuple):
    counters: Any  # the step's number, the micro-batch's, and the seed
    factors: Any  # the rate, and the factor on the loss


def total_and_weight(value: Any, rows: int, what: str) -> tuple[Any, Any]:
    """The sums of one value for each row, or of (totals, weights)."""
    parts = value if isinstance(value, tuple | list) and len(value) == 2 else (value, jnp.ones(rows, bool))
    for part in parts:
        if (shape := getattr(part, "shape", None)) not in ((rows,), (rows, 1)):
            got = f"a {type(part).__name__}" if shape is None else f"shape {shape}"
            raise InputError(
                f"{what} gave {got} for a batch of {rows} rows. Return one value per row, or (totals, weights) each "
                "with one, so that batches can be added up."
            )
    total, weight = (part.sum(dtype=jnp.result_type(float)) for part in parts)
    return total, jax.lax.stop_gradient(weight)


def loss_and_weight(losses: Any, rows: int) -> tuple[Any, Any]:
    """As `total_and_weight`. A scalar is the batch's loss as it stands, and weighs as much as its rows."""
    return total_and_weight(jnp.broadcast_to(losses, rows) if _is_scalar(losses) else losses, rows, "The loss")


def _is_scalar(value: Any) -> bool:
    return getattr(value, "shape", None) == ()


def losses_and_state(value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple) or len(value) != 2:
        raise InputError("The loss must return (losses, state). Without a state of its own, pass on the one it got.")
    return value


@dataclass(frozen=True)
class Stepper:
    workload: Workload
    recipe: Recipe
    optimizer: AtRate
    native: bool

    def require_splittable(self, params: Any, state: Any, batch: Any) -> None:
        """Refuses a loss whose micro-batches would not add up to the whole batch."""

        def loss(batch: Any) -> tuple[Any, Any]:
            return losses_and_state(self.workload.loss(params, state, batch, jax.random.key(0)))

        if _is_scalar(jax.eval_shape(loss, batch)[0]):
            raise InputError(
                "The loss is one number for the batch, so it is not known how micro-batches add up. Return one value "
                "per row, or (totals, weights) each with one, or leave micro_batch_size out."
            )
        if self.recipe.batch_norm != "local" and mixes_rows(loss, batch):
            raise InputError(
                "The loss or its state mixes the rows of a batch, as batch norm does, so micro-batches would train "
                "another model. Leave micro_batch_size out, or set batch_norm=local to use each one's own statistics."
            )

    def accumulate(
        self, params: Any, state: Any, earlier: Partial | None, padded: Padded, controls: Controls
    ) -> tuple[Partial, Any]:
        return self._gradient(params, state, earlier, padded, controls)[:2]

    def finish(
        self, carried: Carried, earlier: Partial | None, padded: Padded, controls: Controls
    ) -> tuple[Carried, Any]:
        """The last micro-batch and the update. Also returns the gradient's norm, if anything needs it."""
        found, state, weighted = self._gradient(carried.params, carried.state, earlier, padded, controls)
        gradients, total, weight = found
        correction = 1 / (controls.factors[1] * jnp.where(weight > 0, weight, 1))
        gradients = jax.tree.map(lambda each: each * correction.astype(each.dtype), gradients)
        norm = optax.tree.norm(gradients)
        if self.recipe.clip_norm:
            gradients = optax.tree.scale(jnp.minimum(1, self.recipe.clip_norm / (norm + 1e-6)), gradients)
        updates, optimizer = self.optimizer(controls.factors[0]).update(gradients, carried.optimizer, carried.params)
        after = optax.apply_updates(carried.params, updates), state, optax.tree.cast_like(optimizer, carried.optimizer)
        tally = jnp.stack([total, weight, 0])
        if weighted or self.recipe.precision == "fp16":
            taken = (weight > 0) & (jnp.isfinite(norm) | (self.recipe.precision != "fp16"))
            after, tally = optax.tree.where(taken, (after, tally), (tuple(carried[:3]), jnp.array([0.0, 0, 1])))
        return Carried(*after, carried.tally + tally), norm

    def _gradient(
        self, params: Any, state: Any, earlier: Partial | None, padded: Padded, controls: Controls
    ) -> tuple[Partial, Any, bool]:
        key_of_step = jax.random.fold_in(jax.random.key(controls.counters[2]), controls.counters[0])
        key = jax.random.fold_in(key_of_step, controls.counters[1])
        batch, weighted = padded.real(), False

        def scaled(params: Any) -> tuple[Any, tuple[Any, Any, Any]]:
            nonlocal weighted
            losses, after = losses_and_state(self.workload.loss(params, state, batch, key))
            weighted = isinstance(losses, tuple | list)
            total, weight = loss_and_weight(losses, padded.rows)
            return total * controls.factors[1], (total, weight, after)

        with matmul_precision(self.recipe.precision, self.native):
            gradients, (total, weight, after) = jax.grad(autocast(scaled, self.recipe.precision), has_aux=True)(params)
        got, returned = (str(jax.tree.structure(each)) for each in (state, after))
        if got != returned:
            raise InputError(f"The loss got the state {got} and returned {returned}. Keep its structure.")
        found = Partial(gradients, total, weight)
        after = jax.tree.map(_in_type_of, state, after)
        return found if earlier is None else jax.tree.map(jnp.add, earlier, found), after, weighted


def _in_type_of(old: Any, new: Any) -> Any:
    if jnp.issubdtype(new.dtype, jnp.floating) and not jnp.issubdtype(old.dtype, jnp.floating):
        raise InputError(f"Part of the state starts as {old.dtype} and becomes a float. Start it as one, such as 0.0.")
    return new if new.dtype == old.dtype else new.astype(old.dtype)
