"""Objectives whose value is good, though JAX's derivative is NaN or a little off."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.integrate
import scipy.optimize
from numpy.testing import assert_allclose

from jaxgd import ConvergenceWarning, Status, least_squares, minimize
from jaxgd._jax import launch, two_programs

pytestmark = pytest.mark.usefixtures("unoptimised")


def logistic(p, x):
    return p[0] / (1 + jnp.exp(-p[2] * (x - p[1])))


def stretched(p, t):
    return p[0] * jnp.exp(-((t / p[1]) ** p[2]))


def onset(p, t):
    return p[0] + jnp.where(t > p[1], p[2] * jnp.sqrt(t - p[1]), 0)


X, T = np.arange(1000.0), np.linspace(0, 10, 30)
CURVES = {
    "overflow": (logistic, X, [([3, 800, 1], [2, 790, 0.1]), ([5, 600, 2], [4, 601, 1.5])]),
    "zero": (stretched, T, [([2, 3, 0.6], [1, 1, 1]), ([7, 1.5, 0.3], [1, 1, 0.5])]),
    "unused branch": (onset, T, [([1, 3.3, 2], [0.5, 3.2, 1])]),
}


@pytest.mark.parametrize("name", CURVES)
def test_a_finite_value_with_a_nan_gradient_is_fitted(name):
    model, x, cases = CURVES[name]
    for truth, start in cases:
        with jax.enable_x64(True):
            y = np.array(model(np.float64(truth), x))
            assert np.isnan(jax.jit(jax.jacrev(model))(np.float64(truth), x)).any()
        for result in (
            least_squares(lambda p, y: model(p, x) - y, np.float64(start), args=(y,)),
            minimize(lambda p, y: jnp.sum((model(p, x) - y) ** 2), np.float64(start), args=(y,)),
        ):
            assert result.converged
            assert_allclose(result.params, truth, 1e-7)


def test_its_standard_errors_are_curve_fits():
    def curve(t, a, k, h):
        return a * np.exp(-((t / k) ** h))

    y = curve(T, 2, 3, 0.6) + 0.02 * np.random.default_rng(0).normal(size=T.size)
    exact, covariance = scipy.optimize.curve_fit(curve, T, y, np.ones(3))
    result = least_squares(lambda p, y: stretched(p, T) - y, np.ones(3), args=(y,))
    assert_allclose(
        [result.params, result.standard_errors], [exact, np.diag(covariance) ** 0.5], 1e-4
    )


def test_a_rule_passes_a_nan_gradient_under_vmap_in_float32(jit):
    def fit(y):
        def loss(p):
            return jnp.mean((stretched(p, T) - y) ** 2)

        return minimize(loss, jnp.ones(3), optax.adam(0.02), tol=0, max_steps=3000).params

    truths = np.float32([[2, 3, 0.6], [1, 2, 0.8]])
    assert_allclose(jit(jax.vmap(fit))(jax.vmap(stretched, (0, None))(truths, T)), truths, 1e-2)


def test_a_gradient_that_is_slightly_off_converges_and_one_far_off_says_why():
    def fun(p, error):
        exact = 5 + (p[0] - 3) ** 2 + 10 * (p[0] * p[1] - 6) ** 2
        return exact + error * jnp.sum(p - jax.lax.stop_gradient(p))

    for start in ([1.0, 1.0], [4.0, 0.5]):
        for error in (1e-6, -1e-5, 1e-4):
            result = minimize(fun, np.array(start), args=(np.float64(error),))
            assert result.converged
            assert_allclose(result.params, [3, 2], abs(error))
    with pytest.warns(ConvergenceWarning, match="solver's tolerance.*tol="):
        result = minimize(fun, np.ones(2), args=(np.float64(0.1),))
    assert result.status == Status.STALLED and "float64" not in result.message


def test_a_fit_through_an_adaptive_solver_converges_unless_the_solver_is_loose(monkeypatch):
    diffrax = pytest.importorskip("diffrax")
    # The Hudson's Bay Company's pelts of hares and lynxes, in thousands, from 1900 to 1920.
    hares = [30, 47.2, 70.2, 77.4, 36.3, 20.6, 18.1, 21.4, 22, 25.4, 27.1]
    hares += [40.3, 57, 76.6, 52.3, 19.5, 11.2, 7.6, 14.6, 16.2, 24.7]
    lynxes = [4, 6.1, 9.8, 35.2, 59.4, 41.7, 19, 13, 8.3, 9.1, 7.4]
    lynxes += [8, 12.3, 19.5, 45.7, 51.1, 29.7, 15.8, 9.7, 10.1, 8.6]
    years, counts = np.arange(21.0), np.c_[hares, lynxes]

    def growth(_, y, p, xp=jnp):
        return y * xp.stack([p[0] - p[1] * y[1], p[3] * y[0] - p[2]])

    def residuals(p, tolerance, throw):
        solution = diffrax.diffeqsolve(
            diffrax.ODETerm(growth),
            diffrax.Tsit5(),
            t0=0.0,
            t1=20.0,
            dt0=0.1,
            y0=p[4:],
            args=p[:4],
            saveat=diffrax.SaveAt(ts=years),
            stepsize_controller=diffrax.PIDController(tolerance, tolerance),
            throw=throw,
        )
        return solution.ys - counts

    def by_scipy(p):
        path = scipy.integrate.odeint(growth, p[4:], years, (p, np), tfirst=True, rtol=1e-11)
        return (path - counts).ravel()

    start = np.array([0.5, 0.025, 0.8, 0.025, 30, 4])
    # The optimality test tries a negative population, at which diffrax raises.
    result = least_squares(residuals, start, args=(np.float64(1e-6), True))
    assert result.converged
    theirs = scipy.optimize.least_squares(by_scipy, start, "3-point", diff_step=1e-4)
    variances = np.diag(np.linalg.inv(theirs.jac.T @ theirs.jac)) * 2 * theirs.cost / (42 - 6)
    assert_allclose([result.params, result.standard_errors], [theirs.x, variances**0.5], 1e-3)
    with monkeypatch.context() as patch:  # a repeat neither compiles nor traces a derivative
        patch.setattr(launch, "lower", None)
        patch.setattr(two_programs, "stage", None)
        assert least_squares(residuals, start, args=(np.float64(1e-8), True)).converged
    with pytest.warns(ConvergenceWarning, match="tolerance.*tol="):
        least_squares(residuals, start, args=(np.float64(1e-3), False))
