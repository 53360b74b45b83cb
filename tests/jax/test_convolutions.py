"""Convolutions inside a loop are given the axes of XLA's fast kernels, and keep their values."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._jax import convolutions


@pytest.mark.parametrize(
    ("order", "images", "kernel", "options"),
    [
        (("NCHW", "OIHW", "NCHW"), (2, 4, 7, 6), (6, 2, 3, 2), {"feature_group_count": 2}),
        (("NWC", "WIO", "CWN"), (2, 9, 3), (3, 3, 4), {"rhs_dilation": (2,)}),
    ],
)
def test_a_mapped_gradient_in_a_loop_is_unchanged_and_in_order(order, images, kernel, options):
    rng = np.random.default_rng(0)
    x, kernels = (np.float32(rng.normal(size=shape)) for shape in (images, (2, *kernel)))

    @jax.checkpoint
    def energy(x, kernel):
        strides = (2, 1)[: x.ndim - 2]
        y = lax.conv_general_dilated(
            x, kernel, strides, "SAME", dimension_numbers=order, precision="highest", **options
        )
        return jnp.sum(jnp.tanh(y / 4))

    def looped(x, kernels):
        gradients = jax.vmap(jax.grad(energy, (0, 1)), (None, 0))
        return lax.map(lambda scale: gradients(scale * x, kernels), jnp.array([1.0, 2.0]))

    closed = jax.make_jaxpr(looped)(x, kernels)
    assert convolutions.has_slow_convolution(closed)
    faster = jax.jit(convolutions.as_fast_function(closed)).lower(x, kernels).compile()
    for found, expected in zip(faster(x, kernels), jax.jit(looped)(x, kernels), strict=True):
        assert_allclose(found, expected, rtol=1e-4, atol=1e-5)
    # XLA expands a grouped kernel's gradient into a convolution of its own.
    if jax.default_backend() == "cpu" and "feature_group_count" not in options:
        labels = set(re.findall(r"dim_labels=([\w>-]+)", faster.as_text()))
        assert labels <= {"b01f_01io->b01f", "b0f_0io->b0f"}


def test_train_reorders_them_and_equals_a_loop_in_python(monkeypatch, on_the_cpu):
    rng = np.random.default_rng(1)
    images, kernel = (np.float32(rng.normal(size=x)) for x in ((4, 2, 5, 5), (3, 2, 2, 2)))

    def loss(kernel, images):
        return jnp.mean(lax.conv(images, kernel, (1, 1), "VALID") ** 2)

    rewritten, rewrite = [], convolutions.as_fast_function
    monkeypatch.setattr(
        convolutions, "as_fast_function", lambda x: rewritten.append(x) or rewrite(x)
    )
    result = jaxgd.train(loss, kernel, images, optax.sgd(0.1), batch_size=4, steps=3)
    for _ in range(3):
        kernel = kernel - 0.1 * jax.jit(jax.grad(loss))(kernel, images)
    assert rewritten
    assert_allclose(result.params, kernel, rtol=1e-4)
