"""Everything that resamples keeps each group together, or uses the folds that it is given."""

import numpy as np
import pandas as pd
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn import model_selection
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxgd
from jaxgd import boosting, estimators, glm
from jaxgd._models.additive.folds import read_folds
from jaxgd._models.additive.observations import read_observations, weighted_rows
from jaxgd._models.design.reading import read_table

RNG = np.random.default_rng(0)
ONCE = RNG.normal(size=(40, 12))
Y_ONCE = ONCE[:, 0] + RNG.normal(size=40)
# Five copies of each row say no more than the row itself, so every choice must be the same.
COPY = np.tile(np.arange(40), 5)
X, Y, GROUPS = ONCE[COPY], Y_ONCE[COPY], np.array([f"patient {99 - k}" for k in COPY])


@pytest.mark.parametrize("sampling", ["kfold", "bootstrap"])
def test_copies_of_a_row_are_cross_validated_as_that_row(sampling):
    options = {"folds": 4, "steps": 300, "sampling": sampling}
    grouped = boosting.cross_validate(X, Y, groups=GROUPS, **options)
    assert_allclose(grouped.risk, boosting.cross_validate(ONCE, Y_ONCE, **options).risk)


def test_copies_of_a_row_are_selected_and_resampled_as_that_row():
    steps = boosting.fit(ONCE, Y_ONCE, steps="cv").steps
    assert boosting.fit(X, Y, steps="cv", groups=GROUPS).steps == steps
    assert boosting.fit(X, Y, groups=GROUPS, rate=0.02).steps < boosting.fit(X, Y, rate=0.02).steps
    bands, plain = (
        boosting.bands(X, Y, 8, groups=GROUPS, steps="cv"),
        boosting.bands(ONCE, Y_ONCE, 8, steps=steps),
    )
    assert_allclose(bands.draws("x0", 1.0), plain.draws("x0", 1.0))
    stable = boosting.stability(X, Y, 3, pairs=4, groups=GROUPS)
    assert stable.frequency == boosting.stability(ONCE, Y_ONCE, 3, pairs=4).frequency
    paths = glm.cross_validate(X, Y, groups=GROUPS), glm.cross_validate(ONCE, Y_ONCE)
    assert_allclose(*(x.risk for x in paths))


def test_random_folds_split_no_group_and_share_out_a_rare_class():
    rng = np.random.default_rng(1)
    for seed in range(20):
        groups, weights = rng.integers(0, 25, 200), 1.0 * (rng.random(200) < 0.9)
        y = np.isin(groups, rng.choice(25, 5, replace=False)) & (rng.random(200) < 0.8)
        table, family = read_table(X), jaxgd.families.Binomial()
        data = weighted_rows(
            table, read_observations(table, family, y, weights, groups=groups), family
        )
        folds, groups, y = read_folds(data, 4, "kfold", seed), groups[data.kept], y[data.kept]
        held_out = [folds.held_out(k) for k in range(4)]
        assert sorted(np.concatenate(held_out)) == list(range(len(y)))
        assert sum(len(set(groups[rows])) for rows in held_out) == len(set(groups))
        assert all(y[rows].any() for rows in held_out)


def test_fit_chooses_on_the_folds_that_it_is_given():
    split = model_selection.TimeSeriesSplit(3).split
    best = boosting.cross_validate(ONCE, Y_ONCE, split(ONCE), steps=250).best_steps
    assert best != boosting.fit(ONCE, Y_ONCE, steps="cv").steps
    assert boosting.fit(ONCE, Y_ONCE, steps="cv", folds=split(ONCE)).steps == best
    assert boosting.bands(ONCE, Y_ONCE, 2, steps="cv", folds=split(ONCE)).model.steps == best
    slow = [boosting.fit(ONCE, Y_ONCE, steps=x, rate=0.02, folds=split(ONCE)) for x in (None, "cv")]
    assert slow[0].steps == slow[1].steps != 100
    regressor = estimators.BoostingRegressor(steps="cv", folds=model_selection.TimeSeriesSplit(3))
    assert regressor.fit(ONCE, Y_ONCE).model_.steps == best


@pytest.mark.parametrize("options", [{}, {"groups": GROUPS}, {"folds": COPY % 3}])
def test_a_warning_advises_only_what_keeps_the_folds(options):
    with pytest.warns(jaxgd.ConvergenceWarning, match="Take more steps") as caught:
        boosting.cross_validate(X, Y, steps=3, **options)
    assert ("steps='cv'" in str(caught[0].message)) == (not options)


def test_estimators_are_routed_the_groups():
    steps, penalty = boosting.fit(X, Y, steps="cv", groups=GROUPS).steps, {"penalties": 20}
    splitter = model_selection.GroupKFold(3)
    with sklearn.config_context(enable_metadata_routing=True):
        pipeline = make_pipeline(StandardScaler(), estimators.BoostingRegressor(steps="cv"))
        assert pipeline.fit(X, Y, groups=GROUPS)[-1].model_.steps == steps
        options = {"cv": splitter, "params": {"groups": GROUPS}, "return_estimator": True}
        found = model_selection.cross_validate(
            estimators.GLMClassifier(l2=0), X[:, :1], Y > 0, **options
        )
    assert all("Cluster-robust" in x.model_.summary() for x in found["estimator"])
    for cv, folds in ((3, 3), (splitter, splitter.split(X, Y, GROUPS))):
        lasso = estimators.GLMRegressorCV(cv=cv, **penalty).fit(X, Y, groups=GROUPS)
        assert_allclose(lasso.risk_, glm.cross_validate(X, Y, folds, groups=GROUPS, **penalty).risk)


CALLS = {
    "glm.fit": glm.fit,
    "glm.cross_validate": glm.cross_validate,
    "fit": boosting.fit,
    "cross_validate": boosting.cross_validate,
    "bands": boosting.bands,
    "stability": lambda *data, groups: boosting.stability(*data, 2, groups=groups),
    "estimator": lambda *data, groups: estimators.GLMRegressor().fit(*data, groups=groups),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_bad_groups_are_refused(call):
    with pytest.raises(ValueError, match="X has 200 rows, but groups has 199"):
        call(X, Y, groups=GROUPS[1:])
    for missing in (
        [np.nan, *GROUPS[1:]],
        np.where(COPY, COPY, np.nan),
        pd.Series([None, *GROUPS[1:]]),
    ):
        with pytest.raises(ValueError, match="groups has . missing"):
            call(X, Y, groups=missing)


def test_folds_that_cannot_be_kept_are_refused():
    for call in (glm.cross_validate, boosting.cross_validate, boosting.fit):
        with pytest.raises(ValueError, match="at most the number of groups, 3, got 5"):
            call(X, Y, folds=5, groups=COPY % 3)
        with pytest.raises(ValueError, match="keep each of the groups together.*position 0 "):
            call(X, Y, folds=np.arange(200) // 100, groups=GROUPS)
        with pytest.raises(TypeError, match="not the KFold itself"):
            call(X, Y, folds=model_selection.KFold())
        with pytest.raises(ValueError, match="can be read only once"):
            call(X, Y, folds=iter([]))
    with pytest.raises(ValueError, match="at least 2 groups, got 1"):
        boosting.fit(X, Y, steps="cv", groups=np.ones(200))
    with pytest.raises(ValueError, match="not steps=50"):
        boosting.fit(X, Y, steps=50, folds=5)
    with pytest.raises(TypeError, match="groups must be a label for each row"):
        glm.fit(X, Y, groups="patient")
