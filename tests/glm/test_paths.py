"""Paths and cross-validation, against glmnet and against single fits."""

import copy
import os
import pickle
import signal

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import ElasticNet, LogisticRegression
from sklearn.model_selection import TimeSeriesSplit

import jaxgd
from jaxgd import families, glm
from jaxgd.families._curvature import Diagonal
from jaxgd.glm._solver.newton import NewtonSolver
from tests.glm.problems import classes, coefficients, data, kkt_violation, reference

R = reference()
each_family = pytest.mark.parametrize("family", R["y"])


def assert_matches(path, theirs):
    slopes = theirs["slopes"]
    assert_allclose(path.slopes, slopes.swapaxes(0, 1) if slopes.ndim > 2 else slopes, atol=1e-6)
    if theirs["intercepts"] is not None:
        assert_allclose(path.intercepts, theirs["intercepts"].T, atol=1e-6)


@each_family
@pytest.mark.parametrize(
    ("case", "X", "min_ratio"), [("lasso", "X", None), ("wide_lasso", "wide", 0.1)]
)
def test_a_lasso_path_is_glmnets(family, case, X, min_ratio):
    path = glm.path(R[X], R["y"][family], family=family, penalties=6, min_ratio=min_ratio)
    assert_allclose(path.penalties, R[case][family]["penalties"], rtol=1e-7)
    assert_matches(path, R[case][family])
    assert not path.slopes[0].any() and all(model.result.converged for model in path.models)


@each_family
def test_so_is_an_elastic_net_with_weights_and_factors_by_the_documented_mapping(family):
    y, weights, theirs = R["y"][family], R["weights"], R["net"][family]
    spread = np.cov(y, aweights=weights, ddof=0) ** 0.5 if family == "gaussian" else 1
    total = 0.4 + 0.6 / spread
    options = {"penalty_factor": R["factors"] / R["factors"].mean(), "l1_ratio": 0.4 / total}
    path = glm.path(R["X"], y, family=family, weights=weights, penalties=6, **options)
    assert_allclose(path.penalties, theirs["penalties"] * total, rtol=1e-7)
    assert_matches(path, theirs)


@pytest.mark.parametrize("family", R["raw"])
def test_so_is_one_with_an_offset_and_no_intercept_or_standardising(family):
    options = {"standardize": False, "intercept": False, "offset": R["offset"]}
    theirs = R["raw"][family]
    path = glm.path(R["X"], R["y"][family], family=family, penalties=theirs["penalties"], **options)
    assert_matches(path, theirs)


@pytest.mark.parametrize("family", R["ridge"])
def test_so_is_a_ridge(family):
    path = glm.path(R["X"], R["y"][family], family=family, l1_ratio=0, penalties=[0.01, 1, 0.1])
    assert_matches(path, R["ridge"][family])


@pytest.mark.parametrize("count", R["even"])
def test_so_is_a_lasso_whose_even_number_of_classes_leaves_a_choice(count):
    theirs = R["even"][count]
    assert_matches(glm.path(R["X"], theirs["y"], family="multinomial", penalties=6), theirs)


def test_so_is_a_stratified_cox_path_with_efrons_ties():
    options = {"family": families.Cox("efron"), "strata": R["strata"]}
    assert_matches(
        glm.path(R["X"], R["y"]["cox"], penalties=R["efron"]["penalties"], **options), R["efron"]
    )


@each_family
def test_cross_validation_is_glmnets(family):
    y, weights, theirs = R["y"][family], R["weights"], R["folded"][family]
    if family == "cox":  # with ties or weights, glmnet's deviance differs by a constant
        y, weights = (y[:, 0] + np.arange(1, 61) / 100, y[:, 1]), None
    cv = glm.cross_validate(
        R["X"], y, R["folds"], family=family, weights=weights, penalties=0.5 ** np.arange(1, 9)
    )
    assert_allclose([cv.mean_risk, cv.risk_error], [theirs["mean"], theirs["error"]], rtol=1e-6)
    assert (cv.best.l1, cv.one_standard_error.l1) == (theirs["best"], theirs["one"])
    assert cv.risk.shape == (4, 8) and cv.best is cv.path.at(cv.best_penalty)
    assert f"{theirs['one']:.4g}" in repr(cv)


@pytest.mark.parametrize(
    "family", ["gamma", "negative_binomial", "ordinal", "huber", families.Tweedie(1.5)], ids=str
)
def test_each_fit_of_a_path_is_the_single_fit(family):
    X, y = data("gamma" if family == "gamma" else "negative_binomial")
    X = pd.DataFrame(X * [1, 100, 0.01, 1, 1]).assign(g=np.array([*"abc"])[np.arange(300) % 3])
    y = np.minimum(y, 3) if family == "ordinal" else y
    options = {"family": family, "penalty_factor": {"g": 0.1, 4: 0}}
    cv = glm.cross_validate(X, y, 2, l1_ratio=0.7, penalties=4, min_ratio=0.01, **options)
    for penalty, model in zip(cv.path.penalties, cv.path.models, strict=True):
        single = glm.fit(X, y, l1=0.7 * penalty, l2=0.3 * penalty, standardize=True, **options)
        assert_allclose(model.predict(X), single.predict(X), rtol=1e-7, atol=1e-8)
        assert_allclose(
            [model.deviance, model.result.value], [single.deviance, single.result.value]
        )
    assert cv.mean_risk[0] > cv.mean_risk[2]


def test_a_penalty_between_two_is_fitted_and_a_copy_holds_no_rows():
    X, y = data("binomial")
    path = glm.path(X, y, family="binomial", penalties=[0.1, 0.001, 0])
    assert kkt_violation(path.at(0.02), X, y, l1=0.02 * X.std(axis=0)).max() < 1e-9
    assert path.at(0).standard_errors == glm.fit(X, y, family="binomial").standard_errors
    assert X[0].tobytes() not in pickle.dumps(path)
    with pytest.raises(ValueError, match=r"a copy of a path holds no rows.*penalties\[1\]"):
        copy.copy(path).at(0.02)
    X *= 2
    with pytest.raises(ValueError, match="X has changed"):
        path.at(0.02)


@pytest.mark.parametrize("change", [np.flipud, lambda x: x + 1, lambda x: x * (x < x.max())])
def test_a_change_is_noticed_in_a_column_that_no_fit_uses(change):
    X, y = data("gaussian")
    path = glm.path(X, y, penalties=[100, 10])
    assert not path.slopes.any() and path.at(0.01).slopes.any()
    X[:, 1] = change(X[:, 1])
    with pytest.raises(ValueError, match="X has changed"):
        path.at(0.01)


def test_standardising_makes_units_and_offsets_irrelevant():
    X, y = data("poisson")
    units = np.array([1e-8, 1e8, 1, 1, 1])
    plain, moved = (glm.path(x, y, family="poisson", penalties=5) for x in (X, (X + 1e6) * units))
    assert_allclose(moved.slopes * units, plain.slopes, atol=1e-8)
    assert_allclose(moved.spreads, X.std(axis=0) * units)


def test_columns_that_are_spared_may_be_collinear_or_separate():
    X, y = data("binomial")
    frame = pd.DataFrame(X).assign(twin=2 * X[:, 0], rare=(np.arange(300) < 20) * y)
    with pytest.warns(glm.CollinearityWarning, match="'twin' is a linear combination of '0'"):
        path = glm.path(frame, y, family="binomial", penalties=3, penalty_factor={0: 0, "twin": 0})
    assert path.slopes[:, 0].all() and not path.slopes[:, 5].any()
    with pytest.warns(glm.SeparationWarning, match="separated by 'rare'") as caught:
        path = glm.path(frame, y, family="binomial", penalties=3, penalty_factor={"rare": 0})
    assert caught[0].filename == __file__ and "3 NOT CONVERGED" in repr(path)


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_tall_path_keeps_its_hessian_and_its_accuracy(family, monkeypatch):
    X, y = data(family, rows=25_000, columns=45)
    hessians, gram = [], Diagonal.gram
    monkeypatch.setattr(Diagonal, "gram", lambda *args: hessians.append(1) or gram(*args))
    path = glm.path(X, y, family=family, penalties=30, standardize=False)
    assert max(kkt_violation(x, X, y, l1=x.l1).max() for x in path.models) < 1e-7
    assert 0 < len(hessians) <= (1 if family == "gaussian" else 20)


@pytest.mark.parametrize("l1_ratio", [0, 0.02, 1])
def test_a_wide_path_ends_at_its_minima(l1_ratio):
    X, y = data("binomial", rows=30, columns=1500)
    X = X * np.geomspace(0.01, 100, 1500)
    path = glm.path(X, y, family="binomial", l1_ratio=l1_ratio, penalties=8, min_ratio=1e-5)
    for model, units in ((x, X.std(axis=0)) for x in path.models):
        violation = kkt_violation(model, X, y, model.l1 * units, model.l2 * units**2)
        assert (violation < 1e-8 * np.append(1, units)).all()
    assert (path.sizes[-1] < 30) == (l1_ratio == 1)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_wide_fits_match_scikit_learn_with_one_huge_column_or_several_classes():
    X, y = data(rows=20, columns=600)
    theirs = ElasticNet(0.1, l1_ratio=0.05, tol=1e-12, max_iter=10**5).fit(X, y)
    ours = glm.fit(X, y, l1=0.005, l2=0.095)
    assert_allclose(coefficients(ours), [theirs.intercept_, *theirs.coef_], atol=1e-8)
    huge, spared = X * np.append(1e12, np.ones(599)), {"x0": 0}
    expected = glm.fit(X, y, l2=0.1, penalty_factor=spared).predict(X)
    assert_allclose(glm.fit(huge, y, l2=0.1).predict(huge), expected, atol=1e-9)

    labels = np.arange(20) % 3
    theirs = LogisticRegression(C=1 / 20, tol=1e-12, solver="newton-cg").fit(X, labels)
    assert_allclose(glm.fit(X, labels, family="multinomial", l2=1).slopes, theirs.coef_, atol=1e-8)


@pytest.mark.parametrize("family", ["gaussian", "binomial", "multinomial"])
def test_a_ridge_that_is_tiny_beside_wide_columns_interpolates(family):
    X, y = data("binomial", rows=12, columns=80)
    X, y = (X + 30 * X[:, :1]) * np.geomspace(1e-3, 1e5, 80), np.arange(12) % 2
    model = glm.fit(X, y, family=family, l2=1e-6)
    assert_allclose(model.predict(X).reshape(12, -1)[:, -1], y, atol=1e-9)
    if family == "gaussian":  # with the shortest slopes that do
        expected = np.linalg.lstsq(X - X.mean(axis=0), y - y.mean(), rcond=1e-12)[0]
        assert_allclose(model.slopes, expected, atol=1e-6 * abs(expected).max())


def test_hundreds_of_columns_may_tie():
    X = np.tile(np.random.default_rng(0).random((8, 5)) < 0.5, 150)
    path = glm.path(X, np.arange(8) % 2, family="binomial", penalties=6, standardize=False)
    assert max(kkt_violation(x, X, np.arange(8) % 2, l1=x.l1).max() for x in path.models) < 1e-7


def test_a_poisson_lasso_with_huge_counts_on_few_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 300))
    f = X[:, :10] @ rng.normal(size=10)
    y = rng.poisson(np.exp(f - f.max()) * 1e6)
    model = glm.fit(X, y, family="poisson", l1=0.1)
    assert model.result.converged and kkt_violation(model, X, y, l1=0.1).max() < 1e-6


def test_folds_may_be_a_splitters_and_a_weight_of_zero_drops_a_row():
    X, y = data()
    splits, options = list(TimeSeriesSplit(3).split(X)), {"penalties": [0.3, 0.01]}
    cv = glm.cross_validate(X, y, TimeSeriesSplit(3).split(X), **options)
    for risk, (train, test) in zip(cv.risk, splits, strict=True):
        models = glm.path(X[train], y[train], **options).models
        assert_allclose(risk, [np.mean((y[test] - x.predict(X[test])) ** 2) for x in models])
    kept = np.arange(300) % 7 > 0
    weighted = glm.cross_validate(X, y, 3, weights=kept, **options)
    assert_allclose(weighted.risk, glm.cross_validate(X[kept], y[kept], 3, **options).risk)
    assert_array_equal(*(glm.cross_validate(X, y, 3, seed=1, **options).risk for _ in range(2)))


def test_a_level_or_a_class_that_a_fold_lacks_is_still_scored():
    X, y = classes(rows=60, count=3)
    y[0], frame = 7, pd.DataFrame(X).assign(g=["first"] + ["u", "v"] * 29 + ["w"])
    cv = glm.cross_validate(frame, y, 3, family="multinomial", penalties=[0.1, 0.01])
    assert np.isfinite(cv.risk).all() and cv.path.slopes.shape == (2, 4, 6)


@pytest.mark.parametrize("signals", [1, 2])
def test_ctrl_c_keeps_the_finished_part(signals, monkeypatch):
    X, y = data("poisson")
    options, begin, begun = {"family": "poisson", "penalties": 5}, NewtonSolver.begin, []
    whole = glm.cross_validate(X, y, 3, **options)

    def interrupt(*args):
        begun.append(1)
        for _ in range(signals * (len(begun) in (3, 16))):
            os.kill(os.getpid(), signal.SIGINT)
        return begin(*args)

    monkeypatch.setattr(NewtonSolver, "begin", interrupt)
    with pytest.raises(jaxgd.Interrupted) as caught:
        glm.path(X, y, **options)
    assert_array_equal(caught.value.result.slopes, whole.path.slopes[: 4 - signals])
    with pytest.raises(jaxgd.Interrupted) as caught:
        glm.cross_validate(X, y, 3, **options)
    assert_array_equal(caught.value.result.risk, whole.risk[:1])


def test_a_bar_counts_the_fits_and_a_short_fit_is_named(capsys):
    X, y = data("poisson")
    glm.cross_validate(X, y, 2, family="poisson", penalties=4, progress=True)
    assert "12/12" in capsys.readouterr().err
    with pytest.warns(jaxgd.ConvergenceWarning, match="1 of the path's fits fell short.* 0.001"):
        glm.path(X, y, family="poisson", penalties=[0.001], max_rounds=1)


@pytest.mark.parametrize("call", [glm.path, glm.cross_validate])
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"penalties": [1, -1]}, ValueError, r"penalties\[1\] must not be negative, got -1"),
        ({"penalties": np.array([np.nan])}, ValueError, r"penalties\[0\] must be finite"),
        ({"penalties": [np.inf]}, ValueError, r"penalties\[0\] must be finite"),
        ({"penalties": 0.1}, ValueError, r"write \[0.1\]"),
        ({"penalties": []}, ValueError, "a count or a list of values"),
        ({"penalties": 0}, ValueError, "penalties must be a whole number from 1"),
        ({"penalties": [1], "min_ratio": 0.1}, ValueError, "min_ratio goes with a count"),
        ({"l1_ratio": 1.5}, ValueError, "l1_ratio must be from 0 to 1"),
        (
            {"penalty_factor": {"x11": 0}},
            ValueError,
            "no column 'x11' for penalty_factor; the near",
        ),
        (
            {"penalty_factor": {"x1": -1}},
            ValueError,
            r"penalty_factor\['x1'\] must not be negative",
        ),
        ({"penalty_factor": {"x1": np.inf}}, ValueError, r"penalty_factor\['x1'\] must be finite"),
        ({"penalty_factor": [1, 1]}, ValueError, "each of the 5 columns of X; got shape"),
        ({"penalty_factor": [0] * 5}, ValueError, "0 for every column"),
        ({"standardize": "yes"}, TypeError, "standardize must be True or False"),
        ({"strata": np.ones(300)}, ValueError, "strata are for the cox family"),
        ({"family": "normal"}, ValueError, "cannot fit the normal family"),
        ({"alpha": 0.5}, TypeError, "'alpha'"),
    ],
)
def test_bad_options_are_refused(call, options, error, message):
    with pytest.raises(error, match=message):
        call(*data(), **options)
