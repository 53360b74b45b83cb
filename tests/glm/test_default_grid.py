"""A cross-validation's own grid holds the best penalty, in any units."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.datasets import load_diabetes
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, PredefinedSplit, cross_val_score

import jaxgd
from jaxgd import families, glm
from jaxgd.estimators import GLMRegressorCV
from jaxgd.glm._solver.newton import NewtonSolver
from tests.glm.problems import data, kkt_violation, reference

RESPONSES = {
    "gaussian": "gaussian",
    "huber": "gaussian",
    families.Expectile(0.8): "gaussian",
    "poisson": "poisson",
    "gamma": "gamma",
    families.Tweedie(1.3): "poisson",
}


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(("seed", "family"), list(enumerate(RESPONSES)), ids=str)
def test_no_cross_validated_choice_depends_on_the_units_of_y(seed, family, l1_ratio):
    X, y = data(RESPONSES[family], rows=60, columns=4 if family == "huber" else 12, seed=seed)
    options = {"family": family, "l1_ratio": l1_ratio, "penalties": 9, "standardize": seed != 3}
    plain = glm.cross_validate(X, y, 3, **options)
    for unit in 10 ** (np.random.default_rng(seed).uniform(2, 9, 2) * [-1, 1]):
        scaled = glm.cross_validate(X, unit * y, 3, **options)
        for rule in ("best", "one_standard_error"):
            found, expected = (getattr(cv, rule).predict(X) for cv in (scaled, plain))
            assert_allclose(found / unit, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("l1_ratio", "unit", "glmnets"), [(0, 1, 2979.136), (0, 1e-4, 2979.136), (0.5, 1000, 2976.925)]
)
def test_the_diabetes_data_reach_cv_glmnets_risk_on_the_same_folds(l1_ratio, unit, glmnets):
    X, y = load_diabetes(return_X_y=True)
    fitted = GLMRegressorCV(l1_ratio=l1_ratio, cv=PredefinedSplit(np.arange(442) % 10)).fit(
        X, unit * y
    )
    assert fitted.cross_validation_.mean_risk.min() / unit**2 == pytest.approx(glmnets, rel=2e-4)


def test_an_elastic_net_has_glmnets_penalties_and_slopes():
    R = reference()
    options = {"weights": R["weights"], "penalty_factor": R["factors"] / R["factors"].mean()}
    X, y, theirs = R["X"], R["y"]["gaussian"], R["net"]["gaussian"]
    path = glm.cross_validate(X, y, 3, l1_ratio=0.4, penalties=6, **options).path
    assert_allclose(path.penalties[:6], theirs["penalties"], rtol=1e-7)
    assert_allclose(path.slopes[:6], theirs["slopes"], atol=1e-6)
    assert_allclose(path.y_scale**2, np.cov(y, aweights=R["weights"], ddof=0))
    assert_allclose([path.at(0.3).l1, path.at(0.3).l2], [0.12, 0.18 / path.y_scale])


@pytest.mark.parametrize("unit", [1e-5, 1, 1e5])
def test_a_ridge_on_raw_columns_finds_scikit_learns_best_risk(unit):
    X, y = data(rows=60, columns=12)
    X = unit * X * np.geomspace(1, 1e4, 12)
    cv = glm.cross_validate(X, y, KFold(3).split(X), l1_ratio=0, standardize=False, penalties=30)
    risks = [
        -cross_val_score(Ridge(alpha, solver="svd"), X, y, cv=3, scoring="neg_mean_squared_error")
        for alpha in unit**2 * np.geomspace(1e-3, 1e11, 29)
    ]
    assert cv.mean_risk.min() < 1.01 * np.mean(risks, axis=1).min()


def nearly_noiseless():
    X, _ = data(rows=60, columns=80)
    return X, X[:, :3] @ [3, -2, 1] + 1e-3 * np.random.default_rng(1).normal(size=60)


def test_the_grid_goes_on_at_its_spacing_while_the_risk_falls():
    X, y = nearly_noiseless()
    cv = glm.cross_validate(X, y, 3, penalties=11)
    penalties = cv.path.penalties
    assert len(penalties) > 11 and cv.mean_risk.min() < 0.01 * cv.mean_risk[10]
    assert_allclose(penalties[1:] / penalties[:-1], 0.01**0.1)
    assert_allclose(cv.risk, glm.cross_validate(X, y, 3, penalties=penalties).risk, rtol=1e-4)
    assert kkt_violation(cv.best, X, y, l1=cv.best_penalty * X.std(axis=0)).max() < 1e-8
    assert glm.cross_validate(X, y, 3, penalties=11, min_ratio=0.01).risk.shape == (3, 11)


@pytest.mark.parametrize("l1_ratio", [0, 0.5, 1])
@pytest.mark.parametrize(("scale", "factor"), [(1e4, 1), (1e7, 1), (1e-6, 1), (1, 1e7)])
def test_the_grid_crosses_the_plateau_between_unevenly_penalised_columns(scale, factor, l1_ratio):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 5))
    y = X[:, 0] + X[:, 1] + 0.1 * rng.normal(size=200)
    options = {"standardize": scale == 1, "penalty_factor": {"x0": factor}, "l1_ratio": l1_ratio}
    cv = glm.cross_validate(X * [scale, 1, 1, 1, 1], y, 3, penalties=13, **options)
    assert cv.mean_risk.min() < 0.013
    assert_allclose(cv.best.slopes[:2], [1 / scale, 1], rtol=0.05)


def test_a_ridge_on_wide_noise_goes_on_upwards():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30, 1)) + 0.1 * rng.normal(size=(30, 3000)), rng.normal(size=30)
    cv = glm.cross_validate(X, y, 3, l1_ratio=0, penalties=5)
    assert cv.best_penalty > 5 * glm.path(X, y, l1_ratio=0, penalties=1).penalties[0]
    assert (np.diff(cv.path.penalties) < 0).all()
    constant = glm.cross_validate(X, y, 3, l1_ratio=0, penalties=[1e12])
    assert cv.mean_risk.min() < 1.001 * constant.mean_risk[0]


def test_ctrl_c_while_it_goes_on_keeps_the_finished_grid(monkeypatch):
    X, y = nearly_noiseless()
    first = glm.cross_validate(X, y, 3, penalties=11, min_ratio=0.01)
    solvers, make = [], NewtonSolver.__init__

    def interrupt(*args):
        solvers.append(make(*args))
        if len(solvers) == 7:
            raise KeyboardInterrupt

    monkeypatch.setattr(NewtonSolver, "__init__", interrupt)
    with pytest.raises(jaxgd.Interrupted) as caught:
        glm.cross_validate(X, y, 3, penalties=11)
    assert_array_equal(caught.value.result.risk, first.risk)
