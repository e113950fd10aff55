"""Whether a function's results depend on which rows share a batch, read from its program and not from a sample."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

# Primes, so that an axis whose size is a multiple holds the rows. There are two, in case a model has one as a width.
_ROW_COUNTS = (1009, 1013)


def mixes_rows(function: Callable[[Any], Any], batch: Any) -> bool:
    """Whether a result of `function(batch)` needs a sum or the like over rows, as batch norm does. Nothing is run."""
    return all(_mixes_at(rows, function, batch) for rows in _ROW_COUNTS)


def _mixes_at(rows: int, function: Callable[[Any], Any], batch: Any) -> bool:
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct((rows, *leaf.shape[1:]), leaf.dtype), batch)
    program = jax.make_jaxpr(function)(shapes).jaxpr
    needed, _ = dce_jaxpr(program, [True] * len(program.outvars))
    return _loses_a_row_axis(needed, rows)


def _loses_a_row_axis(program: Jaxpr, rows: int) -> bool:
    def row_axes(variables: Any) -> int:
        shapes = (getattr(variable.aval, "shape", ()) for variable in variables)
        return max((sum(size > 0 and size % rows == 0 for size in shape) for shape in shapes), default=0)

    for equation in program.eqns:
        if any(_loses_a_row_axis(inner, rows) for inner in _programs_in(tuple(equation.params.values()))):
            return True
        if equation.outvars and row_axes(equation.outvars) < row_axes(equation.invars):
            return True
    return False


def _programs_in(value: Any) -> Iterator[Jaxpr]:
    if isinstance(value, ClosedJaxpr):
        yield value.jaxpr
    elif isinstance(value, Jaxpr):
        yield value
    elif isinstance(value, tuple):
        for part in value:
            yield from _programs_in(part)
