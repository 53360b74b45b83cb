"""Bounds and penalties, against SciPy, scikit-learn and the conditions for a minimum."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import lsq_linear
from sklearn.linear_model import ElasticNet

from jaxgd import minimize, penalties

pytestmark = pytest.mark.usefixtures("unoptimised")


def regression(seed, rows=60, columns=12, decades=0):
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, columns)) + random.normal(size=(rows, 1))
    y = X[:, :4] @ [3, -2, 1, 0.5] + 5 + random.normal(size=rows)
    return X * 10 ** random.uniform(-decades, decades, columns), y


def squares(b, X, y):
    return jnp.mean((X @ b - y) ** 2) / 2


def test_bounded_least_squares_matches_scipy_and_never_leaves_the_bounds(jit):
    outside = []

    @jit
    def solve(X, y, lower, upper):
        def fun(b):
            jax.debug.callback(outside.append, jnp.any((b < lower) | (b > upper)))
            return squares(b, X, y)

        return minimize(fun, np.full(12, 5.0), bounds=(lower, upper))

    for seed in range(8):
        X, y = regression(seed, decades=seed // 2)
        random = np.random.default_rng(seed)
        lower, upper = -random.uniform(0, 1, 12), random.uniform(0, 2, 12)
        lower[0], upper[1] = -np.inf, np.inf
        with jax.enable_x64(True):
            result = jax.device_get(solve(X, y, lower, upper))
        assert result.converged and outside and not any(outside)
        exact = lsq_linear(X, y, (lower, upper), method="bvls", tol=1e-15).x
        assert_allclose(result.params, exact, rtol=1e-7)


def test_bounds_that_hold_fix_or_hide_a_way_down():
    def run(weights, x0, lower, upper):
        def fun(p, w):
            return w @ jnp.array([jnp.sum((p - 3) ** 2), p.sum(), -(p @ p), p[0] * p[1]])

        result = minimize(fun, x0, args=(np.array(weights, float),), bounds=(lower, upper))
        assert result.converged
        return result.params.tolist()

    assert run([1, 0, 0, 0], [0, 0], None, 1) == [1, 1]
    assert run([1, 0, 0, 0], [0, 0], 2, 2) == [2, 2]
    assert run([0, 1, 0, 0], [5, 7], -2, None) == [-2, -2]
    assert run([0, 0, 1, 0], [0, 0], 0, 1) == [1, 1]
    assert run([0, 0, 0, 1], [0, 0], 0, 1) == [0, 0]


def nearest_to_five(bounds, x0):
    return minimize(lambda p: (p[0] - 5) ** 2 + (p[1] - 5) ** 2, x0, bounds=bounds).params


@pytest.mark.parametrize(
    "pairs",
    [((0, 10), (0, 10)), ((0, None), (0, None)), ([-1, 2], [3, 4]), ((6, 9), (0, 1))],
)
@pytest.mark.parametrize("x0", [[1.0, 1.0], (1.0, 1.0)])
def test_scipys_pairs_are_never_taken_for_lows_and_highs(pairs, x0):
    with pytest.raises(ValueError, match="two ways") as caught:
        nearest_to_five(pairs, x0)
    advised = eval(re.findall(r"write bounds=(.*?\)\))", str(caught.value))[0])
    by_scipy = scipy.optimize.minimize(lambda p: np.sum((p - 5) ** 2), x0, bounds=pairs).x
    for bounds in (advised, tuple(np.array(pairs).T)):
        assert_allclose(nearest_to_five(bounds, x0), by_scipy, rtol=1e-6)


def test_lows_and_highs_pass_where_they_cannot_be_meant_as_pairs():
    def run(bounds):
        return nearest_to_five(bounds, [1.0, 1.0])

    assert_allclose(run(((0, 0), (None, 3))), [5, 3])
    assert_allclose(run(((1, 0), (2, 9))), [2, 5])
    assert_allclose(run(((0, 1), (1, 2))), [1, 2])  # the same either way


def with_intercept(X, y, l1, l2):
    penalty = penalties.elastic_net(l1, l2, where={"w": True, "b": False})

    def fun(p):
        return squares(p["w"], X, y - p["b"])

    return minimize(fun, {"w": np.ones(12), "b": 0.0}, penalty=penalty)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("l1", "l2"), [(0.2, 0.0), (0.02, 0.0), (0.1, 0.3), (1e5, 0.0)])
def test_the_elastic_net_matches_scikit_learn_with_exact_zeros(seed, l1, l2):
    X, y = regression(seed, decades=seed // 2)
    result = with_intercept(X, y, l1, l2)
    exact = ElasticNet(l1 + l2, l1_ratio=l1 / (l1 + l2), tol=1e-14, max_iter=10**6).fit(X, y)
    w = result.params["w"]
    assert result.converged
    assert_allclose([*w, result.params["b"]], [*exact.coef_, exact.intercept_], rtol=1e-7)
    assert_array_equal(w == 0, exact.coef_ == 0)
    fit = np.mean((exact.predict(X) - y) ** 2) / 2
    assert_allclose(result.value, fit + l1 * abs(w).sum() + l2 / 2 * w @ w)


def test_a_new_weight_compiles_nothing(compilations):
    X, y = regression(0)
    with_intercept(X, y, 1.0, 0.0)
    with compilations() as seen:
        values = [with_intercept(X, y, l1, l2).value for l1, l2 in [(0.1, 0), (2, 0.5), (5.0, 1)]]
    assert not seen and values[0] < values[1] < values[2]


def test_an_accelerator_backtracks_in_groups(in_groups):
    X, y = regression(0)
    result, evaluations = in_groups(lambda: with_intercept(X, y, 0.2, 0.0), 14)
    assert result.converged and evaluations.max() > 2


def test_a_wide_lasso_with_bounds_matches_scikit_learn():
    X, y = regression(0, rows=50, columns=300)
    result = minimize(
        squares, np.zeros(300), args=(X, y), penalty=penalties.l1(0.3), bounds=(0, None)
    )
    exact = ElasticNet(
        0.3, l1_ratio=1, fit_intercept=False, positive=True, tol=1e-14, max_iter=10**6
    )
    assert result.converged
    assert_allclose(result.params, exact.fit(X, y).coef_, atol=1e-8)


@pytest.mark.parametrize("start", [[0, 0], [3, 0.5], [-9, 9]])
def test_a_numeric_tol_bounds_the_proximal_gradient_in_float32(start):
    def fun(p):
        return jnp.sum((p - jnp.array([3, 0.5])) ** 2) / 2

    result = minimize(fun, jnp.array(start, float), penalty=penalties.l1(1.0), tol=1e-5)
    assert result.converged and result.params[1] == 0
    assert_allclose(result.params[0], 2, atol=1e-5)


@pytest.mark.parametrize("seed", range(4))
def test_the_group_lasso_meets_its_optimality_conditions(seed):
    X, y = regression(seed, decades=seed // 2)
    y = y - y.mean()
    penalty = penalties.group_l1(0.8, np.arange(12) // 3)
    result = minimize(squares, np.zeros(12), args=(X, y), penalty=penalty)
    assert result.converged
    pulls = (X.T @ (y - X @ result.params) / len(y)).reshape(4, 3)
    for b, pull in zip(result.params.reshape(4, 3), pulls, strict=True):
        if b.any():
            assert_allclose(pull, 0.8 * b / np.linalg.norm(b), atol=1e-7)
        else:
            assert np.linalg.norm(pull) <= 0.8


def projected(X, y, start, to_simplex):
    """Least squares over the simplex, or else over what is not negative, in one program."""
    to_simplex = np.full(12, to_simplex)

    def prox(b, _):
        return jnp.where(to_simplex, optax.projections.projection_simplex(b), jnp.maximum(b, 0))

    return minimize(squares, start, args=(X, y), penalty=penalties.custom(lambda _: 0, prox))


@pytest.mark.parametrize("seed", range(4))
def test_a_projection_of_ones_own(seed):
    X, _ = regression(seed)
    y = X @ np.random.default_rng(seed).normal(0.1, 0.2, 12)
    for start in (np.zeros(12), np.linalg.lstsq(X, y)[0]):  # the second is lower, but outside
        result = projected(X, y, start, to_simplex=True)
        b, grad = result.params, X.T @ (X @ result.params - y) / len(y)
        assert result.converged and b.min() == 0
        assert_allclose(b.sum(), 1)
        assert_allclose(grad[b > 0], grad.min(), atol=1e-8)


@pytest.mark.parametrize("unit", [1e-3, 1e-6, 1e-9])
def test_one_step_length_for_all_does_not_hide_a_gradient_in_other_units(unit):
    X, _ = regression(0)
    answer = np.linspace(1, 2, 12) * np.append(unit, np.ones(11))
    X[:, 0] /= unit
    result = projected(X, X @ answer, answer * np.linspace(0.5, 1.5, 12), to_simplex=False)
    assert result.converged
    assert_allclose(result.params, answer, rtol=1e-7)
