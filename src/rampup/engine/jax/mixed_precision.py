"""Mixed precision: matrix products and convolutions in 16 bits, and all else in the types that the user wrote."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun

HALF_TYPES = {"bf16": jnp.bfloat16, "fp16": jnp.float16}

_PRODUCTS = ("dot_general", "conv_general_dilated")


def autocast(function: Callable[..., Any], precision: str) -> Callable[..., Any]:
    """`function`, with the operands of its products rounded to `precision`. No input is cast, so no target is."""
    if precision not in HALF_TYPES:
        return function

    def in_half(*arguments: Any) -> Any:
        program, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
        outputs = jaxpr_as_fun(_rewritten(program, HALF_TYPES[precision]))(*jax.tree.leaves(arguments))
        return jax.tree.unflatten(jax.tree.structure(shapes), outputs)

    return in_half


def matmul_precision(precision: str, native: bool) -> AbstractContextManager[Any]:
    """Sets how float32 is multiplied. fp32 leaves the user's setting alone, unless a benchmark needs true float32."""
    if precision == "fp32" and not native:
        return nullcontext()
    name = "float32" if precision == "fp32" else "tensorfloat32"
    setting: AbstractContextManager[Any] = jax.default_matmul_precision(name)
    return setting


def _rewritten(value: Any, half: Any) -> Any:
    """A program, or a parameter of an equation that may hold programs, as those of `scan` and `cond` do."""
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(_rewritten(value.jaxpr, half), value.consts)
    if isinstance(value, Jaxpr):
        return value.replace(eqns=[_equation_in_half(equation, half) for equation in value.eqns])
    if type(value) is tuple:
        return tuple(_rewritten(part, half) for part in value)
    return value


def _equation_in_half(equation: JaxprEqn, half: Any) -> Any:
    """Its inputs and outputs keep their types, so the program around it stays as it is."""
    operands: list[Any] = [variable.aval for variable in equation.invars]
    if equation.primitive.name not in _PRODUCTS or not all(jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
        return equation.replace(params={name: _rewritten(value, half) for name, value in equation.params.items()})
    result: Any = equation.outvars[0].aval
    settings = equation.params | {"precision": None, "preferred_element_type": None}

    @jax.jit
    def product(left: Any, right: Any) -> Any:
        return equation.primitive.bind(left.astype(half), right.astype(half), **settings).astype(result.dtype)

    (call,) = jax.make_jaxpr(product)(*operands).eqns
    return equation.replace(primitive=call.primitive, params=call.params)
