"""Fits that would crawl under a fair penalty finish, and the others keep their plain steps."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import jaxgd
from jaxgd import boosting, plot
from jaxgd._core.driver import Driver
from jaxgd.boosting import random, spline

LEARNERS = {"patient": [random(), random(by="time")]}


def visits(patients, seed=0):
    """Patients with their own intercepts and slopes, and a copy of their rows with new noise."""
    rng = np.random.default_rng(seed)
    patient = np.repeat(np.arange(patients), 2 + np.arange(patients) % 7)
    time = rng.uniform(0, 8, len(patient))
    intercepts, slopes = rng.normal([[1], [0.3]], [[1], [0.2]], (2, patients))
    y, new_y = intercepts[patient] + slopes[patient] * time + rng.normal(0, 0.3, (2, len(time)))
    return {"patient": patient, "time": time}, y, new_y


def best_predictor(X, y):
    """The fixed effects and the fit of a mixed model that is told the true variances."""
    fixed = np.column_stack([np.ones(len(y)), X["time"]])
    shared = (X["patient"][:, None] == X["patient"]) * (fixed * [1, 0.2**2] @ fixed.T)
    precision = np.linalg.inv(shared + 0.3**2 * np.eye(len(y)))
    effects = np.linalg.solve(fixed.T @ precision @ fixed, fixed.T @ precision @ y)
    return effects, fixed @ effects + shared @ precision @ (y - fixed @ effects)


def test_random_intercepts_and_slopes_finish_near_the_mixed_model(tmp_path):
    X, y, new_y = visits(260)
    boosting.fit(X, y, learners=LEARNERS, folds=np.arange(len(y)) % 4).save(tmp_path / "model")
    model, (effects, best) = jaxgd.load(tmp_path / "model"), best_predictor(X, y)
    assert model.steps < 3200
    assert np.std(new_y - model.predict(X)) < 1.05 * np.std(new_y - best)
    assert_allclose(
        model.predict({"patient": [-1, -1], "time": [0, 5]}), effects @ [[1, 1], [0, 5]], rtol=0.05
    )
    for steps in (1100, model.steps):
        assert_allclose(np.mean((y - model.at(steps).predict(X)) ** 2), model.risk[steps])
    assert plot.coef_path(model).lines


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
def test_a_level_that_a_fold_lacks_is_scored_as_a_new_one():
    X, y, _ = visits(260)
    kept, options = X["patient"] % 5 > 0, {"learners": LEARNERS, "steps": 1300}
    model = boosting.fit(X, y, weights=1.0 * kept, **options)
    assert model.path.strides.max() > 10
    folds = boosting.cross_validate(
        X, y, [(np.flatnonzero(kept), np.flatnonzero(~kept))], **options
    )
    assert_allclose(folds.risk[0, -1], np.mean((y - model.predict(X))[~kept] ** 2))


def test_the_aic_counts_what_long_steps_fit():
    (X, y, _), rows = visits(100), 495
    model = boosting.fit(X, y, learners=LEARNERS, steps=1150, rate=0.02)
    path, columns = model.path, np.eye(100)[X["patient"]]
    assert len(y) == rows and path.strides.max() > 2
    centred = (X["time"] - X["time"].mean())[:, None]
    designs = {
        "(intercept)": np.ones((rows, 1)),
        "time": centred,
        "patient": columns,
        "patient:time": columns * X["time"][:, None],
    }

    def strength(design):
        sizes = np.sum(design**2, axis=0)
        return optimize.brentq(lambda x: np.sum(1 - (x / (sizes + x)) ** 2) - 4, 1, 1e9, rtol=1e-14)

    # The steps by hand, in the span of all the learners.
    span = np.linalg.qr(np.hstack([designs["patient"], designs["patient:time"]]))[0]
    designs = {name: span.T @ x for name, x in designs.items()}
    strengths = {name: strength(x) if "patient" in name else 0 for name, x in designs.items()}
    left, solved = np.eye(200), {}
    for name, stride in zip(model.selected, path.strides, strict=True):
        if (name, stride) not in solved:
            x = designs[name]
            penalty = strengths[name] / stride * (np.eye(x.shape[1]) - (stride > 1) / x.shape[1])
            solved[name, stride] = np.linalg.solve(x.T @ x + penalty, x.T)
        left -= 0.02 * designs[name] @ (solved[name, stride] @ left)
    assert_allclose(
        model.predict(X) - y.mean(),
        span @ (np.eye(200) - left) @ span.T @ (y - y.mean()),
        atol=1e-8,
    )
    with pytest.warns(jaxgd.ConvergenceWarning, match="last step"):
        assert_allclose(boosting.aic(model, X, y).df[-1], 200 - np.trace(left))


def test_the_first_thousand_steps_are_those_of_mboost_and_noise_gets_no_long_ones():
    (X, y, new_y), options = visits(260), {"learners": LEARNERS, "steps": 1100}
    model, plain = (boosting.fit(X, y, step_length=x, **options) for x in ("newton", "gradient"))
    assert_allclose(model.risk[:1001], plain.risk[:1001])
    assert model.risk[-1] < 0.9 * plain.risk[-1]
    assert boosting.fit(X, y - new_y, **options).path.strides.max() < 2


def test_a_growth_curve_finishes_whatever_its_units():
    rng = np.random.default_rng(0)
    age = 21 * rng.random(4000) ** 1.6
    mean, spread = 36 + 10 * (1 - np.exp(-age / 0.6)) + age / 2, 1.3 + age / 40
    y, options = rng.normal(mean, spread), {"family": "normal", "learners": spline()}
    model = boosting.fit({"age": age}, y, steps="cv", folds=3, **options)
    fitted = [model.predict({"age": age}, parameter=x) for x in ("mu", "sigma")]
    new_y = rng.normal(mean, spread, (20, 4000))
    loss, least = (-stats.norm.logpdf(new_y, *x).mean() for x in (fitted, (mean, spread)))
    assert model.steps < 800 and loss < least + 0.01
    scaled = boosting.fit({"age": age}, 1e6 * y, steps=model.steps, **options)
    assert scaled.selected == model.selected


def test_long_steps_do_not_favour_a_flexible_learner_of_noise():
    X, y, _ = visits(260)
    rng = np.random.default_rng(1)
    X |= {"ward": rng.permutation(X["patient"]), "noise": rng.normal(size=len(y))}
    learners = LEARNERS | {"ward": random()}
    model = boosting.fit(X, y, learners=learners, steps=1500)
    gains = model.importance()
    assert gains["ward"] + gains["noise"] < 0.01 * sum(gains.values())


def test_folds_side_by_side_are_those_in_turn_and_stop_for_ctrl_c(monkeypatch):
    (X, y, _), module = visits(260), "jaxgd.boosting._selection.side_by_side"
    options = {"folds": 6, "learners": LEARNERS, "steps": 30}
    with pytest.warns(jaxgd.ConvergenceWarning):
        in_turn = boosting.cross_validate(X, y, **options).risk
        monkeypatch.setattr(f"{module}.LEAST_WORK", 0)
        monkeypatch.setattr(f"{module}.os.cpu_count", lambda: 2)
        assert (boosting.cross_validate(X, y, **options).risk == in_turn).all()

    def interrupt(driver, step):
        if type(driver) is Driver:
            driver.interrupted = True

    monkeypatch.setattr(Driver, "end_chunk", interrupt)
    with pytest.raises(jaxgd.Interrupted) as caught:
        boosting.cross_validate(X, y, **options | {"folds": 60})
    assert 1 <= len(caught.value.result.risk) < 60
