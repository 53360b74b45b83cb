import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, Ridge

import jaxgd
from jaxgd import glm
from jaxgd.estimators import GLMRegressor

RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"x": RNG.normal(size=90), "g": RNG.choice([*"abcd"], 90), "h": RNG.choice([*"uvw"], 90)}
)
Y = 5 + X.x + 2 * (X.g == "a") - (X.h == "v") + RNG.normal(size=90)


@pytest.mark.parametrize(("l1", "l2"), [(0.05, 0), (0.02, 0.1), (0, 0.3)])
@pytest.mark.parametrize("intercept", [True, False])
def test_a_penalty_acts_on_every_level(l1, l2, intercept):
    one_hot = pd.get_dummies(X, dtype=float)
    options = {"l1_ratio": l1 / (l1 + l2), "fit_intercept": intercept, "max_iter": 10**5}
    ridge = Ridge(l2 * len(Y), fit_intercept=intercept)
    theirs = (ElasticNet(l1 + l2, tol=1e-13, **options) if l1 else ridge).fit(one_hot, Y)
    model = glm.fit(X, Y, l1=l1, l2=l2, intercept=intercept)
    assert_allclose(model.predict(X), theirs.predict(one_hot), atol=1e-7)
    assert list(model.coef) == ["x", *["g[a]"][intercept:], "g[b]", "g[c]", "g[d]", "h[v]", "h[w]"]
    assert intercept or model.intercept == 0


@pytest.mark.parametrize(("method", "rtol"), [("batch", 1e-9), ("stochastic", 1e-4)])
def test_with_no_intercept_each_level_gets_its_mean(method, rtol):
    model = glm.fit(X[["g"]], Y, intercept=False, method=method)
    assert_allclose(model.slopes, Y.groupby(X.g).mean(), rtol=rtol)
    assert_array_equal(model.effect("g", [*"abcd"]), model.slopes)
    assert glm.fit({"g": ["a", "a"]}, [1, 3], intercept=False).coef == pytest.approx({"g[a]": 2})


def test_only_the_first_factor_takes_the_place_of_the_intercept(tmp_path):
    theirs = smf.ols("y ~ 0 + g + h + x", X.assign(y=Y)).fit()
    estimator = GLMRegressor(intercept=False).fit(X, Y)
    expected = {term.replace("T.", ""): slope for term, slope in theirs.params.items()}
    assert dict(zip(estimator.terms_, estimator.coef_, strict=True)) == pytest.approx(expected)
    estimator.model_.save(tmp_path / "model")
    assert_allclose(jaxgd.load(tmp_path / "model").predict(X), theirs.fittedvalues)


@pytest.mark.parametrize("options", [{}, {"l2": 0.1}, {"l1": 0.02}, {"intercept": False}], ids=str)
def test_a_level_without_weight_changes_no_other_and_is_the_median_one(options):
    kept = X.g != "a"
    model = glm.fit(X, Y, weights=kept, **options)
    assert_allclose(model.predict(X[kept]), glm.fit(X[kept], Y[kept], **options).predict(X[kept]))
    assert model.effect("g", "a") == pytest.approx(np.median(model.effect("g", [*"bcd"])))
