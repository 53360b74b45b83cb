"""Each family and each penalty against an independent answer."""

from fractions import Fraction

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from jax.scipy.special import ndtr
from numpy.testing import assert_allclose
from sklearn import linear_model

from jaxgd import families, glm
from tests.glm.problems import ROW_GRADIENTS, coefficients, data, kkt_violation, response

STATSMODELS = {
    "gaussian": sm.families.Gaussian(),
    "binomial": sm.families.Binomial(),
    "poisson": sm.families.Poisson(),
    "gamma": sm.families.Gamma(sm.families.links.Log()),
}
UNITS = np.array([1, 1e3, 1e-3, 50, 1])


@pytest.mark.parametrize("intercept", [True, False])
@pytest.mark.parametrize("family", STATSMODELS)
def test_weights_and_offset_on_unscaled_columns_match_statsmodels(family, intercept):
    X, y = data(family)
    X, rng = (X + 3) * UNITS, np.random.default_rng(1)
    weights, offset = rng.uniform(0.1, 3, len(y)), 0.3 * rng.normal(size=len(y))
    model = glm.fit(X, y, family=family, intercept=intercept, weights=weights, offset=offset)
    full = sm.add_constant(X) if intercept else X
    theirs = sm.GLM(y, full, STATSMODELS[family], offset=offset, var_weights=weights)
    theirs = theirs.fit(tol=1e-11, tol_criterion="params")
    assert_allclose(coefficients(model)[not intercept :], theirs.params, rtol=1e-8)
    assert_allclose(model.predict(X, offset=offset), theirs.fittedvalues, rtol=1e-7)
    assert_allclose(model.result.value, theirs.deviance / 2 / weights.sum(), rtol=1e-10)
    assert model.result.converged and (intercept or model.intercept == 0)


def test_negative_binomial_estimates_its_size_or_keeps_a_given_one():
    X, y = data("negative_binomial")
    model = glm.fit(X, y, family="negative_binomial")
    theirs = sm.NegativeBinomial(y, sm.add_constant(X))
    theirs = theirs.fit(theirs.fit(disp=False).params, method="newton", tol=1e-12, disp=False)
    assert_allclose([*coefficients(model), 1 / model.nuisance], theirs.params, atol=1e-8)

    fixed = sm.GLM(y, sm.add_constant(X), sm.families.NegativeBinomial(alpha=2)).fit(tol=1e-13)
    model = glm.fit(X, y, family=families.NegativeBinomial(0.5))
    assert_allclose(coefficients(model), fixed.params, atol=1e-7)


def test_cox_with_ties_matches_statsmodels():
    X, f = data()
    rng = np.random.default_rng(2)
    time, event = np.ceil(10 * rng.exponential(np.exp(-f))), rng.random(len(f)) < 0.7
    theirs = sm.PHReg(time, X, event, ties="breslow")
    model = glm.fit(X + 1e6, (time, event), family="cox")
    assert_allclose(model.slopes, theirs.fit().params, atol=1e-8)
    assert_allclose(model.predict(X.mean(0)[None] + 1e6), 1, rtol=1e-7)

    lasso = glm.fit(X, (time, event), family="cox", l1=0.05, intercept=False)
    score, used = theirs.score(lasso.slopes) / len(f), lasso.slopes != 0
    assert_allclose(score[used], 0.05 * np.sign(lasso.slopes[used]), atol=1e-8)
    assert not used.all() and (abs(score[~used]) < 0.05).all() and lasso.intercept == 0


def test_huber_matches_statsmodels_or_follows_the_median_residual():
    X, y = data()
    y[:10] += 1e4
    theirs = sm.RLM(y, sm.add_constant(X), sm.robust.norms.HuberT(1.5))
    theirs = theirs.fit(update_scale=False, start_scale=1.0, conv="coefs", tol=1e-13, maxiter=500)
    assert_allclose(
        coefficients(glm.fit(X, y, family=families.Huber(1.5))), theirs.params, atol=1e-8
    )

    for l1 in (0, 0.02):
        model = glm.fit(X, y, family="huber", l1=l1)
        delta = np.median(abs(y - model.predict(X)))
        assert_allclose(model.nuisance, delta, rtol=1e-9)
        clipped = lambda y, f, delta=delta: np.clip(f - y, -delta, delta)  # noqa: E731
        assert kkt_violation(model, X, y, l1, row_gradient=clipped).max() < 1e-8


def test_an_expectile_is_least_squares_with_its_own_weights():
    X, y = data()
    model = glm.fit(X, y, family=families.Expectile(0.9))
    weights = np.where(y > model.predict(X), 0.9, 0.1)
    assert_allclose(coefficients(model), sm.WLS(y, sm.add_constant(X), weights).fit().params)


def test_a_custom_loss_fits_a_probit_and_sees_what_it_captured():
    X, y = data("binomial")
    stretch = np.ones(1)
    probit = families.Custom(lambda y, f: -jnp.log(ndtr((2 * y - 1) * f * jnp.sum(stretch))))
    theirs = sm.Probit(y, sm.add_constant(X)).fit(tol=1e-12, disp=False).params
    assert_allclose(coefficients(glm.fit(X, y, family=probit)), theirs, atol=1e-8)
    stretch[0] = 2
    assert_allclose(coefficients(glm.fit(X, y, family=probit)), theirs / 2, atol=1e-8)


@pytest.mark.parametrize(("l1", "l2"), [(0, 0.3), (0.1, 0), (0.05, 0.2)])
@pytest.mark.parametrize("intercept", [True, False])
def test_penalised_least_squares_matches_scikit_learn(l1, l2, intercept):
    X, y = data()
    X, weights = (X + 1) * UNITS, np.random.default_rng(1).uniform(0, 3, len(y))
    theirs = linear_model.Ridge(l2 * weights.sum(), fit_intercept=intercept, solver="svd")
    if l1:
        options = {"l1_ratio": l1 / (l1 + l2), "tol": 1e-14, "fit_intercept": intercept}
        theirs = linear_model.ElasticNet(l1 + l2, max_iter=10_000, **options)
    theirs.fit(X, y, sample_weight=weights)
    model = glm.fit(X, y, l1=l1, l2=l2, intercept=intercept, weights=weights)
    assert_allclose(coefficients(model), [theirs.intercept_, *theirs.coef_], rtol=1e-7)
    penalty = l1 * abs(model.slopes).sum() + l2 / 2 * model.slopes @ model.slopes
    risk = np.average((y - model.predict(X)) ** 2, weights=weights) / 2
    assert_allclose(model.result.value, risk + penalty, rtol=1e-12)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(("l1", "l2"), [(0, 0.05), (0.02, 0), (0.01, 0.05)])
def test_penalised_logistic_regression_matches_scikit_learn(l1, l2):
    X, y = data("binomial")
    options = {"solver": "saga", "tol": 1e-12, "max_iter": 10_000, "random_state": 0}
    options |= {"C": 1 / (l1 + l2) / len(y), "l1_ratio": l1 / (l1 + l2)}
    theirs = linear_model.LogisticRegression(**options).fit(X, y)
    model = glm.fit(X, y, family="binomial", l1=l1, l2=l2)
    assert_allclose(coefficients(model), np.append(theirs.intercept_, theirs.coef_), rtol=1e-7)


@pytest.mark.parametrize(
    ("family", "peer"),
    [("poisson", linear_model.PoissonRegressor), ("gamma", linear_model.GammaRegressor)],
)
def test_ridge_with_a_log_link_matches_scikit_learn(family, peer):
    X, y = data(family)
    theirs = peer(alpha=0.2, solver="newton-cholesky", tol=1e-12).fit(X, y)
    ours = coefficients(glm.fit(X, y, family=family, l2=0.2))
    assert_allclose(ours, [theirs.intercept_, *theirs.coef_], atol=1e-9)


@pytest.mark.parametrize("seed", range(40))
def test_any_units_weights_and_penalties_end_at_the_minimum(seed):
    rng = np.random.default_rng(seed)
    family, columns = list(ROW_GRADIENTS)[seed % 4], rng.integers(1, 12)
    plain = rng.standard_t(3, (200, columns)) + rng.choice([0, 5]) * rng.normal(size=(200, 1))
    y = response(family, np.tanh(plain @ rng.normal(size=columns)), rng)
    units = 10.0 ** rng.integers(-5, 6, columns)
    X = (plain + rng.choice([0, 10])) * units
    given = {"l1": rng.choice([0, 1e-4, 0.1]), "l2": rng.choice([0, 1e-6, 1])}
    given |= {"weights": rng.integers(0, 4, 200), "offset": rng.normal(size=200)}
    model = glm.fit(X, y, family=family, **given)
    assert (kkt_violation(model, X, y, **given) < 1e-6 * np.append(1, units)).all()


def exact_least_squares(X, y):
    """Gauss-Jordan elimination on the normal equations, in rational numbers."""
    rows = np.array([[Fraction(x) for x in (1, *row, z)] for row, z in zip(X, y, strict=True)])
    system = rows[:, :-1].T @ rows
    for k in range(len(system)):
        pivot = system[k] / system[k, k]
        system = system - np.outer(system[:, k], pivot)
        system[k] = pivot
    return system[:, -1].astype(float)


@pytest.mark.parametrize(("degree", "rtol"), [(2, 1e-11), (5, 1e-9), (10, 1e-5)])
def test_an_ill_conditioned_polynomial_keeps_its_digits(degree, rtol):
    rng = np.random.default_rng(0)
    x = rng.uniform(3, 9, 80)
    X, y = x[:, None] ** np.arange(1, degree + 1), np.sin(x) + 0.01 * rng.normal(size=80)
    assert_allclose(coefficients(glm.fit(X, y)), exact_least_squares(X, y), rtol=rtol)


@pytest.mark.skipif(np.finfo(np.longdouble).eps > 1e-18, reason="needs extended precision")
def test_coefficients_that_are_small_beside_y_keep_their_digits():
    x = np.arange(21.0)
    X = x[:, None] ** np.arange(1, 6)
    y = 1 + X.sum(axis=1) + 1000 * np.round(9 * np.sin(x * x))
    assert_allclose(coefficients(glm.fit(X, y)), exact_least_squares(X, y), rtol=1e-12)


@pytest.mark.parametrize(("rows", "seed"), [(40, 3), (40, 5), (60, 1)])
def test_a_huber_threshold_that_would_swing_settles_on_the_median_residual(rows, seed):
    X, y = data(rows=rows, columns=12, seed=seed)
    l1 = 0.03 if rows == 40 else 0.08
    model = glm.fit(X, y, family="huber", l1=l1)
    assert_allclose(model.nuisance, np.median(abs(y - model.predict(X))), rtol=1e-9)
    fixed = glm.fit(X, y, family=families.Huber(model.nuisance), l1=l1)
    assert_allclose(model.slopes, fixed.slopes, atol=1e-9)
