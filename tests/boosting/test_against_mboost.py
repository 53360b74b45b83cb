"""Compare with what R's mboost computed. `mboost_reference.R` makes the reference."""

import json
from functools import partial
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from jaxgd import boosting, families
from jaxgd.boosting import categorical, spline

pytestmark = pytest.mark.filterwarnings("ignore:.*lowest at the last step")

fit, cross_validate, stability = (
    partial(function, step_length="gradient")
    for function in (boosting.fit, boosting.cross_validate, boosting.stability)
)

R = json.loads(Path(__file__).with_name("mboost_reference.json").read_text())
X, STEPS = pd.DataFrame(R["X"]), 60
Y = {name: np.array(values) for name, values in R["y"].items()}
TERMS = np.array(["(intercept)", *"abcde", "g[q]", "g[r]", "g[s]"])
CASES = {
    "gaussian": (families.Gaussian(), Y["real"]),
    "binomial": (families.Binomial(), Y["binary"]),
    "poisson": (families.Poisson(), Y["counts"]),
    "gamma": (families.Gamma(), Y["positive"]),
    "negative_binomial": (families.NegativeBinomial(), Y["counts"]),
    "huber": (families.Huber(0.8), Y["real"]),
    "expectile": (families.Expectile(0.8), Y["real"]),
    "cox": (families.Cox(), (Y["time"], Y["event"])),
    "custom": (families.Custom(lambda y, f: jnp.log(jnp.cosh(y - f))), Y["real"]),
}
SMOOTH = {"a": spline(), "c": spline(), "g": categorical()}
# mboost finds these families' shape only to about 1e-4.
LOOSE = {"gamma": 1e-5, "negative_binomial": 1e-5}


def assert_same_path(model, reference, names, link, rows=120, tolerance=1e-9):
    assert model.selected == list(np.array(names)[reference["selected"]])
    assert_allclose(model.risk, np.array(reference["risk"]) / rows, rtol=0, atol=tolerance)
    assert_allclose(link, reference["link"], rtol=0, atol=tolerance)


def assert_same_criterion(found, reference, tolerance=1e-9):
    assert_allclose(found.df, reference["df"], rtol=tolerance)
    assert_allclose(found.values, reference["values"], rtol=tolerance)
    assert found.best_steps == reference["best"]


@pytest.mark.parametrize("name", CASES)
def test_linear_learners(name):
    (family, y), reference, tolerance = CASES[name], R["linear"][name], LOOSE.get(name, 1e-9)
    exact_start = name in ("gaussian", "poisson", "negative_binomial", "cox")
    start = None if exact_start else reference["start"]
    model = fit(X, y, family=family, steps=STEPS, start=start)
    assert_same_path(model, reference, TERMS, model.predict(X, scale="link"), tolerance=tolerance)
    assert_allclose(list(model.coef.values()), reference["coef"], rtol=0, atol=tolerance)
    importance = [model.importance().get(term, 0) for term in TERMS]
    assert_allclose(importance, reference["importance"], rtol=0, atol=tolerance)
    for method in {"corrected", "gmdl", "classical"} & set(reference):
        found = boosting.aic(model, X, y, method=method)
        assert_same_criterion(found, reference[method], tolerance)


@pytest.mark.parametrize("family", [families.Laplace(), families.Quantile(0.8)])
def test_a_kinked_step_is_mboosts_times_the_mean_absolute_residual(family):
    reference = R["first_step"][family.name]
    model = fit(X, Y["real"], family=family, steps=1, start=3.5)
    assert model.selected == [TERMS[reference["selected"]]]
    assert model.risk[0] == pytest.approx(reference["risk"][0] / 120, rel=1e-12)
    step = (np.array(reference["link"]) - 3.5) * np.mean(np.abs(Y["real"] - 3.5))
    assert_allclose(model.predict(X), 3.5 + step, rtol=1e-12)


def test_weights_are_repeated_rows():
    weights, reference = np.array(R["weights"]), R["repeated"]
    model = fit(X, Y["real"], weights=weights, steps=STEPS)
    assert_same_path(model, reference, TERMS, model.predict(X).repeat(weights), weights.sum())
    assert_same_criterion(boosting.aic(model, X, Y["real"], weights), reference["corrected"])


def test_offset():
    options = {"family": "poisson", "offset": R["offset"], "start": 0.25}
    model = fit(X, Y["counts"], steps=STEPS, **options)
    assert_same_path(model, R["with_offset"], TERMS, model.predict(X, R["offset"], "link"))


@pytest.mark.parametrize("name", R["additive"])
def test_lines_splines_and_a_ridged_factor_together(name):
    (family, y), reference, frame = CASES[name], R["additive"][name], X.drop(columns="e")
    learners = {"c": spline(), "d": spline(6, 2, 3), "g": categorical(2.5)}
    model = fit(frame, y, family=family, steps=STEPS, learners=learners, start=reference["start"])
    link, names = model.predict(X, scale="link"), ["(intercept)", *frame]
    assert_same_path(model, reference, names, link, tolerance=1e-6)
    beyond = model.predict(X[:4].assign(c=[-6, -4, 4, 7]), scale="link")
    assert_allclose(beyond, reference["beyond"], rtol=0, atol=1e-6)


def test_by_default_a_factor_is_coded_with_every_level():
    model = boosting.fit(X, Y["real"], steps=STEPS)
    names = np.insert(TERMS, 6, "g[p]")
    assert_same_path(model, R["every_level"]["linear"], names, model.predict(X))
    learners = {"a": spline(), "g": categorical(2.5)}
    model = boosting.fit(X[["a", "g"]], Y["real"], steps=STEPS, learners=learners)
    assert_same_path(model, R["every_level"]["ridged"], ["a", "g"], model.predict(X), 120, 1e-6)


def test_aic_of_splines():
    frame, reference = X[["a", "b", "c"]], R["splines"]
    model = fit(frame, Y["real"], steps=STEPS, learners=dict.fromkeys(frame, spline()))
    assert_same_path(model, reference, frame.columns, model.predict(X), tolerance=1e-6)
    assert_same_criterion(boosting.aic(model, X, Y["real"]), reference["corrected"], 1e-6)


def test_centred_lines_give_the_gaussian_fit_of_lines_with_their_own_intercepts():
    frame = X[["a", "b", "c"]]
    model = fit(frame, Y["real"], steps=STEPS, learners={"c": spline()})
    assert_same_path(model, R["own_intercepts"], frame.columns, model.predict(X), tolerance=1e-6)


def test_weighted_splines_and_a_plain_factor():
    frame, weights = X[list(SMOOTH)], R["weights"]
    model = fit(frame, Y["real"], steps=STEPS, learners=SMOOTH, weights=weights)
    names = ["(intercept)", *SMOOTH]
    assert_same_path(model, R["weighted"], names, model.predict(X), sum(weights), 1e-6)


@pytest.mark.parametrize("name", R["folded"])
def test_bootstrap_folds(name):
    (family, y), reference = CASES[name], R["folded"][name]
    found = cross_validate(
        X[list(SMOOTH)], y, np.array(R["folds"]), family=family, steps=STEPS, learners=SMOOTH
    )
    assert_allclose(found.risk, reference["risk"], rtol=0, atol=LOOSE.get(name, 1e-6))
    assert found.best_steps == reference["best"]


@pytest.mark.parametrize(
    ("name", "cutoff", "assumption"),
    [("none", 0.8, "none"), ("low", 0.7, "unimodal"), ("high", 0.9, "unimodal")],
)
def test_the_error_bound_of_stability_selection(name, cutoff, assumption):
    found = stability(X, Y["real"], q=3, cutoff=cutoff, assumption=assumption)
    assert f"{found.error_bound:.3g}" == str(R["bounds"][name])  # R gives three digits
