"""Errors and profile intervals for any likelihood, against closed forms, statsmodels and MINOS."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.scipy.special import gammaln
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import minimize, uncertainty
from jaxgd._minimize.flat import Flat
from jaxgd._minimize.optimality.hessian import LONG_ELEMENTS, gains_by_batching
from jaxgd._minimize.uncertainty.likelihood import Likelihood, scope
from jaxgd._minimize.uncertainty.nearly_quadratic import nearly_quadratic_end
from jaxgd._minimize.uncertainty.profile import Side

pytestmark = pytest.mark.usefixtures("unoptimised")

Z = scipy.stats.norm.ppf(0.975)
ROWS = 60


def poisson(b, X, y):
    return jnp.sum(jnp.exp(X @ b) - y * (X @ b))


def counts(seed=0):
    """Counts by year and by income in dollars, which leave the Hessian nearly singular."""
    random = np.random.default_rng(seed)
    year, income = random.uniform(2015, 2020, ROWS), random.normal(5e4, 1e4, ROWS)
    y = random.poisson(np.exp(0.2 * (year - 2015) + 2e-5 * income)).astype(float)
    return np.c_[np.ones(ROWS), year, income], y


def fitted(nll, x0, **options):
    return uncertainty(nll, minimize(nll, x0, **options), **options)


@pytest.mark.parametrize("seed", range(3))
def test_errors_match_statsmodels_on_columns_in_raw_units(seed):
    sm = pytest.importorskip("statsmodels.api")
    X, y = counts(seed)
    errors = fitted(poisson, np.zeros(3), args=(X, y))
    theirs = sm.GLM(y, X, sm.families.Poisson()).fit(tol=1e-13)
    assert_allclose(errors.standard_errors, theirs.bse, 1e-6)
    assert_allclose(errors.covariance, theirs.cov_params(), 1e-6)
    mean, error = errors.of(lambda b: jnp.exp(X[:5] @ b))
    predicted = theirs.get_prediction(X[:5])
    assert_allclose([mean, error], [predicted.predicted_mean, predicted.se_mean], 1e-6)


def test_a_timestamp_beside_an_intercept_is_still_determined():
    X, y = counts()
    centred = fitted(poisson, np.zeros(3), args=(X - [0, 2015, 0], y))
    far = fitted(
        poisson, centred.params - [1e6 * centred.params[1], 0, 0], args=(X + [0, 1e6 - 2015, 0], y)
    )
    assert_allclose(far.standard_errors[1:], centred.standard_errors[1:], 1e-6)


def test_a_sum_is_determined_where_its_terms_are_not():
    X, y = counts()
    X[:, 1] -= 2015
    X[:, 2] = 1000 * X[:, 1]
    errors = fitted(poisson, np.zeros(3), args=(X, y))
    kept = X[:, :2]
    exact = np.diag(np.linalg.inv(kept.T * np.exp(X @ errors.params) @ kept)) ** 0.5
    assert_allclose(errors.standard_errors, [exact[0], np.inf, np.inf], 1e-6)
    assert_allclose(errors.of(lambda b: b[1] + 1000 * b[2])[1], exact[1], 1e-6)
    lower, upper = errors.intervals()
    assert_array_equal([lower[1:], upper[1:]], [[-np.inf] * 2, [np.inf] * 2])
    assert errors.summary().count("undetermined") == 2


def test_a_product_is_determined_where_its_factors_are_not():
    y = sample(offset=3)
    errors = fitted(lambda p: jnp.sum((y - p[0] * p[1]) ** 2) / 2, np.array([1e3, 1.0]))
    assert_array_equal(errors.standard_errors, np.inf)
    assert_allclose(errors.of(jnp.prod), [y.mean(), 6**-0.5], 1e-7)


def normal(p, y):
    return jnp.sum(jnp.log(p["sd"]) + ((y - p["mean"]) / p["sd"]) ** 2 / 2)


def sample(unit=1.0, offset=0.0):
    return offset + unit * np.random.default_rng(1).normal(size=6)


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-9, 0), (1e7, 0), (0.01, 2459000.5)])
def test_a_normal_samples_intervals_are_the_closed_forms_in_any_units(unit, offset):
    y = sample(unit, offset)
    n, sd = len(y), y.std()
    errors = fitted(normal, {"mean": y[0], "sd": 2 * sd}, args=(y,))
    assert_allclose(list(errors.standard_errors.values()), sd / np.sqrt([n, 2 * n]), 1e-6)
    lower, upper = errors.intervals()
    reach = sd * np.sqrt(np.expm1(Z**2 / n))
    assert_allclose([y.mean() - lower["mean"], upper["mean"] - y.mean()], reach, 1e-6)

    def excess(ratio):
        return n * (np.log(ratio) + (ratio**-2 - 1) / 2) - Z**2 / 2

    ratios = [scipy.optimize.brentq(excess, *ends) for ends in ((0.1, 1), (1, 10))]
    assert_allclose([lower["sd"] / sd, upper["sd"] / sd], ratios, 1e-6)


def test_a_float32_fit_gets_float64_errors_and_profiles_compile_nothing_more(compilations):
    y = sample(1, 1000).astype(np.float32)
    fitted(normal, {"mean": 1000.0, "sd": 1.0}, args=(np.float64(y),)).intervals(0.5)
    fit = minimize(normal, {"mean": jnp.float32(1000), "sd": jnp.float32(1)}, args=(y,))
    with compilations() as seen:
        errors = uncertainty(normal, fit, args=(y,))
        table = errors.summary(level=0.9)
    assert not seen and errors.covariance.dtype == np.float64
    assert_allclose(errors.standard_errors["mean"], np.float64(y).std() / 6**0.5, 1e-9)
    assert table.splitlines()[1].split()[-2:] == ["5%", "95%"]
    name, *numbers = table.splitlines()[3].split()
    lower, upper = errors.intervals(0.9)
    expected = errors.params["sd"], errors.standard_errors["sd"], lower["sd"], upper["sd"]
    assert name == "sd"
    assert_allclose(np.float64(numbers), expected, 1e-3)


def test_a_parameter_on_a_bound_is_marked_and_held_there():
    y = sample(offset=-1)
    bounds = {"mean": 0, "sd": 0.01}, {"mean": None, "sd": 2.0}
    fit = minimize(normal, {"mean": 1.0, "sd": 1.0}, args=(y,), bounds=bounds)
    errors = uncertainty(normal, fit, args=(y,), bounds=bounds)
    assert errors.on_bound == {"mean": True, "sd": False} and "on bound" in errors.summary()
    error = np.sqrt(np.mean(y**2) / 12)
    assert_allclose(list(errors.standard_errors.values()), [np.nan, error], 1e-7)
    assert_allclose(errors.of(lambda p: p["mean"] + 2 * p["sd"])[1], 2 * error, 1e-7)
    lower, upper = errors.intervals()
    assert (lower["mean"], upper["sd"]) == (0, 2)
    rise = 3 * np.log(np.mean((y - upper["mean"]) ** 2) / np.mean(y**2))
    assert_allclose(rise, Z**2 / 2, 1e-6)
    with pytest.raises(ValueError, match=r"not a minimum of nll.*bounds"):
        uncertainty(normal, fit, args=(y,))


def test_what_is_not_a_minimum_is_refused():
    y = sample()
    with pytest.warns(jaxgd.ConvergenceWarning):
        early = minimize(normal, {"mean": 5.0, "sd": 1.0}, args=(y,), max_steps=1)
    with pytest.raises(ValueError, match="not a minimum of nll"):
        uncertainty(normal, early, args=(y,))
    fit = minimize(normal, {"mean": 5.0, "sd": 1.0}, args=(y,))
    with pytest.raises(ValueError, match="curves downwards"):
        uncertainty(lambda p, y: -normal(p, y), fit, args=(y,))
    with pytest.raises(TypeError, match="result must be a Result"):
        uncertainty(normal, fit.params, args=(y,))
    with pytest.raises(ValueError, match="level must be"):
        uncertainty(normal, fit, args=(y,)).intervals(95)
    with pytest.raises(ValueError, match="uncertainty"):
        fit.summary()


COUNTS = np.array([0, 1, 1, 2, 2, 2, 3, 3, 4, 5, 6, 8.0])


def negative_binomial(p, y=COUNTS):
    mean, size = p[0], jnp.exp(p[1])
    terms = gammaln(y + size) - gammaln(size) - size * jnp.log1p(mean / size)
    return -jnp.sum(terms + y * jnp.log(mean / (mean + size)))


def test_intervals_match_minos_and_a_side_with_no_crossing_is_infinite():
    errors = fitted(negative_binomial, np.ones(2))
    # From iminuit 2.33.0's `minos(cl=0.5)`, with strategy 2 and a tolerance of 1e-8.
    minos = [[2.672174, 0.9567517], [3.553268, 2.6106576]]
    assert_allclose(errors.intervals(0.5), minos, 1e-4)
    lower, upper = errors.intervals(0.95)  # these counts could as well be Poisson's
    assert upper[1] == np.inf and np.isfinite([*lower, upper[0]]).all()


def test_a_likelihood_with_no_second_derivative_has_the_same_errors():
    y = sample(0.01, 300)

    @jax.custom_vjp
    def opaque(p):
        return normal(p, y)

    def backward(p, weight):
        def once_more(state):  # a loop of unknown length, which reverse mode cannot pass
            return jax.tree.map(lambda x: weight * x, jax.grad(normal)(p, y)), state[1] + 1

        return (jax.lax.while_loop(lambda state: state[1] < 1, once_more, (p, 0))[0],)

    opaque.defvjp(lambda p: (normal(p, y), p), backward)
    errors = uncertainty(opaque, minimize(normal, {"mean": 300.0, "sd": 0.1}, args=(y,)))
    assert_allclose(list(errors.standard_errors.values()), y.std() / np.sqrt([6, 12]), 1e-5)


def test_a_function_of_a_parameter_on_a_bound_is_not_called_exact():
    def nll(p):
        return jnp.sum((p + 1) ** 2) / 2

    bounds = np.array([0, -np.inf, 3]), np.array([np.inf, np.inf, 3])
    fit = minimize(nll, np.array([1.0, 1.0, 3.0]), bounds=bounds)
    errors = uncertainty(nll, fit, bounds=bounds)
    _, found = errors.of(lambda p: jnp.append(2 * p, p[0] + p[1]))
    assert_allclose(found, [np.nan, 2, 0, 1])
    with pytest.raises(ValueError, match=r"nll must return a scalar.*not the mean"):
        uncertainty(lambda p: p + 1, fit)


def test_a_nearly_quadratic_profile_needs_no_minimisation(monkeypatch):
    y = np.random.default_rng(1).normal(size=200)
    errors = fitted(normal, {"mean": 0.0, "sd": 1.0}, args=(y,))
    monkeypatch.delattr(Likelihood, "lowest_with")
    lower, upper = errors.intervals()
    reach = y.std() * np.sqrt(np.expm1(Z**2 / len(y)))
    assert_allclose([y.mean() - lower["mean"], upper["mean"] - y.mean()], reach, 1e-8)
    ratios = np.array([lower["sd"], upper["sd"]]) / y.std()
    assert_allclose(len(y) * (np.log(ratios) + (ratios**-2 - 1) / 2), Z**2 / 2, 1e-8)


def test_many_nearly_quadratic_profiles_are_those_that_minimising_finds():
    random = np.random.default_rng(0)
    X = random.normal(size=(2000, 20)) / 4
    errors = fitted(poisson, np.zeros(20), args=(X, 1.0 * random.poisson(np.exp(X[:, 0]))))
    with scope():
        for sign in (-1, 1):
            side = errors._likelihood, errors._minimum, 0, sign
            assert_allclose(nearly_quadratic_end(*side, Z), Side(*side).end(Z).value, 1e-8)


def test_a_profile_leaves_a_saddle_that_symmetry_leads_to():
    def nll(p):  # exactly quadratic along p[1] = 0, which is a ridge once |p[0]| passes 1
        return p[0] ** 2 / 2 + jnp.cos(np.pi / 2 * p[0]) * p[1] ** 2 / 2 + p[1] ** 4

    end = scipy.optimize.brentq(
        lambda x: x**2 / 2 - np.cos(np.pi / 2 * x) ** 2 / 16 - 1.5**2 / 2, 1, 2
    )
    errors = fitted(nll, np.array([0.1, 0.0]))
    likelihood, minimum = errors._likelihood, errors._minimum
    with scope():
        assert nearly_quadratic_end(likelihood, minimum, 0, 1, target=0.5) == pytest.approx(0.5)
        assert nearly_quadratic_end(likelihood, minimum, 0, 1, target=1.5) is None
    assert_allclose(errors.intervals(2 * scipy.stats.norm.cdf(1.5) - 1)[1][0], end, 1e-6)


def test_long_data_gives_the_same_errors_with_products_taken_in_turn():
    y = np.random.default_rng(1).normal(size=LONG_ELEMENTS // 2)
    fit = minimize(normal, {"mean": 1.0, "sd": 2.0}, args=(y,))
    errors = uncertainty(normal, fit, args=(y,))
    likelihood = errors._likelihood
    with scope():
        assert fit.converged and not gains_by_batching(Flat(likelihood._problem, likelihood.params))
    exact = y.std() / np.sqrt([len(y), 2 * len(y)])
    assert_allclose(list(errors.standard_errors.values()), exact, 1e-9)
