"""Neither the units of y nor the order of a factor's levels may matter."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxgd import boosting, families, glm
from jaxgd.boosting import categorical, spline
from jaxgd.estimators import BoostingRegressor, GLMRegressor

SEEDS = pytest.mark.parametrize("seed", range(4))
SMOOTH = {"x": spline(), "z": spline(), "g": categorical(2)}
LEARNERS = pytest.mark.parametrize("learners", [{}, SMOOTH], ids=["x", "f(x)"])
LOG_LINKS = ("poisson", "gamma")


def table(seed, family="gaussian"):
    rng = np.random.default_rng(seed)
    g, h = rng.permutation(np.arange(150) % (3 + seed)), rng.integers(0, 2 + seed % 2, 150)
    X = pd.DataFrame({"x": rng.normal(size=150), "g": pd.Categorical(g), "h": pd.Categorical(h)})
    f = X.x.to_numpy() / 2 + rng.normal(size=9)[g] / 2 + h / 3 + rng.normal(size=150) / 2
    X["z"] = rng.normal(size=150)
    responses = {"binomial": f > 0.3, "cox": (np.exp(-f), np.arange(150) % 4 > 0)}
    return X, np.exp(f) if family in LOG_LINKS else responses.get(family, f)


def reordered(X, seed):
    """Another level comes first in each factor."""
    rng = np.random.default_rng(seed)

    def shuffle(column):
        first, *others = column.cat.categories
        return column.cat.reorder_categories([*rng.permutation(others), first])

    return X.assign(g=shuffle(X.g), h=shuffle(X.h))


def assert_order_is_irrelevant(fit, X, seed, tolerance):
    first, second = (fit(frame).predict(X) for frame in (X, reordered(X, seed)))
    assert_allclose(first, second, rtol=tolerance, atol=tolerance)


@SEEDS
@LEARNERS
@pytest.mark.parametrize(
    "family",
    ["gaussian", *LOG_LINKS, "laplace", "huber", families.Quantile(0.8), families.Expectile(0.2)],
    ids=lambda family: getattr(family, "name", family),
)
def test_boosting_follows_the_units_of_y(family, learners, seed):
    X, y = table(seed, family)
    unit = 10 ** np.random.default_rng(seed).uniform(-8, 8)
    options = {"family": family, "learners": learners, "steps": 100}
    plain, scaled = (boosting.fit(X, c * y, **options) for c in (1, unit))
    assert scaled.selected == plain.selected
    assert_allclose(scaled.predict(X) / unit, plain.predict(X), rtol=0, atol=1e-8)


@SEEDS
@pytest.mark.parametrize("family", ["gaussian", *LOG_LINKS, "huber"])
def test_a_glm_follows_the_units_of_y(family, seed):
    X, y = table(seed, family)
    unit = 10 ** np.random.default_rng(seed).uniform(-8, 8)
    plain, scaled = (glm.fit(X, c * y, family=family) for c in (1, unit))
    assert_allclose(scaled.predict(X) / unit, plain.predict(X), rtol=0, atol=1e-8)


@SEEDS
@LEARNERS
@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "laplace"])
def test_the_order_of_levels_does_not_matter_to_boosting(family, learners, seed):
    X, y = table(seed, family)
    options = {"family": family, "learners": learners, "weights": (X.g != 0) | (seed % 2 == 0)}
    assert_order_is_irrelevant(lambda X: boosting.fit(X, y, steps=100, **options), X, seed, 1e-9)


def test_nor_does_it_decide_between_levels_that_tie():
    X, _ = table(0)
    y = np.array([-1, 0, 1])[X.g.to_numpy()]
    assert_order_is_irrelevant(lambda X: boosting.fit(X, y, steps=1), X, 0, 1e-12)
    assert_order_is_irrelevant(lambda X: boosting.fit(X, -y, steps=3), X, 1, 1e-12)


PENALTIES = pytest.mark.parametrize(
    "penalty", [{}, {"l2": 0.1}, {"l1": 0.02}, {"l1": 0.01, "l2": 0.05}], ids=str
)


@SEEDS
@PENALTIES
@pytest.mark.parametrize(
    ("family", "intercept"),
    [("gaussian", True), ("gaussian", False), ("poisson", False), ("cox", True)],
)
def test_the_order_of_levels_does_not_matter_to_a_glm(family, intercept, penalty, seed):
    X, y = table(seed, family)
    options = {"family": family, "intercept": intercept, "weights": (X.g != 0) | (seed % 2 == 0)}
    assert_order_is_irrelevant(lambda X: glm.fit(X, y, **options, **penalty), X, seed, 1e-6)


@PENALTIES
@pytest.mark.parametrize("intercept", [True, False])
def test_nor_to_a_stochastic_glm(intercept, penalty):
    X, y = table(1)
    options = {"intercept": intercept, "method": "stochastic", **penalty}
    assert_order_is_irrelevant(lambda X: glm.fit(X, y, **options), X, 1, 1e-4)


@pytest.mark.parametrize("estimator", [GLMRegressor(l2=0.1), BoostingRegressor()], ids=repr)
def test_nor_to_the_estimators(estimator):
    X, y = table(2)
    assert_order_is_irrelevant(lambda X: estimator.fit(X, y), X, 2, 1e-9)
