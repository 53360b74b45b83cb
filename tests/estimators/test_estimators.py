import inspect
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.datasets import load_iris
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import (
    check_dataframe_column_names_consistency,
    parametrize_with_checks,
)

from jaxgd import boosting, families, glm
from jaxgd.estimators import (
    BoostingClassifier,
    BoostingRegressor,
    GLMClassifier,
    GLMClassifierCV,
    GLMRegressor,
    GLMRegressorCV,
)
from tests.glm.problems import classes, data

ESTIMATORS = [GLMRegressor(), GLMClassifier(), BoostingRegressor(), BoostingClassifier()]
FOLDED = [kind(penalties=3, min_ratio=0.01, cv=2) for kind in (GLMRegressorCV, GLMClassifierCV)]
each_estimator = pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)


def function_of(estimator):
    return glm.fit if "GLM" in repr(estimator) else boosting.fit


# scikit-learn's toy data is often separable, or has more columns than rows.
@pytest.mark.filterwarnings("ignore::jaxgd.glm.SeparationWarning")
@pytest.mark.filterwarnings("ignore::jaxgd.glm.CollinearityWarning")
@parametrize_with_checks(ESTIMATORS + FOLDED)
def test_scikit_learn_checks(estimator, check):
    check(estimator)


@each_estimator
def test_column_names_are_checked(estimator):
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@each_estimator
def test_parameters_are_the_options_of_fit(estimator):
    assert estimator.get_params() == options_of(function_of(estimator), estimator)


def options_of(function, estimator):
    left_out = {"X", "y", "weights", "offset", "strata", "groups", "progress"}
    options = inspect.signature(function).parameters
    found = {name: option.default for name, option in options.items() if name not in left_out}
    return found | ({"family": "auto"} if hasattr(estimator, "predict_proba") else {})


@pytest.mark.parametrize("kind", [GLMRegressorCV, GLMClassifierCV])
def test_a_penalty_is_chosen_as_the_function_does(kind):
    assert kind().get_params() == options_of(glm.path, kind()) | {
        "cv": 10,
        "seed": 0,
        "rule": "best",
    }
    X, y = classes(count=3)
    family = "gaussian" if kind is GLMRegressorCV else "multinomial"
    for cv, folds in ((3, 3), (KFold(4), np.arange(200) // 50)):
        expected = glm.cross_validate(X, y, folds, family=family, penalties=12)
        for rule in ("best", "one_standard_error"):
            fitted = kind(cv=cv, penalties=12, rule=rule).fit(X, y)
            assert_allclose(fitted.risk_, expected.risk)
            assert_allclose(fitted.coef_, getattr(expected, rule).slopes)
            assert fitted.penalty_ == getattr(expected, rule).l1
    with pytest.raises(ValueError, match="holds no rows"):
        fitted.cross_validation_.path.at(1e-3)


@each_estimator
@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_a_frame_with_text_weights_and_an_offset_fits_as_the_function_does(estimator, frame_type):
    X, y = data("binomial", rows=99)
    frame = frame_type({"dose": X[:, 0], "site": np.where(X[:, 1] > 0, "north", "east")})
    weights, offset, classifies = abs(X[:, 2]), X[:, 3], hasattr(estimator, "predict_proba")
    family = "binomial" if classifies else "gaussian"
    model = function_of(estimator)(frame, y, family=family, weights=weights, offset=offset)
    labels = np.where(y, "sick", "healthy") if classifies else y
    fitted = clone(estimator).fit(frame, labels, sample_weight=weights, offset=offset)
    fitted = pickle.loads(pickle.dumps(fitted))

    assert list(fitted.feature_names_in_) == ["dose", "site"]
    assert list(fitted.terms_) == ["dose", "site[north]"]
    assert_allclose(np.append(fitted.intercept_, fitted.coef_), [model.intercept, *model.slopes])
    expected = model.predict(frame, offset=offset)
    if classifies:
        assert_allclose(fitted.predict_proba(frame, offset), np.c_[1 - expected, expected])
        assert_array_equal(
            fitted.predict(frame, offset), np.where(expected > 0.5, "sick", "healthy")
        )
    else:
        assert_allclose(fitted.predict(frame, offset), expected)


def test_a_grid_search_over_a_pipeline_matches_ridge_and_compiles_nothing(compilations):
    X, y = data(rows=99)
    strengths = np.array([1e-3, 0.1, 10])
    GLMRegressor().fit(X, y)

    def scores(estimator, grid):
        search = GridSearchCV(make_pipeline(StandardScaler(), estimator), grid, cv=3)
        return search.fit(X, y).cv_results_["mean_test_score"]

    with compilations() as seen:
        ours = scores(GLMRegressor(), {"glmregressor__l2": strengths})
    assert not seen
    assert_allclose(ours, scores(Ridge(), {"ridge__alpha": 66 * strengths}))


def test_a_grid_search_chooses_steps_with_a_spline():
    X, y = data(rows=99)
    frame = pd.DataFrame(X, columns=list("abcde"))
    estimator = BoostingRegressor(learners={"a": boosting.spline()})
    search = GridSearchCV(estimator, {"steps": np.array([0, 60])}, cv=3).fit(frame, y + frame.a**2)
    assert search.best_params_ == {"steps": 60}
    assert search.best_estimator_.model_.effect("a", 2.0) > 1


def test_boosting_takes_any_number_of_classes():
    X, codes = load_iris(return_X_y=True)
    y = np.array(["c", "a", "b"])[codes]
    fitted, model = BoostingClassifier().fit(X, y), boosting.fit(X, y, family="multinomial")
    assert_allclose(fitted.predict_proba(X), model.predict(X))
    assert_allclose(X @ fitted.coef_.T + fitted.intercept_, fitted.decision_function(X))
    assert fitted.score(X, y) > 0.93


def test_a_regressor_predicts_the_mean_of_several_predictors_or_else_the_first():
    X, y = data(rows=99)
    normal = BoostingRegressor(family="normal").fit(X, y)
    assert_allclose(normal.predict(X), X @ normal.coef_[0] + normal.intercept_[0])
    family = families.Distribution(
        lambda y, m, s: jnp.log(s) + ((y - m) / s) ** 2 / 2, {"m": "identity", "s": "log"}
    )
    assert_allclose(BoostingRegressor(family=family).fit(X, y).predict(X), normal.predict(X))
    with pytest.raises(ValueError, match="use a classifier"):
        BoostingRegressor(family="ordinal").fit(X, y > 0)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_glm_takes_any_number_of_classes():
    X, y = load_iris(return_X_y=True)
    ours = GLMClassifier(l2=1 / 150).fit(X, y)
    theirs = LogisticRegression(C=1, solver="newton-cg", tol=1e-12).fit(X, y)
    assert_allclose(ours.decision_function(X), theirs.decision_function(X), atol=1e-7)
    assert_allclose(ours.predict_proba(X), theirs.predict_proba(X), atol=1e-8)
    with pytest.raises(ValueError, match="'auto', 'multinomial' or 'ordinal' for the 3 classes"):
        GLMClassifier(family="binomial").fit(X, y)


@pytest.mark.parametrize("kind", [GLMClassifier, BoostingClassifier])
def test_ordinal_classes_keep_their_own_order_and_are_listed_sorted(kind):
    X, codes = classes()
    y = pd.Series(pd.Categorical.from_codes(codes, ["low", "mid", "high", "top"], ordered=True))
    fitted = kind(family="ordinal").fit(X, y)
    expected = function_of(fitted)(X, y, family="ordinal").predict(X)
    assert list(fitted.classes_) == ["high", "low", "mid", "top"]
    assert_allclose(fitted.predict_proba(X), expected[:, [2, 0, 1, 3]])
    assert_array_equal(fitted.predict(X), y.cat.categories[expected.argmax(axis=1)])
    with pytest.raises(ValueError, match="y must have an order"):
        fitted.fit(X, y.to_numpy(str))


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", "b", None], "y has 1 missing"),
        (pd.Series(["a", "b", None], dtype="string"), "y has 1 missing"),
        (pl.Series(["a", "b", None]), "y has 1 missing"),
        (np.ma.masked_equal([0, 1, -9], -9), "y has 1 missing"),
        (["a", "a", "a"], "only one class: 'a'"),
    ],
)
def test_faulty_labels_are_named(labels, message):
    with pytest.raises(ValueError, match=message):
        GLMClassifier().fit(np.eye(3), labels)


def test_a_masked_value_is_missing():
    with pytest.raises(ValueError, match="'x0' of X has 1 missing"):
        GLMRegressor().fit(np.ma.masked_equal([[1], [2], [-9]], -9), [1, 2, 3])


def test_a_failed_fit_leaves_no_old_model_behind():
    X, y = data()
    estimator = GLMRegressor().fit(X, y)
    with pytest.raises(ValueError, match="y has 300 missing"):
        estimator.fit(X, y * np.nan)
    with pytest.raises(NotFittedError):
        estimator.predict(X)


@each_estimator
@pytest.mark.parametrize("weight", [2.0, 3, np.array(0.5)], ids=repr)
def test_one_weight_may_stand_for_all_rows(estimator, weight):
    X, y = data("binomial", rows=99)
    expected = clone(estimator).fit(X, y, sample_weight=np.full(99, weight))
    assert_array_equal(clone(estimator).fit(X, y, sample_weight=weight).coef_, expected.coef_)
    with pytest.raises(ValueError, match="weights must not be negative"):
        clone(estimator).fit(X, y, sample_weight=-weight)
