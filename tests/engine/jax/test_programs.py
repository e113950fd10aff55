"""What is read from a traced loss, and written into it."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from rampup.engine.jax.mixed_precision import autocast, matmul_precision
from rampup.engine.jax.mixing import mixes_rows

FINE = 1 + 2**-12  # Neither 16-bit type can tell it from 1.
X = np.full((2, 2), FINE, np.float32)
EYE = np.eye(2, dtype=np.float32)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_column_that_is_both_input_and_target_is_rounded_only_as_an_input(precision):
    errors = autocast(lambda weight, x: x - x @ weight, precision)(EYE, X)
    assert errors.tolist() == [[2**-12] * 2] * 2


@pytest.mark.parametrize(
    "product",
    [
        jax.jit(jnp.matmul),
        jax.checkpoint(jnp.matmul),
        lambda x, weight: jax.lax.scan(lambda hidden, _: (hidden @ weight, None), x, length=2)[0],
        lambda x, weight: jax.lax.cond(x.sum() > 0, jnp.matmul, jnp.add, x, weight),
        lambda x, weight: jax.lax.conv(x[..., None], weight[..., None], [1], "VALID"),
    ],
    ids=["jit", "checkpoint", "scan", "cond", "convolution"],
)
def test_products_run_in_half_precision_wherever_they_are(product):
    total, gradient = jax.value_and_grad(autocast(lambda x: product(x, EYE).sum(), "bf16"))(X)
    assert float(total) == 4
    assert gradient.dtype == np.float32


@pytest.mark.parametrize(("native", "expected"), [(False, "bfloat16"), (True, "float32")])
def test_fp32_keeps_the_users_matmul_precision_outside_benchmarks(native, expected):
    with jax.default_matmul_precision("bfloat16"), matmul_precision("fp32", native):
        assert jax.config.jax_default_matmul_precision == expected


@pytest.mark.parametrize(
    ("function", "mixes"),
    [
        (lambda x: jax.nn.standardize(x, axis=0), True),
        (lambda x: jax.nn.standardize(x.reshape(-1, 2), axis=0), True),
        (lambda x: jax.nn.logsumexp(x @ x.T, axis=1), True),
        (lambda x: (x, 0 * x.mean()), True),
        (lambda x: jax.nn.standardize(x, axis=1), False),
        (lambda x: (x, x.mean())[0], False),
        (lambda x: (x @ jnp.ones((4, 1009))).sum(1), False),
        (lambda x: jax.lax.scan(lambda carried, step: (carried + step, None), x[:, 0], x.T)[0], False),
    ],
    ids=["batch norm", "over tokens", "contrastive", "state", "layer norm", "unused", "prime width", "recurrent"],
)
def test_mixed_rows_are_found_whatever_the_values_are(function, mixes):
    assert mixes_rows(function, np.zeros((1, 4), np.float32)) == mixes
