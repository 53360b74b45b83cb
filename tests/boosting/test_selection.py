import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting, families
from jaxgd.boosting import categorical, spline
from jaxgd.boosting._selection import degrees_of_freedom

RNG = np.random.default_rng(1)
X = RNG.normal(size=(90, 12))
SIGNAL = X[:, 0] - 0.7 * X[:, 1]
Y, COUNTS = SIGNAL + RNG.normal(size=90), RNG.poisson(np.exp(SIGNAL / 2)) * 1.0
SEARCHED_STEPS = "jaxgd.boosting._selection.steps.SEARCHED_STEPS"
short_path = pytest.mark.filterwarnings("ignore:.*lowest at the last step")


def numerical_trace(frame, y, model, **options):
    """The sum over the rows of ∂(fitted mean)/∂y, with the start held where it was."""
    steps, options = (1, 10, model.steps), {"steps": model.steps, "start": model.start, **options}
    total = np.zeros(len(steps))
    for row, nudge in enumerate(1e-6 * np.eye(len(y))):
        up, down = (boosting.fit(frame, y + sign * nudge, **options) for sign in (1, -1))
        assert up.selected == model.selected
        one = frame[row : row + 1]
        total += [(up.at(k).predict(one) - down.at(k).predict(one))[0] / 2e-6 for k in steps]
    return np.array(steps) - 1, total


@short_path
@pytest.mark.parametrize(
    ("family", "step_length"),
    [
        ("gaussian", "newton"),
        ("poisson", "newton"),
        ("poisson", "gradient"),
        ("binomial", "newton"),
    ],
)
def test_df_is_the_true_trace(monkeypatch, family, step_length):
    frame = np.column_stack([X[:24, :2], np.arange(24) % 3, X[:24, 4]])
    y = 0.5 + COUNTS[:24] + (frame[:, 2] == 1) + np.exp(frame[:, 0] / 2)
    y = y / (y + 6) if family == "binomial" else y
    learners = {"x1": spline(), "x2": categorical(), "x3": spline()}
    options = {"family": family, "step_length": step_length, "learners": learners}
    model = boosting.fit(frame, y, steps=40, **options)
    assert {"x0", "x1", "x2"} <= set(model.selected)
    places, expected = numerical_trace(frame, y, model, **options)
    assert_allclose(boosting.aic(model, frame, y).df[places], expected, rtol=1e-6)
    monkeypatch.setattr(degrees_of_freedom, "NARROW", 1)
    assert_allclose(boosting.aic(model, frame, y).df[places], expected, rtol=1e-6)


@short_path
def test_binomial_df_counts_the_curvature():
    options = {"family": "binomial", "steps": 2000, "rate": 1, "step_length": "gradient"}
    model = boosting.fit(X[:, :2], Y > 0, **options)
    found = boosting.aic(model, X[:, :2], Y > 0)
    assert found.df[0] == pytest.approx(0.25, abs=0.03)
    assert found.df[-1] == pytest.approx(3, abs=1e-9)
    assert found.values[-1] == pytest.approx(2 * 90 * model.risk[-1] + 6)


def test_corrected_aic_is_infinite_once_df_passes_the_rows():
    model = boosting.fit(X[:8], Y[:8], steps=1000)
    found = boosting.aic(model, X[:8], Y[:8])
    assert found.df[-1] > 6
    assert_array_equal(np.isposinf(found.values), found.df >= 6)
    assert found.df[found.best_steps - 1] < 6


def test_aic_refuses_what_it_cannot_judge():
    model = boosting.fit(X, Y)
    with pytest.raises(ValueError, match="must be those that the model was fitted on"):
        boosting.aic(model, X[:60], Y[:60])
    with pytest.raises(ValueError, match="'corrected', 'gmdl', got 'classical'"):
        boosting.aic(model, X, Y, method="classical")
    with pytest.raises(ValueError, match="AIC needs a likelihood"):
        boosting.fit(X, Y, family="laplace", steps="aic")
    with pytest.raises(ValueError, match="undefined for so few rows: 2"):
        boosting.fit(X[:2], Y[:2], steps="aic")


def test_an_optimum_at_the_last_step_is_remarked():
    with pytest.warns(jaxgd.ConvergenceWarning, match="last step, 10") as caught:
        boosting.aic(boosting.fit(X, Y, steps=10), X, Y)
        boosting.cross_validate(X, Y, steps=10)
    assert [warning.filename for warning in caught] == [__file__] * 2


def test_the_search_goes_on_until_the_optimum_is_inside():
    by_aic = boosting.aic(boosting.fit(X, Y, rate=0.005, steps=6000), X, Y).best_steps
    by_cv = boosting.cross_validate(X, Y, rate=0.005, steps=6000).best_steps
    assert min(by_aic, by_cv) > 250
    assert boosting.fit(X, Y, rate=0.005, steps="aic").steps == by_aic
    assert boosting.fit(X, Y, rate=0.005, steps="cv").steps == by_cv


@pytest.mark.parametrize("steps", ["aic", "cv"])
def test_the_search_warns_at_its_cap(monkeypatch, steps):
    monkeypatch.setattr(SEARCHED_STEPS, (5, 10))
    with pytest.warns(jaxgd.ConvergenceWarning, match="cap of 10 steps") as caught:
        assert boosting.fit(X, Y, steps=steps).steps == 10
    assert caught[0].filename == __file__


@pytest.mark.parametrize("margin", [1.01, 1.2])
def test_a_ripple_short_of_the_cap_is_no_optimum(monkeypatch, margin):
    best = boosting.fit(X, Y, rate=0.005, steps="aic").steps
    monkeypatch.setattr(SEARCHED_STEPS, (cap := int(margin * best),))
    with pytest.warns(jaxgd.ConvergenceWarning, match=f"cap of {cap:,} steps.*step {best:,}"):
        assert boosting.fit(X, Y, rate=0.005, steps="aic").steps == best


@pytest.mark.parametrize(("columns", "cause"), [(85, "learners for 90 rows"), (2, "separates")])
def test_aic_does_not_choose_a_fit_that_memorises_y_in_silence(monkeypatch, columns, cause):
    frame = np.random.default_rng(0).normal(size=(90, columns))
    y = frame[:, 0] > 0 if columns == 2 else np.round(np.exp(3 + Y / 2))
    monkeypatch.setattr(SEARCHED_STEPS, (1000,))
    with pytest.warns(jaxgd.ConvergenceWarning) as caught:
        model = boosting.fit(
            frame, y, family="binomial" if columns == 2 else "poisson", steps="aic"
        )
        boosting.aic(model, frame, y)
    assert sum(cause in str(warning.message) for warning in caught) == 2
    assert {warning.filename for warning in caught} == {__file__}


def test_a_ripple_short_of_the_last_step_is_no_optimum():
    model = boosting.fit(X, Y, rate=0.005, steps=6000)
    best = boosting.aic(model, X, Y).best_steps
    with pytest.warns(jaxgd.ConvergenceWarning, match=f"last steps, at {best:,} of {best + 3:,}"):
        boosting.aic(model.at(best + 3), X, Y)


@short_path
@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_fold_is_a_fit_on_its_training_rows_alone(family):
    labels, weights, offset = (
        np.repeat(["a", "b", "c"], [20, 30, 40]),
        np.arange(90) % 4,
        X[:, 2] / 9,
    )
    frame = X.copy()
    frame[1, 0], frame[:, 3] = 1e9 if family == "gaussian" else 30, labels == "a"
    options = {"family": family, "steps": 150}
    found = boosting.cross_validate(
        frame, COUNTS, labels, weights=weights, offset=offset, **options
    )
    for risk, held in zip(found.risk, (labels == label for label in "abc"), strict=True):
        rows = {"weights": weights[~held], "offset": offset[~held]}
        model = boosting.fit(frame[~held], COUNTS[~held], **rows, **options)
        for steps in (0, 1, 127, 128, 150):
            f = model.at(steps).predict(frame[held], offset[held], "link")
            rows = {"weights": weights[held], "offset": f, "start": 0, "family": family}
            alone = boosting.fit(frame[held], COUNTS[held], steps=0, **rows)
            assert risk[steps] == pytest.approx(alone.risk[0], rel=1e-9)


@short_path
@pytest.mark.parametrize("sampling", ["kfold", "bootstrap"])
def test_random_folds_follow_the_seed_and_keep_a_rare_class(sampling):
    def risk(seed):
        y = np.arange(90) < 2
        return boosting.cross_validate(X, y, 5, seed, sampling=sampling, family="binomial").risk

    assert risk(0).shape == (5, 101)
    assert_array_equal(risk(0), risk(0))
    assert not np.array_equal(risk(0), risk(1))
    assert all(np.isfinite(risk(seed)).all() for seed in range(8))


def test_an_overfitted_huber_threshold_does_not_flatter_the_held_out_risk():
    found = boosting.cross_validate(X[:18], Y[:18], 3, family=families.Huber(), steps=1500)
    assert found.best_steps < 1000


@short_path
def test_the_size_of_an_outlier_does_not_decide_where_huber_stops():
    def falls(outlier):
        y = np.append(outlier, Y[1:18])
        return np.diff(boosting.cross_validate(X[:18], y, 3, family="huber").risk)

    assert_allclose(falls(1e6), falls(100), rtol=0, atol=1e-8)


def test_stability_finds_the_true_columns():
    found = boosting.stability(pd.DataFrame(X).add_prefix("v"), Y, q=3, cutoff=0.9)
    assert found.stable == ["v0", "v1"]
    assert list(found.frequency) == [f"v{j}" for j in range(12)]
    assert sum(found.frequency.values()) == pytest.approx(3)
    assert "v1" in str(found)
    with pytest.warns(jaxgd.ConvergenceWarning, match="4 of 4 halves chose fewer than q=3"):
        boosting.stability(X, Y, q=3, pairs=2, steps=2)


def test_false_selections_stay_below_the_bound():
    noise = [np.random.default_rng(seed).normal(size=90) for seed in range(8)]
    found = [boosting.stability(X, y, q=2, cutoff=0.8, pairs=10) for y in noise]
    assert np.mean([len(x.stable) for x in found]) <= found[0].error_bound


LEAVE_ONE_OUT = {"y": (COUNTS, Y > 0), "family": "cox", "folds": 90}
ONE_CASE = {"y": np.arange(90) == 0, "family": "binomial"}


@pytest.mark.parametrize(
    ("function", "options", "error", "message"),
    [
        (boosting.cross_validate, {"folds": 1}, ValueError, "folds must be a whole number from 2"),
        (boosting.cross_validate, {"folds": 91}, ValueError, "at most the number of rows, 90"),
        (boosting.cross_validate, {"folds": [0, 1]}, ValueError, "90 rows, but folds has 2"),
        (boosting.cross_validate, {"folds": np.ones(90)}, ValueError, "two different labels"),
        (boosting.cross_validate, {"folds": np.ones((90, 2))}, ValueError, "column 0 of folds"),
        (boosting.cross_validate, {"steps": "cv"}, TypeError, "steps must be a whole number"),
        (boosting.cross_validate, {"steps": 1e9}, ValueError, "would take [0-9.]+ GB"),
        (boosting.cross_validate, {"nu": 0.1}, TypeError, "'nu' is not an option"),
        (boosting.cross_validate, LEAVE_ONE_OUT, ValueError, "each fold holds out only one"),
        (boosting.cross_validate, ONE_CASE, ValueError, "in fold 10 of 10, y holds only one class"),
        (boosting.stability, {"q": 2, **ONE_CASE}, ValueError, "in a random half.*only one class"),
        (boosting.stability, {"q": 13}, ValueError, "at most the 12 learners"),
        (boosting.stability, {"q": 2, "cutoff": 0.5}, ValueError, "cutoff must be above 0.5"),
    ],
)
def test_bad_input_is_refused(function, options, error, message):
    with pytest.raises(error, match=message):
        function(**{"X": X, "y": Y, **options})
