"""`in_float64` against the same function traced in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import sparse
from numpy.testing import assert_allclose

from jaxgd._jax.widening import in_float64

pytestmark = pytest.mark.filterwarnings("error")

MATRIX = np.float32([[2, 1, 0], [1, 3, 1], [0, 1, 4]])
X = np.float32([0.3, 0.7, 1.1])


def looped(x):
    x = lax.scan(lambda c, row: (jnp.tanh(c) + row @ c / 8, c), x, jnp.asarray(MATRIX, x.dtype))[0]
    x = lax.while_loop(lambda c: c[0] < 3, lambda c: (c[0] + 1, jnp.sin(c[1])), (0, x))[1]
    return lax.cond(x[0] > 0, jnp.exp, jnp.cos, x)


def algebra(x):
    matrix = MATRIX + jnp.diag(x)
    roots = jnp.linalg.eigvalsh(matrix) + jnp.linalg.cholesky(matrix)[2]
    return roots + jnp.linalg.solve(matrix, x) + jnp.fft.irfft(jnp.fft.rfft(x) ** 2, 3)


def indexed(x):
    picked = jnp.sort(x).at[jnp.array([0, 0])].add(x[jnp.argmax(x)])
    return jnp.cumsum(picked) + sparse.BCOO.fromdense(jnp.asarray(MATRIX, x.dtype), nse=7) @ x


def wrapped(x):
    inner = jax.checkpoint(jax.jit(lambda x: jax.nn.softplus(MATRIX @ x) * jax.nn.relu(x)))
    jax.debug.print("", ordered=True)
    return jax.grad(lambda x: jnp.sum(jax.scipy.special.gammaln(inner(x))))(x)


def special(x):
    roots = jnp.einsum("ij,j->i", MATRIX, x) + jnp.interp(x, MATRIX[2], MATRIX[0])
    return roots + jnp.sinc(x) + jax.scipy.special.log_ndtr(x) + jax.scipy.special.xlogy(x, x)


def opaque(x):
    shape = jax.ShapeDtypeStruct((3,), np.float32)
    draws = jax.random.uniform(jax.random.key(0), (3,), np.float32)
    draws += jax.random.gamma(jax.random.key(0), np.float32(2), (3,), np.float32)
    return x**2 * jax.pure_callback(lambda u: np.float32(2) * u, shape, draws)


def slope(function, x):
    """A difference that is all rounding in float32."""
    return (function(x + 2.0**-28) - function(x)) * 2.0**28


@pytest.mark.parametrize("function", [looped, algebra, indexed, wrapped, special, opaque])
def test_every_kind_of_operation_is_widened(function):
    found = jax.jit(lambda x: in_float64(lambda: slope(function, x)))(X)
    with jax.enable_x64(True):
        exact = jax.jit(lambda x: slope(function, x))(np.float64(X))
    assert found.dtype == np.float32
    assert_allclose(found, exact, rtol=1e-4)


def test_it_composes_with_every_transformation():
    def square(x, scale):
        return in_float64(lambda: scale * ((x + 4096.0) ** 2 - 8192 * x - 4096.0**2).sum())

    assert_allclose(square(jnp.asarray(X), 2), 2 * X @ X, rtol=1e-6)
    assert_allclose(jax.jit(jax.vmap(square, (0, None)))(X, 2), 2 * X**2, rtol=1e-6)
    assert_allclose(jax.jit(jax.vmap(jax.grad(square), (None, 0)))(X, X), 2 * np.outer(X, X), 1e-6)
    assert_allclose(jax.jit(jax.hessian(square))(X, 3), 6 * np.eye(3))
    assert_allclose(jax.jit(jax.jacrev(jax.grad(square)))(X, 3), 6 * np.eye(3))
