"""What boosting and GLMs alike make of y."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

from jaxgd import boosting, glm

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 1))


def boosted(*data, **options):
    return boosting.fit(*data, steps=2000, **options)


each_fit = pytest.mark.parametrize("fit", [glm.fit, boosted], ids=["glm", "boosting"])


@each_fit
@pytest.mark.parametrize("shares", [(0.2, 0.3), (0.5, 0.5), (0.01, 0.9)])
def test_two_proportions_are_not_two_classes(fit, shares):
    model = fit([[0], [0], [1], [1]], np.repeat(shares, 2), family="binomial")
    assert_allclose(model.predict([[0], [1]]), shares, rtol=1e-6)
    assert model.classes is None


@each_fit
def test_proportions_take_their_trials_as_weights(fit):
    trials = np.arange(200) % 7 + 1
    hits = np.random.default_rng(1).binomial(trials, stats.logistic.cdf(X[:, 0] - 1))
    theirs = sm.GLM(np.c_[hits, trials - hits], sm.add_constant(X), sm.families.Binomial()).fit()
    model = fit(X, hits / trials, family="binomial", weights=trials)
    assert_allclose([model.intercept, *model.slopes], theirs.params, rtol=1e-7)
    if fit is glm.fit:
        assert 2 * trials.sum() * model.result.value == pytest.approx(theirs.deviance)
    with pytest.raises(ValueError, match="two classes, or proportions from 0 to 1"):
        fit(X, 100 * hits / trials, family="binomial")


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
def test_proportions_can_be_resampled():
    y = stats.logistic.cdf(X[:, 0])
    folds = boosting.cross_validate(X, y, 3, sampling="bootstrap", family="binomial")
    assert (folds.risk[:, -1] < folds.risk[:, 0]).all()


def best_shape(log_density, guess):
    def cost(log_shape):
        return -np.sum(log_density(np.exp(log_shape)))

    return np.exp(optimize.minimize_scalar(cost, np.log([guess / 2, guess])).x)


@each_fit
@pytest.mark.parametrize("shape", [169, 1e6])
def test_a_large_gamma_shape_is_estimated(fit, shape):
    y = np.random.default_rng(2).gamma(shape, np.exp(X[:, 0]))
    model = fit(X, y, family="gamma")
    expected = best_shape(lambda k: stats.gamma.logpdf(y, k, scale=model.predict(X) / k), shape)
    assert model.nuisance == pytest.approx(expected, rel=1e-3)
    assert 0.7 < model.nuisance / shape < 1.4


@each_fit
@pytest.mark.parametrize("size", [1000, 1e5])
def test_a_large_negative_binomial_size_is_estimated(fit, size):
    rng = np.random.default_rng(3)
    y = rng.poisson(rng.gamma(size, 3 * np.exp(X[:, 0] / 2)))
    model = fit(X, y, family="negative_binomial")
    mean = model.predict(X)
    expected = best_shape(lambda k: stats.nbinom.logpmf(y, k, k / (k + mean)), size)
    assert model.nuisance == pytest.approx(expected, rel=1e-3)
    assert 0.6 < model.nuisance / size < 1.6


@each_fit
def test_counts_that_vary_less_than_poissons_get_its_fit(fit):
    y = np.round(20 * np.exp(X[:, 0] / 2))
    model = fit(X, y, family="negative_binomial")
    assert model.nuisance == pytest.approx(1e10)
    assert_allclose(model.predict(X), glm.fit(X, y, family="poisson").predict(X), rtol=1e-7)


SERIES = pd.Series(RNG.uniform(1, 2, 200))
EVENT = pd.Series(np.arange(200) % 2)


@pytest.mark.parametrize("fit", [glm.fit, boosting.fit, boosting.cross_validate])
@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"y": (SERIES, EVENT[::-1]), "family": "cox"}, "event in y differs from that of time"),
        ({"y": SERIES, "weights": SERIES[::-1]}, "weights differs from that of y"),
        (
            {"y": X, "weights": SERIES, "offset": SERIES[::-1]},
            "offset differs from that of weights",
        ),
    ],
)
def test_indexes_must_agree_even_if_x_has_none(fit, given, message):
    with pytest.raises(ValueError, match=message):
        fit(X, **given)


@pytest.mark.parametrize("folds", [EVENT, pd.DataFrame({"a": EVENT, "b": 1 - EVENT})])
def test_so_must_that_of_the_folds(folds):
    with pytest.raises(ValueError, match="index of folds differs from that of y"):
        boosting.cross_validate(X, SERIES, folds[::-1])
