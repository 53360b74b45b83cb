"""The rate is a share of Newton's step, whatever the family and the units of y."""

import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit
from sklearn.linear_model import QuantileRegressor

from jaxgd import boosting, families

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3)) * [1, 10, 0.1] + [0, 50, -3]
SIGNAL = X[:, 0] / 2 - (X[:, 1] - 50) / 30
Y, POSITIVE = SIGNAL + RNG.normal(size=200), RNG.gamma(5, np.exp(SIGNAL))
COUNTS, WEIGHTS = RNG.poisson(8 * POSITIVE) * 1.0, RNG.uniform(0.5, 2, 200)
GROUPS = np.repeat([[0.0], [1.0]], 3, axis=0)
ENGEL = sm.datasets.engel.load_pandas().data
LOG_COSH = families.Custom(lambda y, f: jnp.logaddexp(y - f, f - y))


def pinball(q):
    slopes = np.array([q, q - 1])  # a captured array is an input, so every q shares the programs
    return families.Custom(lambda y, f: (y - f) * jnp.where(y >= f, *jnp.asarray(slopes)))


@pytest.mark.parametrize("unit", [1, 1e-4, 100])
@pytest.mark.parametrize("rate", [0.1, 0.02])
def test_one_poisson_step_is_the_rates_share_of_newtons(unit, rate):
    y = unit * np.array([180, 200, 220, 380, 400, 420])
    model = boosting.fit(GROUPS, y, family="poisson", steps=1, rate=rate)
    assert model.coef["x0"] == pytest.approx(rate * 2 / 3, rel=1e-12)


# Each row's negative gradient and curvature, given the fit f and the nuisance k.
DERIVATIVES = [
    ("binomial", 1.0 * (Y > 1), lambda y, f, k: (y - expit(f), expit(f) * expit(-f))),
    ("poisson", COUNTS, lambda y, f, k: (y - np.exp(f), np.exp(f))),
    ("gamma", POSITIVE, lambda y, f, k: (y / np.exp(f) - 1, y / np.exp(f))),
    (
        "negative_binomial",
        COUNTS,
        lambda y, f, k: (
            (y - np.exp(f)) / (k + np.exp(f)),
            (y + k) * np.exp(f) / (k + np.exp(f)) ** 2,
        ),
    ),
    ("huber", Y, lambda y, f, k: (np.clip(y - f, -k, k), abs(y - f) < k)),
    (
        families.Expectile(0.9),
        Y,
        lambda y, f, k: ((y - f) * np.where(y >= f, 0.9, 0.1), np.where(y >= f, 0.9, 0.1)),
    ),
    (LOG_COSH, Y, lambda y, f, k: (np.tanh(y - f), np.cosh(y - f) ** -2)),
]


@pytest.mark.parametrize(
    ("family", "y", "derivatives"), DERIVATIVES, ids=lambda x: getattr(x, "name", None)
)
def test_each_step_is_the_gradients_winner_at_newtons_length(family, y, derivatives):
    model = boosting.fit(X, y, family=family, steps=30)
    columns = sm.add_constant(X - X.mean(axis=0))
    for step in range(30):
        f = model.at(step).predict(X, scale="link")
        descent, curvature = derivatives(y, f, model.at(step).nuisance)
        x = columns[:, np.argmax((descent @ columns) ** 2 / np.sum(columns**2, axis=0))]
        expected = f + 0.1 * x * (descent @ x) / (curvature @ x**2)
        assert_allclose(model.at(step + 1).predict(X, scale="link"), expected, atol=1e-10)


def test_a_cox_step_is_newtons_along_the_winner():
    time, event = np.ceil(100 / POSITIVE), np.arange(200) % 10 == 0
    model = boosting.fit(X[:, :1], (time, event), family="cox", steps=1)
    reference, zero = sm.PHReg(time, X[:, :1], event), np.zeros(1)
    assert_allclose(model.slopes, -0.1 * reference.score(zero) / reference.hessian(zero)[0])
    longer = boosting.fit(X, (time, event), family="cox", steps=600)
    assert_allclose(longer.slopes, sm.PHReg(time, X, event).fit().params, rtol=1e-4)


def test_gaussian_steps_are_the_same_by_either_rule():
    for frame, y in ((X, Y), (X.T, Y[:3])):  # with the Gram matrix, and without
        newton, gradient = (boosting.fit(frame, y, step_length=x) for x in ("newton", "gradient"))
        assert_array_equal(newton.slopes, gradient.slopes)


@pytest.mark.parametrize(("log_odds", "slope"), [(-5, 1), (-6, 0.5), (4, -0.8)])
def test_rare_events_reach_their_slope(log_odds, slope):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(20_000, 1))
    y = rng.logistic(size=20_000) < log_odds + slope * x[:, 0]
    estimate = sm.Logit(y, sm.add_constant(x)).fit(disp=False).params[1]
    assert 0.85 < boosting.fit(x, y, family="binomial").coef["x0"] / estimate <= 1


@pytest.mark.parametrize("rate", [1e-4, 1e-7])
def test_small_poisson_rates_reach_their_slope(rate):
    rng = np.random.default_rng(2)
    age, exposure = rng.uniform(20, 80, (200, 1)), rng.uniform(1, 20, 200) / rate
    counts = rng.poisson(exposure * rate * np.exp(0.01 * (age[:, 0] - 50)))
    reference = sm.GLM(counts, sm.add_constant(age), sm.families.Poisson(), exposure=exposure)
    model = boosting.fit(age, counts / exposure, family="poisson", weights=exposure)
    assert 0.85 < model.coef["x0"] / reference.fit().params[1] <= 1


def test_a_rare_group_with_many_events_is_not_overshot():
    group, y, weights = [[0], [0], [1], [1]], [0, 1, 0, 1], [1e6, 100, 5, 5]
    model = boosting.fit(group, y, family="binomial", weights=weights, steps=1)
    assert 0 < model.coef["x0"] < np.log(1e4)


@pytest.mark.parametrize("kind", [families.Quantile, pinball], ids=["own", "custom"])
@pytest.mark.parametrize("q", [0.1, 0.25, 0.5, 0.9])
def test_engels_quantiles(kind, q):
    income, food = ENGEL[["income"]], ENGEL["foodexp"]
    slope = QuantileRegressor(quantile=q, alpha=0).fit(income, food).coef_[0]
    model = boosting.fit(income, food, family=kind(q), steps=2000)
    assert model.at(100).coef["income"] > 0.8 * slope
    assert model.coef["income"] == pytest.approx(slope, rel=0.002)


@pytest.mark.parametrize("kind", [families.Quantile, families.Expectile, families.Huber])
def test_another_setting_compiles_nothing(kind, compilations):
    first = boosting.fit(X, Y, family=kind(0.9))
    with compilations() as seen:
        second = boosting.fit(X, Y, family=kind(0.8))
    assert not seen and first.risk[-1] != second.risk[-1]


@pytest.mark.parametrize(
    "family", ["laplace", pinball(0.5), families.Huber(1e-3)], ids=["laplace", "custom", "huber"]
)
def test_rows_on_the_kink_do_not_hold_back_a_small_group(family):
    group = np.arange(200) < 9
    y = group * (10 + Y)
    model = boosting.fit(np.column_stack([group, X[:, 0]]), y, family=family, steps=200)
    assert_allclose([model.intercept, *model.slopes], [0, np.median(y[group]), 0], atol=0.3)


@pytest.mark.parametrize("family", [families.Huber(1), LOG_COSH], ids=["huber", "custom"])
def test_a_loss_that_is_straight_at_this_scale_still_reaches_the_fit(family):
    median = sm.QuantReg(Y, sm.add_constant(X)).fit().resid
    model = boosting.fit(X, 1e5 * Y, family=family, steps=200)
    assert np.mean(abs(Y - model.predict(X) / 1e5)) < 1.002 * np.mean(abs(median))


@pytest.mark.parametrize("family", ["binomial", "poisson", "cox"])
def test_a_long_path_on_separated_rows_stays_finite_and_falls(family):
    y = (-X[:, 0], np.ones(200)) if family == "cox" else X[:, 0] > 0
    frame = np.column_stack([X, X[:, 0] > 0])
    model = boosting.fit(frame, y, family=family, steps=2000, rate=1)
    assert np.isfinite(model.slopes).all()
    assert np.diff(model.risk).max() < 1e-12


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
@pytest.mark.parametrize("unit", [1e-4, 100])
def test_folds_and_halves_choose_alike_in_any_units(unit):
    def choices(y):
        best = boosting.cross_validate(X, y, 3, family="poisson").best_steps
        return best, boosting.stability(X, y, q=2, pairs=3, family="poisson").frequency

    assert choices(unit * COUNTS) == choices(COUNTS)


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
@pytest.mark.parametrize("family", ["gamma", "negative_binomial"])
def test_approximate_df_counts_the_rate_and_not_the_length(family):
    y = 1 + COUNTS
    df = boosting.aic(boosting.fit(X, y, family=family, steps=1500), X, y).df
    assert_allclose(df[[0, -1]], [0.1, 4], rtol=1e-3)
