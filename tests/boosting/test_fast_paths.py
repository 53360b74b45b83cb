"""Each fast path selects what the plain loop and a textbook NumPy loop select.

An accelerator prefers the plain loop on data this small, so these tests ask for the CPU's choices.
"""

import dataclasses

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit

from jaxgd import boosting
from jaxgd._core import hardware
from jaxgd.boosting import _store, categorical, random, spline, surface
from jaxgd.boosting._engine import gradient_loop, gram_loop, shortlist

ROWS, COLUMNS, STEPS = 500, 300, 400
# It is the CPU's even where a test run has given the CPU an accelerator's settings.
CPU = dataclasses.replace(hardware.CPU, is_host=True, steps_in_group=1)


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(hardware, "CPU", CPU)
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def problem(seed, rows=ROWS):
    """From independent columns to nearly equal ones, and from strong effects to none."""
    rng = np.random.default_rng(seed)
    common, effects = (0, 1, 0, 30, 3, 0)[seed], (5, 20, 0, 3, 60, 1)[seed]
    X = rng.normal(size=(rows, COLUMNS)) + common * rng.normal(size=(rows, 1))
    signal = X[:, :effects] @ rng.normal(size=effects) / (1 + common)
    X = X * 10 ** rng.uniform(-3, 3, COLUMNS) + rng.normal(size=COLUMNS)
    X[:, -1] = X[:, 0]
    return X, signal + rng.logistic(size=rows), rng.uniform(0.1, 2, rows) ** (seed % 2)


def textbook(X, y, weights, mean, start, curvature=np.ones_like):
    """It leaves out the last column, a copy of the first, which must never win."""
    centred = np.column_stack([np.ones(len(y)), X - np.average(X, 0, weights)])[:, :-1]
    norms, f, winners = weights @ centred**2, np.full(len(y), start), []
    for _ in range(STEPS):
        sums = (weights * (y - mean(f))) @ centred
        winners.append(j := np.argmax(sums**2 / norms))
        f += 0.1 * sums[j] / ((weights * curvature(f)) @ centred[:, j] ** 2) * centred[:, j]
    return [f"x{j - 1}" if j else "(intercept)" for j in winners], f


@pytest.fixture
def launched(monkeypatch):
    """The name of every program that the two loops launch."""
    names, launch = [], gram_loop.launch

    def spy(function, *args, **options):
        names.append(function.__name__)
        return launch(function, *args, **options)

    for module in (gram_loop, gradient_loop, shortlist):
        monkeypatch.setattr(module, "launch", spy)
    return names


def plain_fit(monkeypatch, *args, **options):
    with monkeypatch.context() as patch:
        patch.setattr(gram_loop, "suits", lambda parts: False)
        patch.setattr(gradient_loop, "SMALLEST_TO_SKIP", np.inf)
        return boosting.fit(*args, **options)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize(
    ("family", "step_length", "fast"),
    [
        ("gaussian", "newton", "for_lines"),
        ("binomial", "newton", "_full_pass"),
        ("binomial", "gradient", "_full_pass"),
    ],
)
def test_linear_learners(monkeypatch, launched, family, step_length, fast, seed):
    X, y, weights = problem(seed)
    y, mean = (y, lambda f: f) if family == "gaussian" else (1.0 * (y > 0), expit)
    options = {"family": family, "steps": STEPS, "weights": weights, "step_length": step_length}
    plain = plain_fit(monkeypatch, X, y, **options)
    assert fast not in launched
    model = boosting.fit(X, y, **options)
    assert 0 < launched.count(fast) < STEPS / 2
    curved = (family, step_length) == ("binomial", "newton")
    curvature = (lambda f: expit(f) * expit(-f)) if curved else np.ones_like
    selected, f = textbook(X, y, weights, mean, model.start, curvature)
    assert model.selected == plain.selected == selected
    assert_allclose(model.predict(X, scale="link"), f, rtol=0, atol=1e-10)
    assert_allclose(model.risk, plain.risk, rtol=1e-11)


def test_earlier_passes_save_later_ones(monkeypatch, launched):
    X, y, _ = problem(1)
    options = {"family": "binomial", "steps": STEPS, "rate": 0.02}
    model, passes = boosting.fit(X, y > 0, **options), launched.count("_full_pass")
    launched.clear()
    monkeypatch.setattr(shortlist.Shortlist, "rebound", lambda *_: False)
    assert boosting.fit(X, y > 0, **options).selected == model.selected
    assert passes < launched.count("_full_pass")


def test_more_columns_than_rows(launched, monkeypatch):
    monkeypatch.setattr(gradient_loop, "SMALLEST_TO_SKIP", 0)
    X, y, weights = problem(0, rows=50)
    model = boosting.fit(X, y, steps=STEPS)
    assert "_full_pass" in launched
    assert model.selected == textbook(X, y, weights, lambda f: f, y.mean())[0]


@pytest.mark.parametrize(
    ("family", "fast"), [("gaussian", "for_block"), ("binomial", "_full_pass")]
)
def test_mixed_learners(monkeypatch, launched, family, fast):
    monkeypatch.setattr(gram_loop, "FEW_ROWS", 0)
    monkeypatch.setattr(gradient_loop, "SMALLEST_TO_SKIP", 0)
    monkeypatch.setattr(gradient_loop, "SHORTLIST", 4)
    learners = {"x1": spline(), "x2": spline(df=3), "x3": categorical(3), "x4": categorical()}
    for seed in range(3):
        X, y, weights = problem(seed, rows=250)
        X = X[:, :18]
        X[:, 3:5] = np.argsort(X[:, 3:5], axis=0) % [7, 3]
        y = y + np.sin(2 * X[:, 1] / X[:, 1].std()) + X[:, 3] % 2 - 4 * (X[:, 4] == 1)
        y = y if family == "gaussian" else y > 0
        options = {"family": family, "steps": 200, "weights": weights, "learners": learners}
        model, plain = boosting.fit(X, y, **options), plain_fit(monkeypatch, X, y, **options)
        assert model.selected == plain.selected
        assert {"x1", "x4"} < set(model.selected)
        assert_allclose(model.predict(X), plain.predict(X), rtol=0, atol=1e-10)
        assert_allclose(model.risk, plain.risk, rtol=1e-11)
    assert fast in launched


def test_learners_without_gram_rows(monkeypatch, launched):
    monkeypatch.setattr(gram_loop, "FEW_ROWS", 0)
    monkeypatch.setattr(_store, "MANY_LEVELS", 5)
    rng = np.random.default_rng(0)
    X = dict(zip("abcde", rng.normal(size=(5, 250)), strict=True))
    X |= {"g": rng.choice(list("pqrstuv"), 250), "h": rng.integers(0, 6, 250)}
    y = (
        np.sin(2 * X["a"])
        + X["b"] * X["c"]
        + np.tanh(X["d"])
        + X["e"]
        + (X["g"] == "q")
        + X["h"] % 2
    )
    learners = {"a": spline(), ("b", "c"): surface(2), "d": spline(monotone="increasing")}
    options = {
        "learners": learners | {"h": random()},
        "steps": 600,
        "weights": rng.uniform(size=250),
    }
    plain = plain_fit(monkeypatch, X, y, **options)
    model = boosting.fit(X, y, **options)
    assert {"for_lines", "for_block"} < set(launched)
    assert model.selected == plain.selected
    assert {"a", "b:c", "d", "e", "g[q]", "h"} <= set(model.selected)
    assert_allclose(model.predict(X), plain.predict(X), rtol=0, atol=1e-9)
    assert_allclose(model.risk, plain.risk, rtol=1e-8)


def test_the_gram_path_keeps_the_risk_of_a_nearly_perfect_fit():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(100, 3))
    y = X @ [1, 2, 3] + 1e-10 * rng.normal(size=100)
    model = boosting.fit(X, y, steps=1500)
    for steps in (200, 400, 600, 1500):
        residual = y - model.at(steps).predict(X)
        assert model.risk[steps] == pytest.approx(np.mean(residual**2), rel=1e-4, abs=0)


def test_tall_data_are_summed_a_stretch_at_a_time():
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(40_001, 8)), rng.uniform(0.5, 2, 40_001)
    y = X[:, :3].sum(axis=1) + rng.normal(size=len(X))
    model = boosting.fit(X[:, :-1], y, steps=STEPS, weights=weights)
    selected, f = textbook(X, y, weights, lambda f: f, model.start)
    assert model.selected == selected
    assert_allclose(model.predict(X[:, :-1]), f, rtol=0, atol=1e-10)
