"""An objective with much code in its loops is compiled twice, whatever the method does with it."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import least_squares, minimize
from jaxgd._jax import launch, two_programs

STEPS, START = 12, np.array([1.0, 0.8])
Y = 2 * 0.9 ** np.arange(STEPS) + 0.02 * np.random.default_rng(0).normal(size=STEPS)
EXACT, COVARIANCE = scipy.optimize.curve_fit(
    lambda t, a, b: a * b**t, np.arange(STEPS), Y, START, xtol=1e-14, ftol=1e-14
)


@pytest.fixture(autouse=True)
def any_loop_is_costly(monkeypatch, unoptimised):
    monkeypatch.setattr(two_programs, "COSTLY_EQUATIONS", 1)


def residuals(p, y=Y):
    return jax.lax.scan(lambda x, _: (x * p[1], x), p[0], length=STEPS)[1] - y


def squares(p):
    return jnp.sum(residuals(p) ** 2)


def test_a_fit_with_its_errors_and_many_starts_takes_two_programs(monkeypatch, compilations):
    monkeypatch.setattr(launch, "_executables", type(launch._executables)())
    with compilations() as seen:
        fit = least_squares(residuals, START, args=(Y,))
        assert fit.converged
        assert_allclose(fit.params, EXACT, 1e-7)
        assert_allclose(fit.covariance, COVARIANCE, 1e-5)
        options = {"args": (2 * Y,), "bounds": (0.5, 5), "solver": least_squares}
        found = jaxgd.multistart(residuals, START, starts=3, **options)
    assert len(seen) == 2
    assert_allclose(found.best.params, [2, 1] * EXACT, 1e-7)


def test_a_likelihood_and_its_profiles_take_two_programs(monkeypatch, compilations):
    monkeypatch.setattr(launch, "_executables", type(launch._executables)())

    def nll(p):
        return squares(p) / (2 * 0.02**2)

    with compilations() as seen:
        errors = jaxgd.uncertainty(nll, minimize(nll, START))
        lower, upper = errors.intervals(0.1)
    assert len(seen) == 2
    with jax.enable_x64(True):
        exact = np.linalg.inv(jax.jit(jax.hessian(nll))(EXACT))
    assert_allclose(errors.covariance, exact, 1e-6)
    assert_allclose((upper - lower) / 2, 0.1256613 * np.diag(exact) ** 0.5, 1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"rule": optax.lbfgs(), "tol": 1e-8},
        {"rule": optax.sgd(0.0005, 0.9), "tol": 1e-8, "record_every": 7},
        {"penalty": jaxgd.penalties.l1(1e-9)},
        {"constraints": jaxgd.Constraint(jnp.sum, upper=10)},
    ],
    ids=["lbfgs", "momentum", "fista", "constrained"],
)
def test_every_method_takes_its_steps_from_the_host(options):
    result = minimize(lambda p: (squares(p), {"rate": p[1]}), START, has_aux=True, **options)
    assert result.converged and result.history.metrics["rate"][-1] == result.aux["rate"]
    assert_allclose(result.params, EXACT, 1e-6)
    assert set(np.diff(result.history.step[:-1])) == {options.get("record_every", 1)}


def test_a_loop_that_reverse_mode_refuses_in_float32():
    def by_while(p):
        def turn(state):
            k, path = state
            return k + 1, path.at[k].set(path[k - 1] * p[1])

        return jax.lax.while_loop(lambda x: x[0] < STEPS, turn, (1, jnp.full(STEPS, p[0])))[1] - Y

    fit = least_squares(by_while, jnp.array(START, jnp.float32))
    assert fit.converged
    assert_allclose([fit.params, fit.standard_errors], [EXACT, np.diag(COVARIANCE) ** 0.5], 1e-3)


def test_a_rule_of_the_callers_is_traced_for_each_call():
    factor = [1.0]
    scaled = jax.custom_vjp(lambda p: p)
    scaled.defvjp(lambda p: (p, None), lambda _, g: (factor[0] * g,))

    def slope():
        return minimize(lambda p: squares(scaled(p)), START, tol=0, max_steps=0).grad_norm

    first, factor[0] = slope(), 3.0
    assert_allclose(slope(), 3 * first)
