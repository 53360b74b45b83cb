"""Four runs of plain gradient descent from H. A. Laureano's "Gradient descent: exemplos" (2016)."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import Status


def fit_line(x, y, rate, steps):
    def cost(theta, X, y):
        return jnp.mean((X @ theta - y) ** 2) / 2

    data = np.column_stack([np.ones(len(x)), x]), y
    rule = optax.sgd(rate)
    return jaxgd.minimize(
        cost, [0.0, 0.0], rule, args=data, max_steps=steps, tol=0, record_params=True
    )


def test_a_bowl_stops_at_the_first_small_change():
    result = jaxgd.minimize(
        lambda p: p[0] ** 2 + 2 * p[1] ** 2,
        [-3, 3],
        optax.sgd(0.05),
        stop=jaxgd.stop.value_change(1e-3),
        record_params=True,
    )
    assert (result.status, result.steps) == (Status.STOPPED, 37)
    assert_allclose(result.history.params[36], [-0.0675851986, 0.0009735557], atol=1e-10)
    assert_allclose(result.history.value[36], 0.004569655, atol=1e-9)


def test_a_wavy_surface_does_not_settle():
    def wavy(p):
        x, y = p
        return jnp.sin(x**2 / 2 - y**2 / 4 + 3) * jnp.cos(2 * x + 1 - jnp.exp(y))

    stop = jaxgd.stop.value_change(1e-4)
    with pytest.warns(jaxgd.ConvergenceWarning, match="50 steps"):
        result = jaxgd.minimize(wavy, [-1, 0.5], optax.sgd(0.3), stop=stop, max_steps=50)
    assert result.status == Status.MAX_STEPS
    assert_allclose([*result.params, result.value], [2.269567, 0.074945, 0.161783], atol=1e-6)


def test_a_line_through_five_points():
    x, y = np.arange(1.0, 6), np.array([3.0, 7, 5, 11, 14])
    history = fit_line(x, y, 0.05, 1001).history
    expected = [[0.4067232, 2.542741], [0.2069313, 2.598080], [0.2000994, 2.599972]]
    assert_allclose(history.params[[100, 500, 1000]], expected, atol=1e-6)
    assert_allclose(history.value[1000], 1.24, atol=1e-8)
    assert_allclose(history.value[1000] - history.value[1001], 1.515e-11, rtol=1e-3)

    history = fit_line((x - x.mean()) / x.std(ddof=1), y, 0.05, 500).history
    assert_allclose(history.params[[100, 500]], [[7.952636, 4.041608], [8, 4.110961]], atol=1e-6)


def test_a_line_through_a_thousand_noisy_points():
    random = np.random.default_rng(0)
    x = random.uniform(-5, 5, 1000)
    y = x + 3 + random.normal(size=1000)
    result = fit_line(x, y, 0.01, 1000)
    assert_allclose(result.params, np.polyfit(x, y, 1)[::-1], atol=2e-4)
    assert result.history.params.shape == (1001, 2)
    assert np.all(np.diff(result.history.value) < 0)
