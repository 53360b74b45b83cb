"""Objectives that reverse mode refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

from jaxgd import least_squares, minimize

pytestmark = pytest.mark.usefixtures("unoptimised")


def root(a):
    """Heron's square root, for as many steps as it needs."""

    def far(x):
        return jnp.max(abs(x * x / a - 1)) > 4 * jnp.finfo(x.dtype).eps

    return jax.lax.while_loop(far, lambda x: (x + a / x) / 2, a + 1)


@pytest.mark.parametrize(("size", "rule"), [(2, None), (40, None), (2, optax.sgd(2.0))])
def test_an_objective_with_a_while_loop(size, rule):
    target = np.linspace(1, 2, size)

    def fun(p):
        return jnp.sum((root(p["a"]) - target) ** 2), {"first": root(p["a"][0])}

    result = minimize(fun, {"a": np.ones(size)}, rule, has_aux=True)
    assert result.converged
    assert_allclose([*result.params["a"], result.aux["first"]], [*target**2, 1], 1e-7)


def test_residuals_with_a_while_loop_have_errors_and_implicit_gradients(jit, quick_test_only):
    def fit(y):
        result = least_squares(lambda a: root(a) - y, 1.0)
        return result.params, result.standard_errors

    y = jnp.array([2.0, 3, 4])
    slope, error = jit(jax.grad(fit, has_aux=True))(y)
    assert_allclose(slope, 2, 1e-4)  # the fit is the square of the mean
    assert_allclose(error, 6 / 3**0.5, 1e-4)
