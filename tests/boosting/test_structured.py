"""Structured learners and mandatory columns. `structured_reference.R` makes mboost's answers."""

import json
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting, families, glm
from jaxgd.boosting import _store, categorical, linear, random, spline, surface
from jaxgd.boosting._engine import stacks
from jaxgd.boosting._selection import degrees_of_freedom

pytestmark = pytest.mark.filterwarnings("ignore:.*lowest at the last step")

R = json.loads(Path(__file__).with_name("structured_reference.json").read_text())
X, NEW, Y, WEIGHTS = (
    pd.DataFrame(R["X"]),
    pd.DataFrame(R["new"]),
    np.array(R["y"]),
    np.array(R["weights"]),
)
SURVIVAL = np.array(R["cox"]["time"]), np.array(R["cox"]["event"])
MIXED = {
    "x": spline(by="z"),
    ("u", "v"): surface(knots=4),
    "clinic": random(),
    "hour": spline(cyclic=(0, 24)),
}
CASES = {
    "by": (
        {"x": [spline(), spline(by="z"), spline(by="sex"), spline(by="site", df=6)]},
        ["x", "x:z", "x:sex", "x:site"],
    ),
    "lines_by": ({"x": [linear(by="z"), linear(by="site")]}, ["(intercept)", "x:z", "x:site"]),
    "centred": ({"x": [linear(), spline(center=True, df=1)]}, ["x", "spline(x)"]),
    "cyclic": ({"hour": spline(9, cyclic=(0, 24))}, ["hour"]),
    "surface": ({("u", "v"): [surface(), surface(4, by="z")]}, ["u:v", "u:v:z"]),
    "random": ({"clinic": [random(), random(3, by="z")]}, ["clinic", "clinic:z"]),
    "monotone": (
        {"x": spline(monotone="increasing"), "v": spline(monotone="decreasing"), "u": spline()},
        ["x", "v", "u"],
    ),
    "mixed": (MIXED, ["x:z", "u:v", "clinic", "hour"]),
}


def only(learners):
    return dict.fromkeys(X, []) | learners


def assert_same_fit(model, reference, names, rows=150):
    assert model.selected == [names[k] for k in reference["selected"]]
    assert_allclose(model.risk, np.array(reference["risk"]) / rows, rtol=0, atol=1e-6)
    assert_allclose(model.predict(X), reference["link"], rtol=0, atol=1e-6)
    assert_allclose(model.predict(NEW), reference["new"], rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_gaussian_fits_are_mboosts(name):
    learners, names = CASES[name]
    model = boosting.fit(X, Y, steps=60, learners=only(learners))
    assert_same_fit(model, R["fits"][name], names)


def test_weights_folds_and_degrees_of_freedom_are_mboosts():
    options = {"steps": 60, "learners": only(MIXED)}
    weighted = boosting.fit(X, Y, weights=WEIGHTS, **options)
    assert_same_fit(weighted, R["weighted"], CASES["mixed"][1], WEIGHTS.sum())
    folds = boosting.cross_validate(X, Y, np.array(R["folds"]), **options)
    assert_allclose(folds.risk, R["folded"], rtol=0, atol=1e-6)
    smooth = boosting.fit(X, Y, steps=100, learners=only(MIXED | {"clinic": [], "hour": []}))
    assert_allclose(boosting.aic(smooth, X, Y).df, R["aic"], rtol=1e-6)


@pytest.mark.parametrize("seed", range(4))
def test_a_monotone_fit_is_monotone_everywhere(seed):
    rng = np.random.default_rng(seed)
    x = (rng.normal(size=150), rng.integers(0, 4, 150), rng.lognormal(0, 2, 150), X.x)[seed]
    y = np.sin(3 * x / x.std()) + x / x.std() + rng.normal(size=150) / 5
    grid = np.linspace(x.min() - 5, x.max() + 5, 5000)
    for sign, monotone in [(1, "increasing"), (-1, "decreasing")]:
        model = boosting.fit({"x": x}, sign * y, steps=300, learners=spline(monotone=monotone))
        assert np.diff(sign * model.effect("x", grid)).min() > -1e-11
        assert model.risk[-1] < 0.6 * model.risk[0]
        assert np.diff(model.risk).max() < 1e-12


def test_a_cyclic_curve_joins_and_repeats():
    model = boosting.fit(X, Y, learners=only({"hour": spline(9, cyclic=(0, 24))}))
    hours = np.array([-1e-7, 3, 23.5])
    assert_allclose(model.effect("hour", hours + 48), model.effect("hour", hours))
    before, at, after = model.effect("hour", [24 - 1e-5, 0, 1e-5])
    assert at - before == pytest.approx(after - at, rel=1e-3)


def test_effects_add_up_and_take_several_forms():
    model = boosting.fit(X, Y, learners=MIXED)
    keys = [("x", "z"), ("u", "v"), "z", "hour", "sex", "site", "clinic"]
    effects = [model.effect(key, X[list(key) if isinstance(key, tuple) else key]) for key in keys]
    assert_allclose(model.intercept + sum(effects), model.predict(X))
    assert list(model.coef) == ["z", "sex[m]", "site[q]", "site[r]"]
    assert_array_equal(model.effect(("v", "u"), (X.v, X.u)), effects[1])
    assert_array_equal(model.effect(("u", "v"), X[["u", "v"]].to_numpy()), effects[1])
    assert_allclose(model.effect(("x", "z"), (X.x, 1)) * X.z, effects[0])
    assert model.effect(("u", "v"), ([0.1, 0.2, 0.3], [[15], [20]])).shape == (2, 3)
    with pytest.raises(ValueError, match=r"no term of just 'x'; ask for \('x', 'z'\)"):
        model.effect("x", [0.0])


def test_a_new_level_predicts_0_only_where_it_is_random():
    model, new = boosting.fit(X, Y, learners=MIXED), X.assign(clinic="new")
    assert_allclose(model.predict(new), model.predict(X) - model.effect("clinic", X.clinic))
    assert model.effect("clinic", "new") == 0
    with pytest.raises(ValueError, match="'site' of X has the level 'new'"):
        model.predict(X.assign(site="new"))


def test_one_learner_goes_to_every_column_that_it_suits():
    frame = X[["x", "u", "v", "site"]]
    each = boosting.fit(frame, Y, learners={"x": spline(), "u": spline(), "v": spline()})
    assert_array_equal(boosting.fit(frame, Y, learners=spline()).risk, each.risk)
    frame = frame.drop(columns="v")
    learners = [linear(), spline(center=True, df=1), categorical()]
    names = list(boosting.fit(frame, Y, steps=0, learners=learners).importance())
    levels = ["site[p]", "site[q]", "site[r]"]
    assert names == ["x", "spline(x)", "u", "spline(u)", *levels, "categorical(site)"]


def test_a_factor_with_two_kinds_of_learner_reports_their_sum():
    learners = {"clinic": [linear(), categorical(2)]}
    model = boosting.fit(X[["clinic"]], Y, steps=300, learners=learners)
    assert len(set(model.selected)) > 3 and "categorical(clinic)" in model.selected
    assert model.risk[-1] == pytest.approx(np.mean((Y - model.predict(X)) ** 2))


@pytest.mark.parametrize("step_length", ["newton", "gradient"])
def test_a_factor_kept_as_codes_fits_as_its_indicators_do(monkeypatch, step_length):
    options = {"weights": WEIGHTS * (X.clinic != "c05"), "step_length": step_length}
    dense = boosting.fit(X, Y, **options)
    monkeypatch.setattr(_store, "MANY_LEVELS", 5)
    coded = boosting.fit(X, Y, **options)
    assert coded.selected == dense.selected
    assert_allclose(coded.predict(X), dense.predict(X), atol=1e-12)


@pytest.mark.parametrize("df", [3, 1000])
def test_a_large_factor_is_shrunk_to_its_baseline_as_a_small_one_is(monkeypatch, df):
    frame, folds = X[["x", "clinic"]], 1 * np.c_[X.clinic != "c05", X.clinic != X.clinic.min()]
    options = {"learners": {"clinic": categorical(df)}, "step_length": "gradient"}
    dense = boosting.fit(frame, Y, **options)
    risk = boosting.cross_validate(frame, Y, folds, **options).risk
    monkeypatch.setattr(stacks, "MANY_LEVELS", 5)
    coded = boosting.fit(frame, Y, **options)
    assert coded.selected == dense.selected and "clinic" in coded.selected
    assert_allclose(coded.predict(X), dense.predict(X), atol=1e-9)
    if df < 1000:  # with no penalty, nothing determines a level that a fold lacks
        assert_allclose(boosting.cross_validate(frame, Y, folds, **options).risk, risk)


@pytest.fixture
def pairs():
    """Two rows for each of 10,000 levels. A matrix of levels by levels would take 800 MB."""
    rng, codes = np.random.default_rng(0), np.arange(20_000) % 10_000
    y = rng.normal(size=10_000)[codes] + rng.normal(size=20_000)
    tracemalloc.start()
    yield {"g": codes}, y, np.tile((y[:10_000] + y[10_000:]) / 2, 2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


def test_10_000_levels_need_no_matrix_of_levels(pairs):
    frame, y, means = pairs
    learners = {"g": [linear(), random(100), categorical(100), categorical()]}
    model = boosting.fit(frame, y, steps=1, rate=1, learners=learners, step_length="gradient")
    assert_allclose(model.predict(frame), means, atol=1e-10)
    assert boosting.aic(model, frame, y).df == pytest.approx([10_000])


def test_10_000_mandatory_levels_need_none_either(pairs):
    frame, y, means = pairs
    model = boosting.fit(frame, y, steps=1, learners={"g": random()}, mandatory="g")
    assert_allclose(model.predict(frame), means, atol=1e-10)
    # Nothing is left to fit, so among several learners rounding would choose the winner.
    frame = {"g": pd.Categorical(frame["g"])}
    model = boosting.fit(frame, y, steps=1, mandatory="g")
    assert boosting.aic(model, frame, y).df == pytest.approx([10_000], abs=1)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_levels_that_share_probes_give_nearly_the_exact_trace(monkeypatch, family):
    rng = np.random.default_rng(0)
    frame = {"g": np.arange(1000) % 500, "x": rng.normal(size=1000)}
    y = np.exp((rng.normal(size=500)[frame["g"]] + frame["x"]) / 3)
    model = boosting.fit(frame, y, family=family, steps=30, learners={"g": random(100)})
    exact = boosting.aic(model, frame, y).df
    monkeypatch.setattr(degrees_of_freedom, "EXACT_LEVELS", 100)
    assert 0 < np.abs(boosting.aic(model, frame, y).df - exact).max() < 0.3 and exact[-1] > 50


@pytest.mark.parametrize(
    ("family", "y", "reference"),
    [("gaussian", Y, sm.families.Gaussian()), ("binomial", Y > 0, sm.families.Binomial())],
)
def test_mandatory_columns_are_fitted_in_full_at_every_step(family, y, reference):
    frame = X[["x", "u", "v", "site", "z"]]
    model = boosting.fit(frame, y, family=family, mandatory=["v", "site"], weights=WEIGHTS)
    columns = np.column_stack([np.ones(150), X.v, X.site == "q", X.site == "r"])
    assert "x" in model.selected and not {"v", "site[q]"} & set(model.selected)
    for steps in (0, 1, 100):
        own = model.at(steps)
        rest = sum(own.effect(name, X[name]) for name in "xuz")
        expected = sm.GLM(1.0 * y, columns, reference, rest, freq_weights=WEIGHTS).fit(tol=1e-13)
        found = [own.intercept, *(own.coef[x] for x in ("v", "site[q]", "site[r]"))]
        assert_allclose(found, expected.params, atol=1e-8)
    assert "mandatory" in str(model)
    without = boosting.fit(frame, y, family=family, mandatory=["v", "site"], weights=X.site != "q")
    assert without.coef["site[q]"] == 0 != without.coef["site[r]"]


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_the_degrees_of_freedom_count_mandatory_columns(monkeypatch, family):
    frame, y = X[["x", "u", "v", "site", "sex"]][:12], np.exp(Y[:12] / 3)
    options = {"family": family, "steps": 9, "learners": {"site": random(2)}}
    options["mandatory"] = ["v", "sex"]
    model = boosting.fit(frame, y, **options)
    assert "site" in model.selected
    moved = (boosting.fit(frame, y + 1e-6 * row, **options).predict(frame) for row in np.eye(12))
    trace = np.trace(np.array(list(moved)) - model.predict(frame)) / 1e-6
    assert boosting.aic(model, frame, y).df[-1] == pytest.approx(trace, rel=1e-4)
    monkeypatch.setattr(degrees_of_freedom, "NARROW", 1)
    assert boosting.aic(model, frame, y).df[-1] == pytest.approx(trace, rel=1e-4)


def test_a_mandatory_level_is_fitted_though_the_loss_is_straight_in_all_its_rows():
    y = Y + 100 * (X.site == "q")
    model = boosting.fit(X[["site"]], y, family=families.Huber(1), steps=0, mandatory="site")
    scores = np.clip(y - model.predict(X), -1, 1).groupby(X.site).sum()
    assert_allclose(scores, 0, atol=1e-8)


def test_a_fold_with_mandatory_columns_is_a_fit_of_its_rows():
    frame, held = X[["x", "u", "v", "site"]], np.arange(150) % 2
    options = {"steps": 5, "mandatory": ["v", "site"]}
    model = boosting.fit(frame[held == 1], Y[held == 1], **options)
    risk = [np.mean((Y - model.at(k).predict(frame))[held == 0] ** 2) for k in range(6)]
    assert_allclose(boosting.cross_validate(frame, Y, held, **options).risk[0], risk)


def test_separation_by_a_mandatory_column_is_reported():
    with pytest.warns(jaxgd.ConvergenceWarning, match="separated.*'v', 'site'"):
        frame = X[["x", "u", "v", "site", "z"]]
        boosting.fit(frame, X.v > 20, family="binomial", mandatory=["v", "site"], steps=2)


def test_survival_curves_are_those_of_r(tmp_path):
    frame, options = X[["x", "z"]], {"family": "cox", "weights": WEIGHTS}
    boosted = boosting.fit(frame, SURVIVAL, mandatory="z", steps=300, **options)
    for model in (glm.fit(frame, SURVIVAL, **options), boosted):
        model.save(tmp_path / "model")
        found = jaxgd.load(tmp_path / "model").survival(frame[:4], R["cox"]["times"])
        assert_allclose(found, R["cox"]["survival"], atol=1e-6)
    with pytest.raises(ValueError, match=r"a model from at\(\)"):
        boosted.at(5).survival(frame, [1])
    with pytest.raises(ValueError, match="survival needs the cox family"):
        boosting.fit(frame, Y).survival(frame, [1])


def test_bands_of_a_converged_line_are_those_of_least_squares():
    found = boosting.bands(X[["x"]], Y, 400, 0.9, steps=1, rate=1)
    expected = sm.OLS(Y, sm.add_constant(X.x)).fit(cov_type="HC0").conf_int(0.1).loc["x"]
    assert_allclose(found.effect("x", 1.0), expected, atol=0.1 * np.ptp(expected))
    assert found.model.coef["x"] == pytest.approx(expected.mean())
    assert found.draws("x", [1, 2]).shape == (400, 2)
    assert str(found).startswith("90% bootstrap bands from 400 resamples")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"learners": {"x": spline(by="zz")}}, "no column 'zz' for by= of 'x'; the nearest is 'z'"),
        ({"learners": {"x": spline(by="x")}}, "must name another column"),
        ({"learners": {"x": spline(df=4, by="site")}}, "df of the spline of 'x' must be above 4"),
        ({"learners": {"x": surface()}}, "takes a tuple of 2 columns, got 'x'"),
        ({"learners": {("x", "u"): spline()}}, "takes one column, got 'x', 'u'"),
        ({"learners": {("x", "sex"): surface()}}, "column 'sex' of X holds categories"),
        ({"learners": {"sex": linear(by="x")}}, "column 'sex' of X holds categories"),
        ({"learners": {("x", "w"): surface()}}, "no column 'w'"),
        ({"learners": {("u", "v"): surface(10**4)}}, "would take"),
        ({"X": X[["x"]], "learners": random()}, "suits no column"),
        ({"X": X.assign(z=1e200 * X.z), "learners": MIXED}, "column 'z' of X is too large"),
        ({"mandatory": ["hours"]}, "no column 'hours' to make mandatory"),
        ({"mandatory": ["x"], "family": "quantile"}, "quantile loss has no curvature"),
        ({"learners": spline(monotone="increasing"), "steps": "aic"}, "monotone.*cross-validate"),
    ],
)
def test_a_learner_that_does_not_suit_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        boosting.fit(**{"X": X, "y": Y, **options})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"df": 1}, "df must be above 2"),
        ({"cyclic": True}, "two ends of a period"),
        ({"cyclic": (3, 3)}, r"cyclic\[1\] must be above 3"),
        ({"monotone": "up"}, "monotone must be one of"),
        ({"monotone": "increasing", "by": "z"}, "cannot also have"),
        ({"by": X.z}, "by must be the name of a column"),
    ],
)
def test_bad_options_of_a_spline(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        spline(**options)


@pytest.mark.parametrize("levels", [3, 6])
def test_a_default_spline_takes_a_factor_of_any_number_of_levels(levels):
    rng = np.random.default_rng(0)
    x, code = rng.uniform(-1, 1, 600), np.arange(600) % levels
    frame, truth = {"x": x, "g": np.array(list("abcdef"))[code]}, np.sin(2 * x + code)
    learners = {"x": [spline(), spline(by="g")]}
    model = boosting.fit(frame, truth + rng.normal(size=600) / 10, steps=1000, learners=learners)
    assert np.std(model.predict(frame) - truth) < 0.04
    learners["x"][1] = spline(by="g", df=4 * (levels - 1))
    given = boosting.fit(frame, truth, steps=20, learners=learners)
    default = boosting.fit(frame, truth, steps=20, learners={"x": [spline(), spline(by="g")]})
    assert_allclose(default.predict(frame), given.predict(frame), rtol=0, atol=1e-12)


def test_a_default_surface_takes_a_factor_of_three_levels():
    u, v = np.random.default_rng(0).uniform(-1, 1, (2, 600))
    code = np.arange(600) % 3
    frame, learners = (
        {"u": u, "v": v, "g": np.array(list("abcdef"))[code]},
        {("u", "v"): surface(2, by="g")},
    )
    model = boosting.fit(frame, code * u * v, steps=200, learners=learners)
    assert_allclose(model.predict(frame), code * u * v, atol=0.01)


@pytest.mark.parametrize("options", [{}, {"mandatory": ["c"]}, {"learners": {"c": spline()}}])
@pytest.mark.parametrize("largest", [100, 10_000])
def test_a_column_that_varies_only_by_rounding_is_constant(options, largest):
    rng, i = np.random.default_rng(0), np.round(np.linspace(0, largest, 100))
    frame = {"x": rng.normal(size=100), "c": (i + 0.1) - i}
    y = frame["x"] + rng.normal(size=100) + frame["c"] / np.ptp(frame["c"]) % 1
    model = boosting.fit(frame, y, steps=300, **options)
    assert "c" not in model.selected
    assert_allclose(model.effect("c", frame["c"]), 0)
