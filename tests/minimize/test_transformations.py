"""`minimize` under `jit`, `vmap` and `grad`, against ordinary calls and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxgd import Status, minimize, penalties
from jaxgd._core import hardware

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(30, 4)), RANDOM.normal(size=30)


@pytest.fixture
def float64():
    with jax.enable_x64(True):
        yield


def q(p):
    return (p - 3) ** 2


@pytest.mark.parametrize("tol", [0, 1e-3, None])
def test_each_lane_has_its_own_status_and_history(tol, jit, unoptimised):
    def run(rate, x0):
        return minimize(q, x0, optax.sgd(rate), tol=tol, max_steps=101, record_every=2)

    rates, starts = jnp.array([0.1, 1e-4, 1e3, 0.1]), jnp.array([0, 0, 0, jnp.nan])
    lanes = jit(jax.vmap(run))(rates, starts)
    first = Status.MAX_STEPS if tol == 0 else Status.CONVERGED
    assert_array_equal(lanes.status, [first, Status.MAX_STEPS, Status.DIVERGED, Status.DIVERGED])
    assert lanes.steps[3] == 0 and lanes.params[2] == 0
    assert "not finite" in lanes.message[3]

    alone = run(rates[0], starts[0])
    count = len(alone.history.step)
    assert (lanes.steps[0], lanes.evaluations[0]) == (alone.steps, alone.evaluations)
    assert_array_equal(lanes.history.step[0], np.pad(alone.history.step, (0, 52 - count), "edge"))
    assert_allclose(lanes.history.value[0, :count], alone.history.value, atol=1e-5)
    assert np.all(lanes.history.value[0, count:] == lanes.value[0])


@pytest.mark.parametrize("options", [{"tol": 0}, {"adjoint": "unrolled"}])
def test_unrolled_gradients_reach_the_rate_and_the_start(options, jit, quick_test_only):
    def final(rate, x0):
        return minimize(q, x0, optax.sgd(rate), max_steps=5, **options).params

    by_rate, by_start = jit(jax.grad(final, (0, 1)))(0.1, 1.0)
    assert_allclose([by_rate, by_start], [20 * 0.8**4, 0.8**5], rtol=1e-5)


def test_a_start_and_data_that_are_split_along_an_explicit_axis(jit, unoptimised):
    def run(x0, target):
        return minimize(lambda p: jnp.sum((p - target) ** 2), x0).params

    split = jax.NamedSharding(jax.make_mesh((1,), ("entries",)), jax.P("entries"))
    x0, target = jax.device_put((jnp.zeros(4), jnp.arange(1.0, 5)), split)
    assert_allclose([run(x0, target), jit(run)(x0, target)], [target, target], 1e-5)


def test_the_hypergradient_of_a_ridge_matches_its_closed_form(
    float64, jit, quick_test_only, monkeypatch
):
    monkeypatch.setattr(
        hardware, "CPU", hardware.ACCELERATOR
    )  # where lanes search at their own pace

    def exact(weight):
        b = jnp.linalg.solve(X.T @ X + weight * jnp.eye(4), X.T @ Y)
        return b, jnp.sum((X @ b - Y) ** 2) / 2 + weight * b @ b / 2, b.sum()

    def found(weight):
        def fun(b):
            return jnp.sum((X @ b - Y) ** 2) / 2, b.sum()

        result = minimize(fun, jnp.zeros(4), penalty=penalties.l2(weight), has_aux=True)
        return result.params, result.value, result.aux

    weights = jnp.array([0.1, 30.0])
    ours, theirs = (jit(jax.vmap(jax.jacrev(f)))(weights) for f in (found, exact))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-8), ours, theirs)


def test_the_hypergradient_of_a_bounded_lasso_matches_its_closed_form(
    float64, jit, quick_test_only
):
    y = X @ [2, -1, -0.3, 5] + Y / 10

    def solve(weight, upper):
        def fun(b):
            return jnp.sum((X @ b - y) ** 2) / 2

        b = minimize(fun, jnp.zeros(4), penalty=penalties.l1(weight), bounds=(None, upper)).params
        return b, b

    (by_weight, by_bound), b = jit(jax.jacrev(solve, (0, 1), has_aux=True))(12.0, 4.0)
    assert b[2] == 0 and b[3] == 4
    free = X[:, :2]
    assert_allclose(by_weight, [*-np.linalg.solve(free.T @ free, [1, -1]), 0, 0], atol=1e-10)
    assert_allclose(by_bound, [*-np.linalg.lstsq(free, X[:, 3])[0], 0, 1], atol=1e-10)


def test_a_parameter_between_equal_bounds_follows_them_though_its_gradient_is_zero(jit):
    def solve(target, fixed):
        def fun(p):
            return (p[0] - p[1]) ** 2 + (p[0] - target) ** 2

        bounds = [None, fixed], [None, fixed]
        return minimize(fun, jnp.full(2, 2.0), optax.sgd(0.1), bounds=bounds, tol=1e-5).params

    assert_allclose(jit(jax.jacrev(solve, (0, 1)))(2.0, 2.0), [[0.5, 0], [0.5, 1]], atol=1e-6)


def test_a_large_hypergradient_is_exact_or_nan(float64, jit):
    curvatures = jnp.geomspace(1, 30, 300)

    def total(shift, rate):
        def fun(x):
            return jnp.sum(curvatures * x**2 / 2) + jnp.mean(x) ** 2 - shift * jnp.sum(x)

        return minimize(fun, jnp.zeros(300), optax.sgd(rate), tol=1e-9).params.sum()

    slope = jit(jax.grad(total))
    hessian = np.diag(curvatures) + 2 / 300**2
    assert_allclose(slope(2.0, 0.05), np.linalg.solve(hessian, np.ones(300)).sum(), rtol=1e-9)
    assert np.isnan(slope(2.0, 1e-9))


def test_implicit_derivatives_of_second_order(float64, jit):
    def root(a):
        return minimize(lambda x: jnp.exp(x) - a * x, 0.0, optax.sgd(0.3), tol=1e-12).params

    assert_allclose(jit(jax.hessian(root))(2.0), -1 / 4)


def test_what_cannot_be_transformed_is_refused():
    with pytest.raises(ValueError, match="callback needs the host"):
        jax.jit(lambda x: minimize(q, x, callback=print))(0.0)
    for rule in (None, optax.lbfgs()):
        with pytest.raises(ValueError, match="step by step"):
            jax.grad(lambda x, rule=rule: minimize(q, x, rule, tol=0).value)(0.0)
    with pytest.raises(TypeError, match="max_steps must be a plain integer"):
        jax.jit(lambda n: minimize(q, 0.0, max_steps=n))(5)


@pytest.mark.parametrize("size", [20, 260])
def test_an_ill_conditioned_hypergradient_in_float32_is_right_or_nan(size, jit):
    random = np.random.default_rng(0)
    turn, direction = np.linalg.qr(random.normal(size=(size, size)))[0], random.normal(size=size)

    def minimum(shift, root):
        def fun(x):
            return jnp.sum((root @ (x - shift * jnp.float32(direction))) ** 2)

        return minimize(fun, jnp.zeros(size), max_steps=100_000, record_every=100_000).params

    @jit
    def both_modes(root):
        push = jax.linearize(lambda shift: minimum(shift, root), 2.0)[1]
        return push(1.0), jax.linear_transpose(push, 2.0)(jnp.float32(direction))[0]

    for condition in (1e2, 1e4, 1e6, 1e8):
        root = np.float32(np.geomspace(1, condition**0.5, size)[:, None] * turn)
        forward, reverse = both_modes(root)
        if size > 20 and condition > 1e6 and np.isnan(reverse):
            continue
        assert_allclose(forward, direction, atol=1e-3)
        assert_allclose(reverse, direction @ direction, rtol=1e-4)


def test_a_hypergradient_passes_redundant_parameters_and_a_nan_curvature(jit):
    doses = jnp.array([0, 0.5, 1, 2, 4, 8, 16])

    def top_and_half(top, half):
        def fun(p):
            fitted = (p[0] + p[1]) / (1 + (doses / p[2]) ** 1.5)
            return jnp.sum((fitted - top / (1 + (doses / half) ** 1.5)) ** 2)

        p = minimize(fun, jnp.ones(3)).params
        return p[0] + p[1], p[2]

    assert_allclose(jit(jax.jacrev(top_and_half, (0, 1)))(3.0, 2.0), np.eye(2), atol=1e-4)
