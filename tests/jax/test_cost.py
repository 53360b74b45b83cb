"""Which steps count as cheap, and so are looped in groups on an accelerator."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jaxgd._core.hardware import ACCELERATOR, CPU
from jaxgd._jax.cost import estimate_seconds, is_cheap

FACTORISATIONS = {
    "eigvalsh": jnp.linalg.eigvalsh,
    "eig": jnp.linalg.eigvals,
    "cholesky": jnp.linalg.cholesky,
    "qr": jnp.linalg.qr,
    "svd": jnp.linalg.svdvals,
    "lu": jnp.linalg.slogdet,
    "solve": lambda a: jnp.linalg.solve(a, a[0]),
}


def traced(fun, *shapes):
    return jax.make_jaxpr(fun)(*(jax.ShapeDtypeStruct(x, jnp.float32) for x in shapes)).jaxpr


@pytest.mark.parametrize("fun", FACTORISATIONS.values(), ids=FACTORISATIONS)
def test_only_a_tiny_factorisation_is_cheap(fun):
    assert is_cheap(traced(fun, (2, 2)), ACCELERATOR)
    assert not is_cheap(traced(fun, (400, 400)), ACCELERATOR)
    assert not is_cheap(traced(fun, (1000, 1000)), CPU)


def test_arithmetic_on_the_same_matrix_is_cheap():
    assert is_cheap(traced(lambda a: jnp.tanh(a @ a[0]) * a, (400, 400)), ACCELERATOR)


@pytest.mark.parametrize("hardware, rows", [(CPU, 10**4), (ACCELERATOR, 10**7)])
def test_a_product_costs_its_arithmetic_however_small_its_result(hardware, rows):
    def gram(a):
        return lax.dot_general(a, a, (((0,), (0,)), ((), ())))

    assert is_cheap(traced(gram, (100, 100)), hardware)
    assert not is_cheap(traced(gram, (rows, 100)), hardware)


def test_a_convolution_costs_as_much_as_the_product_with_its_patches():
    convolution = traced(lambda x, k: lax.conv(x, k, (1, 1), "SAME"), (8, 64, 9, 9), (32, 64, 3, 3))
    product = traced(lax.dot, (8 * 9 * 9, 64 * 3 * 3), (64 * 3 * 3, 32))
    assert estimate_seconds(convolution, CPU) == pytest.approx(estimate_seconds(product, CPU))


def test_a_scan_costs_each_of_its_turns():
    scanned = traced(lambda x: lax.scan(lambda c, _: (lax.sin(c), None), x, length=7), (50,))
    once = estimate_seconds(traced(lax.sin, (50,)), CPU)
    assert estimate_seconds(scanned, CPU) == pytest.approx(7 * once)
