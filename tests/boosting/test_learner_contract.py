"""What every learner must do. A new one needs a line in `LEARNERS`."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting
from jaxgd.boosting import categorical, linear, random, spline, surface

LEARNERS = [
    ("x", linear()),
    ("x", linear(by="g")),
    ("x", spline()),
    ("x", spline(5, by="z")),
    ("x", spline(df=2, center=True)),
    ("x", spline(9, cyclic=(-1, 1))),
    ("x", spline(monotone="increasing")),
    (("x", "z"), surface(2)),
    ("g", categorical(2)),
    ("g", random(2)),
]
each_learner = pytest.mark.parametrize(("key", "learner"), LEARNERS, ids=str)

RNG = np.random.default_rng(0)
X = {"x": RNG.uniform(-1, 1, 90), "z": RNG.normal(size=90), "g": RNG.choice(list("abcd"), 90)}
Y = (1 + X["z"]) * np.sin(3 * X["x"]) + 2 * (X["g"] == "c") + RNG.normal(size=90) / 3


def fit(key, learner, X=X, y=Y, steps=100, **options):
    return boosting.fit(
        X, y, steps=steps, learners=dict.fromkeys(X, []) | {key: learner}, **options
    )


def test_every_learner_is_listed():
    files = Path(boosting.__file__).with_name("_learners").glob("[a-z]*.py")
    assert {learner.kind for _, learner in LEARNERS} == {path.stem for path in files}


@each_learner
def test_it_predicts_what_it_fitted_and_lowers_the_risk(key, learner):
    model = fit(key, learner)
    risks = [np.mean((Y - model.at(steps).predict(X)) ** 2) for steps in (0, 7, 100)]
    assert_allclose(model.risk[[0, 7, 100]], risks)
    assert np.diff(model.risk).max() < 1e-12 and risks[-1] < 0.9 * risks[0]


@each_learner
def test_a_weight_repeats_a_row(key, learner):
    weights = 1 + np.arange(90) % 3
    repeated = fit(
        key, learner, {name: x.repeat(weights) for name, x in X.items()}, Y.repeat(weights)
    )
    assert_allclose(fit(key, learner, weights=weights).predict(X), repeated.predict(X), atol=1e-8)


@each_learner
def test_units_do_not_matter(key, learner):
    other = X | {"z": 1e-6 * X["z"]}
    found = fit(key, learner, other, 1e9 * Y).predict(other)
    assert_allclose(found / 1e9, fit(key, learner).predict(X), atol=1e-8)


@each_learner
def test_it_survives_a_constant_column_and_an_absent_level(key, learner):
    model = fit(key, learner, X | {"x": np.ones(90)})
    assert np.isfinite(model.predict(X)).all() and model.risk[-1] <= model.risk[0] + 1e-12
    model = fit(key, learner, weights=X["g"] != "b")
    assert np.isfinite(model.predict(X)).all() and model.risk[-1] < model.risk[0]


@each_learner
def test_it_is_saved_whole(key, learner, tmp_path):
    model = fit(key, learner)
    model.save(tmp_path / "model")
    for copy in (jaxgd.load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(copy.at(9).predict(X), model.at(9).predict(X))
        assert (str(copy), copy.coef) == (str(model), model.coef)
