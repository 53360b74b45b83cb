"""Cluster-robust standard errors, against statsmodels and in simulation."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import stats
from statsmodels.miscmodels.ordinal_model import OrderedModel

import jaxgd
from jaxgd import families, glm
from tests.glm.problems import classes, data

GROUPS = np.random.default_rng(0).integers(0, 30, 300)
CLUSTER = {"cov_type": "cluster", "cov_kwds": {"groups": GROUPS}}
WEIGHTS = 1.0 + np.arange(300) % 3
LOG = sm.families.links.Log()


@pytest.mark.parametrize(
    ("name", "ours", "theirs"),
    [
        ("gaussian", "gaussian", sm.families.Gaussian()),
        ("binomial", "binomial", sm.families.Binomial()),
        ("poisson", "poisson", sm.families.Poisson()),
        ("gamma", "gamma", sm.families.Gamma(LOG)),
        ("poisson", "tweedie", sm.families.Tweedie(LOG, 1.5)),
        ("negative_binomial", families.NegativeBinomial(2), sm.families.NegativeBinomial(LOG, 0.5)),
    ],
)
@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.filterwarnings("ignore:cov_type not fully supported")
def test_the_covariance_is_that_of_statsmodels(name, ours, theirs, weights):
    X, y = data(name)
    model = glm.fit(X, y, family=ours, weights=weights, groups=GROUPS)
    start = np.append(model.intercept, model.slopes)
    expected = sm.GLM(y, sm.add_constant(X), theirs, var_weights=weights).fit(start, **CLUSTER)
    assert_allclose(model.covariance, expected.cov_params(), rtol=1e-6)


def test_gaussian_tests_count_the_groups_and_survive_a_file(tmp_path):
    X, y = data()
    glm.fit(X, y, groups=[f"g{x}" for x in GROUPS]).save(tmp_path / "model")
    model, design = jaxgd.load(tmp_path / "model"), sm.add_constant(X)
    expected = sm.OLS(y, design).fit(use_t=True, **CLUSTER)
    assert_allclose(list(model.p_values.values()), expected.pvalues)
    assert_allclose(list(model.coef_intervals().values()), expected.conf_int())
    margin = stats.t.ppf(0.975, 29) * expected.get_prediction(design[:3]).se_mean
    assert_allclose(model.interval(X[:3])[1], model.predict(X[:3]) + margin)
    assert "Cluster-robust standard errors, from 30 groups" in model.summary()
    assert "Model-based standard errors" in glm.fit(X, y).summary()


def test_classes_are_those_of_statsmodels():
    X, y = classes(rows=300)
    ours = glm.fit(X, y, family="multinomial", groups=GROUPS)
    theirs = sm.MNLogit(y, sm.add_constant(X)).fit(disp=False, **CLUSTER)
    errors = [list(own.values()) for own in ours.standard_errors.values()]
    assert_allclose(errors[1:], theirs.bse.T, rtol=1e-6)

    ours, ordered = (
        glm.fit(X, y, family="ordinal", groups=GROUPS),
        OrderedModel(y, X, distr="logit"),
    )
    gaps = np.diff(ours.nuisance)
    start = np.r_[ours.slopes, ours.nuisance[0], np.log(gaps)]
    theirs = ordered.fit(start, "newton", disp=False, **CLUSTER)
    jacobian = np.eye(6)
    jacobian[3:, 3:] = np.tri(3) * np.append(1, gaps)  # its thresholds are sums of exponentials
    assert_allclose(ours.covariance, jacobian @ theirs.cov_params() @ jacobian.T, atol=1e-7)


def test_an_expectile_is_weighted_least_squares_at_its_fit():
    X, y = data()
    model = glm.fit(X, y, family=families.Expectile(0.8), groups=GROUPS)
    weights = np.where(y > model.predict(X), 0.8, 0.2)
    expected = sm.WLS(y, sm.add_constant(X), weights).fit(**CLUSTER)
    assert_allclose(model.covariance, expected.cov_params(), rtol=1e-6)


def test_frequencies_repeat_rows_and_a_weight_of_zero_drops_a_group():
    (X, y), weights = data("poisson"), (np.arange(300) % 3) * (GROUPS > 2)
    model = glm.fit(X, y, family="poisson", weights=weights, frequencies=True, groups=GROUPS)
    rows = np.repeat(np.arange(300), weights)
    expected = glm.fit(X[rows], y[rows], family="poisson", groups=GROUPS[rows])
    assert_allclose(model.covariance, expected.covariance)
    assert "27 groups" in model.summary()


def test_a_large_factor_and_the_stochastic_method_have_them_too():
    rng, level = np.random.default_rng(0), np.arange(1200) % 300
    x, y, groups = rng.normal(size=1200), rng.normal(size=1200), rng.integers(0, 40, 1200)
    model = glm.fit(pd.DataFrame({"x": x, "level": pd.Categorical(level)}), y, groups=groups)
    design = np.column_stack([np.ones(1200), x, np.eye(300)[level, 1:]])
    expected = sm.OLS(y, design).fit(cov_type="cluster", cov_kwds={"groups": groups})
    assert_allclose(list(model.standard_errors.values()), expected.bse)

    X, y = data()
    batch, stochastic = (glm.fit(X, y, groups=GROUPS, method=x) for x in ("batch", "stochastic"))
    assert_allclose(stochastic.covariance, batch.covariance, atol=1e-7)


def test_a_separated_column_leaves_the_others_their_errors():
    X, y = data("binomial")
    rare = 1.0 * ((np.arange(300) < 20) & (y == 1))
    with pytest.warns(glm.SeparationWarning):
        model = glm.fit(np.column_stack([X, rare]), y, family="binomial", groups=GROUPS)
    rest = glm.fit(X[rare == 0], y[rare == 0], family="binomial", groups=GROUPS[rare == 0])
    *errors, unbounded = model.standard_errors.values()
    assert unbounded == np.inf
    assert_allclose(errors, list(rest.standard_errors.values()), rtol=0.005)


def test_one_group_gives_no_errors():
    with pytest.raises(ValueError, match="at least 2 groups"):
        _ = glm.fit(*data(), groups=np.zeros(300)).standard_errors


@pytest.mark.parametrize("family", ["gaussian", "binomial", "poisson", "cox"])
def test_intervals_cover_as_often_as_they_claim(family):
    rng, groups, covered = np.random.default_rng(0), np.repeat(np.arange(200), 5), []
    for _ in range(300):
        x, noise = (3 * rng.normal(size=(2, 200, 1)) + rng.normal(size=(2, 200, 5))).reshape(2, -1)
        f, uniform = 0.1 * x, stats.norm.cdf(noise / 10**0.5)
        y = {
            "gaussian": f + noise,
            "binomial": f > np.log(uniform / (1 - uniform)),
            "poisson": rng.poisson(np.exp(f + noise / 8 + 1.5)),
            "cox": (-np.log(uniform) * np.exp(-f), rng.random(1000) < 0.8),
        }[family]
        model = glm.fit(x[:, None], y, family=family, groups=groups)
        lower, upper = model.coef_intervals()["x0"]
        covered.append(lower < 0.1 < upper)
    assert 0.92 <= np.mean(covered) <= 0.98
