import dataclasses
import functools
import gc
import os
import pickle
import signal
from pathlib import Path

import formulaic
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import huber

import jaxgd
from jaxgd import boosting, families
from jaxgd._core import storage
from jaxgd._core.driver import Driver
from jaxgd.boosting import categorical, spline

RNG = np.random.default_rng(0)
X = RNG.normal(size=(150, 3)) * [1, 10, 0.1] + [0, 50, -3]
SIGNAL = X[:, 0] / 2 - (X[:, 1] - 50) / 30
Y = SIGNAL + RNG.normal(size=150)
FRAME = pd.DataFrame(X, columns=["a", "b", "c"]).assign(g=RNG.choice(["u", "v", "w"], 150))


def column(*values):
    return np.array(values, float)[:, None]


def line(model):
    return [model.intercept, *model.coef.values()]


def test_worked_example_6():
    data = pd.read_csv(Path(__file__).parents[2] / "examples/data/bodyfat.csv")
    frame, y = data[["hipcirc", "kneebreadth", "anthro3a"]], data["DEXfat"]
    model = boosting.fit(frame, y)
    expected = [-75.2073365335, 0.5114861056, 1.9005385992, 8.9071301084]
    assert_allclose(line(model), expected, rtol=0, atol=1e-10)
    least_squares = [-75.2347840, 0.5115264, 1.9019904, 8.9096375]
    assert_allclose(line(boosting.fit(frame, y, steps=1000)), least_squares, rtol=0, atol=1e-7)
    aic = boosting.aic(model, frame, y)
    assert aic.best_steps == boosting.fit(frame, y, steps="aic").steps == 48
    assert_allclose(aic.values[[47, 99]], [3.554748733, 3.566315822], rtol=0, atol=1e-9)
    assert_allclose(aic.df[[47, 99]], [1.773303419, 2.240563235], rtol=0, atol=1e-9)


@pytest.mark.parametrize(
    ("family", "reference", "y"),
    [
        ("gaussian", sm.families.Gaussian(), Y),
        ("binomial", sm.families.Binomial(), 1.0 * (Y > 0)),
        ("poisson", sm.families.Poisson(), RNG.poisson(1000 * np.exp(SIGNAL))),
        ("gamma", sm.families.Gamma(sm.families.links.Log()), RNG.gamma(60, np.exp(SIGNAL))),
    ],
)
def test_many_steps_reach_the_maximum_likelihood(family, reference, y):
    weights, offset = RNG.uniform(0.5, 2, 150), RNG.normal(size=150) / 20
    model = boosting.fit(X, y, family=family, steps=1500, rate=1, weights=weights, offset=offset)
    glm = sm.GLM(y, sm.add_constant(X), reference, var_weights=weights, offset=offset).fit(
        tol=1e-13
    )
    assert_allclose(line(model), glm.params, rtol=1e-6)
    assert_allclose(model.predict(X, offset), glm.fittedvalues, rtol=1e-6)
    assert np.all(np.diff(model.risk) < 1e-9)


def test_a_column_far_from_zero():
    i = np.arange(10.0)
    model = boosting.fit((2e12 + 1000 * i)[:, None], 3 + i, steps=200)
    assert model.coef["x0"] == pytest.approx(0.001, rel=1e-8)


def test_an_unscaled_column():
    model = boosting.fit(column(0, 0, 5000, 5000), [9, 11, 19, 21], family="poisson", steps=800)
    assert_allclose(line(model), [np.log(10), np.log(2) / 5000], rtol=1e-9)


@pytest.mark.parametrize("scale", [1, 1e3, 1e9])
def test_large_counts_do_not_diverge(scale):
    y = scale * np.array([18, 20, 22, 38, 40, 42])
    model = boosting.fit(column(0, 0, 0, 1, 1, 1), y, family="poisson", steps=800)
    assert_allclose(line(model), [np.log(20 * scale), np.log(2)], rtol=1e-9)


@pytest.mark.parametrize("factor", [1, 1000, 1e-3])
def test_weight_zero_drops_a_row_and_the_scale_of_weights_is_irrelevant(factor):
    weights = factor * np.array([1, 1, 1, 1, 1, 0])
    model = boosting.fit(column(1, 2, 3, 4, 5, 60), [2, 5, 6, 9, 12, 0], weights=weights)
    assert model.coef["x0"] == pytest.approx(2.399936, abs=1e-6)


@pytest.mark.parametrize("family", ["poisson", "cox", "laplace", families.Huber()], ids=str)
def test_whole_weights_are_repeated_rows(family):
    weights, counts = np.arange(150) % 3, np.round(np.exp(Y), 1)
    y = np.column_stack([counts, np.arange(150) % 5 > 0]) if family == "cox" else counts
    model = boosting.fit(X, y, family=family, weights=weights)
    repeated = boosting.fit(X.repeat(weights, 0), y.repeat(weights, 0), family=family)
    assert_allclose(line(model), line(repeated), rtol=1e-9)
    assert_allclose(model.risk, repeated.risk, rtol=1e-9)


@pytest.mark.parametrize("family", ["laplace", families.Quantile(0.9), families.Huber()], ids=str)
def test_the_fit_follows_the_units_of_y(family):
    model = boosting.fit(X, Y, family=family)
    for scale in (2.0**-10, 2.0**10):
        assert_allclose(
            line(boosting.fit(X, scale * Y, family=family)), scale * np.array(line(model))
        )


def test_a_quantile_fit_starts_at_the_quantile_and_nears_the_regression():
    y = 1000 * Y
    model = boosting.fit(X, y, family=families.Quantile(0.9), steps=1000)
    assert model.start == pytest.approx(np.quantile(y, 0.9, method="averaged_inverted_cdf"))
    residual = sm.QuantReg(y, sm.add_constant(X)).fit(0.9).resid
    assert model.risk[-1] == pytest.approx(np.mean(residual * (0.9 - (residual < 0))), rel=0.01)


@pytest.mark.parametrize("family", ["laplace", families.Quantile(0.9)], ids=str)
@pytest.mark.parametrize("outlier", [999_999, 1e37])
def test_an_outlier_does_not_throw_a_quantile_fit(family, outlier):
    q, design = getattr(family, "q", 0.5), sm.add_constant(X)
    model = boosting.fit(X, np.append(outlier, Y[1:]), family=family, steps=300)
    # The quantile regression is the same however far above it a row lies.
    expected = sm.QuantReg(np.append(20, Y[1:]), design).fit(q).fittedvalues
    assert np.mean(np.abs(model.predict(X) - expected)) < 0.15


@pytest.mark.parametrize("family", ["laplace", "huber"])
def test_a_robust_fit_finds_a_group_when_most_of_y_is_zero(family):
    group = X[:, 0] > 0.5
    model = boosting.fit(group[:, None], group * (10 + Y / 5), family=family)
    assert_allclose(line(model), [0, 10], atol=0.6)


def test_huber_importance_is_the_fall_under_each_steps_own_threshold():
    y = np.append(1e3, Y[1:])  # its loss follows the threshold, and would swamp the others'
    model = boosting.fit(X, y, family="huber", steps=150)
    sizes = [np.abs(y - model.at(k).predict(X)) for k in range(151)]
    expected = dict.fromkeys(model.importance(), 0)
    for name, before, after in zip(model.selected, sizes, sizes[1:], strict=False):
        expected[name] += np.mean(
            huber(np.median(before), before) - huber(np.median(before), after)
        )
    assert model.importance() == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("family", ["laplace", families.Quantile(0.9), "huber"], ids=str)
def test_importance_is_never_negative(family):
    for seed in range(10):
        noise = np.random.default_rng(seed).standard_t(2, 150)
        assert min(boosting.fit(X, noise, family=family, rate=1).importance().values()) >= 0


def test_a_custom_loss_with_a_kink_does_not_stall_on_ties():
    y = np.round(3 * SIGNAL)
    family = families.Custom(lambda y, f: jnp.abs(y - f))
    model = boosting.fit(X, y, family=family, steps=500)
    best = np.mean(np.abs(sm.QuantReg(y, sm.add_constant(X)).fit().resid))
    assert model.risk[-1] == pytest.approx(best, rel=0.02)


def test_a_custom_loss_sees_what_it_captures_now():
    shift = np.array([1.0])
    family = families.Custom(lambda y, f: jnp.sum((y + shift - f) ** 2) / 2)
    for shift[0] in (1, 5):
        assert_allclose(boosting.fit(X, Y, family=family).predict(X).mean(), Y.mean() + shift)


@pytest.mark.parametrize("constant", [np.ones(150), np.where(Y > 0, 0.1 + 0.2, 0.3)])
def test_a_constant_column_gets_nothing(constant):
    model = boosting.fit(np.column_stack([constant, X[:, 0]]), 6 + 2 * X[:, 0], steps=400)
    assert_allclose(line(model), [6, 0, 2], rtol=1e-12)


def test_no_steps_give_the_best_constant():
    model = boosting.fit(X, Y > 0, family="binomial", steps=0)
    share = np.mean(Y > 0)
    assert_allclose(line(model), [np.log(share / (1 - share)), 0, 0, 0])
    assert (model.selected, len(model.risk)) == ([], 1)
    assert "0 steps" in str(model)


def test_degenerate_data_give_a_constant():
    assert line(boosting.fit(X, np.full(150, 0.1))) == pytest.approx([0.1, 0, 0, 0], abs=1e-15)
    assert line(boosting.fit(X[:1], [4], family="poisson")) == pytest.approx([np.log(4), 0, 0, 0])


def test_every_form_of_the_same_data_gives_the_same_fit():
    assert list(boosting.fit(FRAME, Y).coef) == ["a", "b", "c", "g[v]", "g[w]"]
    fit = functools.partial(boosting.fit, step_length="gradient")  # which codes g as formulaic does
    model = fit(FRAME, Y)
    y, matrix = formulaic.model_matrix("y ~ a + b + c + g", FRAME.assign(y=Y))
    assert_allclose(np.delete(line(fit(matrix, y)), 1), line(model))
    array = matrix.to_numpy()[:, 1:]
    for same in (pl.from_pandas(FRAME), np.asfortranarray(array), array.tolist()):
        assert_allclose(line(fit(same, Y[:, None])), line(model))
    later = FRAME[FRAME.g != "u"].iloc[::-1, ::-1]
    assert_array_equal(model.predict(later), model.predict(FRAME)[later.index])


def test_float32_and_integer_arrays():
    whole = np.round(10 * X)
    expected = line(boosting.fit(whole, Y))
    assert_array_equal(line(boosting.fit(whole.astype(int), Y)), expected)
    assert_allclose(line(boosting.fit(jnp.asarray(whole, "float32"), Y)), expected, rtol=1e-4)
    for unit in (1e-25, 1e25):
        scaled = boosting.fit((unit * whole).astype(np.float32), unit * Y)
        assert_allclose(scaled.slopes, expected[1:], rtol=1e-4)
    codes = np.abs(whole).astype(np.uint8)
    assert_array_equal(line(boosting.fit(codes, Y)), line(boosting.fit(1.0 * codes, Y)))


def test_binomial_labels():
    expected = boosting.fit(X, 1 * (Y > 0), family="binomial").predict(X)
    for y in (Y > 0, np.where(Y > 0, "yes", "no"), np.where(Y > 0, 1, -1)):
        model = boosting.fit(X, y, family="binomial")
        assert_array_equal(model.predict(X), expected)
        assert list(model.classes) == sorted(set(y.tolist()))
    assert str(boosting.fit(X, pd.Series(Y > 0), family="binomial").classes) == "(False, True)"


def test_at_is_a_shorter_fit_and_leaves_the_model_alone():
    model, short = boosting.fit(FRAME, Y), boosting.fit(FRAME, Y, steps=30)
    assert (line(model.at(30)), model.at(30).selected) == (line(short), short.selected)
    assert model.steps == len(model.risk) - 1 == 100
    assert sum(model.importance().values()) == pytest.approx(model.risk[0] - model.risk[-1])
    with pytest.raises(dataclasses.FrozenInstanceError):
        model.intercept = 0
    with pytest.raises(ValueError, match="read-only"):
        model.risk[0] = 0
    with pytest.raises(ValueError, match="at most the 100"):
        model.at(101)


@pytest.fixture(scope="module")
def additive():
    learners = {"a": spline(), "c": spline(), "g": categorical()}
    y = np.where(Y + (FRAME.g == "v") > 0, "sí", "no")
    return boosting.fit(FRAME, y, family="binomial", learners=learners, steps=200)


def test_effects_add_up_to_the_prediction(additive):
    total = additive.intercept + sum(additive.effect(name, FRAME[name]) for name in FRAME)
    assert_allclose(total, additive.predict(FRAME, scale="link"))
    assert list(additive.coef) == ["b", "g[v]", "g[w]"]
    assert all(word in str(additive) for word in ("binomial", "200 steps", "spline", "factor"))


def test_files_and_pickles_give_the_same_model(additive, tmp_path):
    additive.save(tmp_path / "model")
    for copy in (jaxgd.load(tmp_path / "model"), pickle.loads(pickle.dumps(additive))):
        assert_array_equal(copy.at(50).predict(FRAME), additive.at(50).predict(FRAME))
        assert (str(copy), copy.selected) == (str(additive), additive.selected)
        assert copy.classes == ("no", "sí")


def test_a_first_level_that_won_is_reported_through_the_contrasts(tmp_path):
    model = boosting.fit(FRAME[["g"]], 2.0 * (FRAME.g == "u"), steps=300)
    assert model.selected[0] == "g[u]"
    assert_allclose(line(model), [2, -2, -2])
    assert all(word in str(model) for word in ("g[u]", "reference", "g[v]", "g[w]"))
    model.save(tmp_path / "model")
    assert str(jaxgd.load(tmp_path / "model").at(5)) == str(model.at(5))


def test_a_model_holds_no_rows():
    small, large = boosting.fit(X[:20], Y[:20]), boosting.fit(X, Y)
    assert len(pickle.dumps(small)) == len(pickle.dumps(large))


def test_damaged_and_newer_files_are_refused(additive, tmp_path):
    additive.save(path := tmp_path / "model")
    whole = path.read_bytes()
    storage.write(path, additive.KIND, 9, {}, {})
    newer = path.read_bytes()
    for content, message in [
        (whole[:-9], "damaged"),
        (whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:], "checksum"),
        (pickle.dumps(additive), "not saved by jaxgd"),
        (newer, "version 9.*Upgrade"),
    ]:
        path.write_bytes(content)
        with pytest.raises(ValueError, match=message):
            jaxgd.load(path)


def test_a_ridge_stops_a_factor_with_many_levels_from_being_favoured():
    frame = pd.DataFrame({"a": X[:, 0], "id": np.arange(150) % 8 * 100})
    y = 0.2 * X[:, 0] + np.random.default_rng(3).normal(size=150)
    plain, ridged = (boosting.fit(frame, y, learners={"id": categorical(df)}) for df in (None, 1))
    assert ridged.selected.count("id") > 0
    assert plain.importance()["id"] > ridged.importance()["id"]
    limit = boosting.fit(frame[["id"]], y, learners={"id": categorical()}, steps=1, rate=1)
    assert_allclose(limit.predict(frame), pd.Series(y).groupby(frame["id"]).transform("mean"))


def test_ctrl_c_hands_over_the_model_so_far(monkeypatch):
    end_chunk = Driver.end_chunk

    def interrupt(driver, step):
        end_chunk(driver, step)
        if step > 20:
            os.kill(os.getpid(), signal.SIGINT)

    with monkeypatch.context() as patch, pytest.raises(jaxgd.Interrupted) as caught:
        patch.setattr(Driver, "end_chunk", interrupt)
        boosting.fit(X, Y, steps=10**6)
    model = caught.value.result
    assert 20 < model.steps < 2000
    assert line(model) == line(boosting.fit(X, Y, steps=model.steps))


def test_progress(capsys):
    boosting.fit(X, Y, progress=True)
    assert "100/100" in capsys.readouterr().err


def test_more_steps_and_more_calls_compile_nothing_and_leave_nothing(compilations):
    def fits(steps):
        return [boosting.fit(X, Y > 0, family=x, steps=steps) for x in ("gaussian", "binomial")]

    fits(5)
    gc.collect()
    before = len(jax.live_arrays())
    with compilations() as seen:
        models = [fits(steps) for steps in (1, 10, 100, 3000)]
    assert (seen, len(jax.live_arrays()), len(models)) == ([], before, 4)


NAN = np.where(np.arange(150)[:, None] < [0, 2, 0], np.nan, X)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"X": NAN}, ValueError, "column 'x1' of X has 2 missing"),
        ({"X": NAN, "weights": np.arange(150) > 5}, ValueError, "column 'x1' of X has 2 missing"),
        ({"X": NAN, "learners": {"x1": spline()}}, ValueError, "column 'x1' of X has 2 missing"),
        ({"X": X * 1e200}, ValueError, "column 'x0' of X is too large"),
        ({"X": X * 1e-200}, ValueError, "column 'x0' of X is too large or small"),
        ({"X": FRAME.assign(id=FRAME.a.map("p{}".format))}, ValueError, "'id'.*different text"),
        ({"X": {"a": 1.5, "g": "west"}}, ValueError, "'a' of X must be a list of values, got 1.5"),
        ({"y": NAN[:, 1]}, ValueError, "y has 2 missing"),
        ({"y": Y[1:]}, ValueError, "X has 150 rows, but y has 149"),
        ({"X": FRAME, "y": pd.Series(Y)[::-1]}, ValueError, "index of y differs"),
        ({"weights": -np.ones(150)}, ValueError, "weights must not be negative"),
        ({"weights": np.zeros(150)}, ValueError, "weights are all zero"),
        ({"family": "binomial"}, ValueError, "two classes"),
        ({"family": "poisson"}, ValueError, "y must be at least 0"),
        ({"family": "cox"}, TypeError, r"\(time, event\)"),
        (
            {"y": np.abs(Y), "family": "poisson", "start": 1e3},
            ValueError,
            "not finite at the start",
        ),
        ({"steps": -1}, ValueError, "steps must be a whole number"),
        ({"steps": "bic"}, ValueError, "steps.*'aic', 'cv', got 'bic'"),
        ({"steps": 2e9}, ValueError, "A path of 2,000,000,000 steps would take [0-9.]+ GB"),
        ({"step_length": "exact"}, ValueError, "step_length must be one of 'newton', 'gradient'"),
        ({"rate": 0}, ValueError, "rate must be above 0"),
        ({"rate": 2}, ValueError, "at most 1"),
        ({"start": np.nan}, ValueError, "start must be finite"),
        ({"learners": {"x9": spline()}}, ValueError, "no column 'x9'"),
        ({"learners": {"x0": spline}}, TypeError, r"learners\['x0'\] must be"),
        ({"learners": {"x0": spline(10**6)}}, ValueError, "would take [0-9.,]+ GB"),
        ({"X": FRAME, "learners": {"g": spline()}}, ValueError, "column 'g' of X holds categories"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        boosting.fit(**{"X": X, "y": Y, **options})


def test_it_cannot_be_traced():
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda X: boosting.fit(X, Y).intercept)(X)


def test_later_calls_need_the_offset_and_the_weights():
    ones = np.ones(150)
    model = boosting.fit(X, Y, weights=ones, offset=ones)
    with pytest.raises(ValueError, match="predict needs offset="):
        model.predict(X)
    with pytest.raises(ValueError, match="aic needs weights="):
        boosting.aic(model, X, Y, offset=ones)
    with pytest.raises(ValueError, match="aic needs offset="):
        boosting.aic(model, X, Y, weights=ones)
