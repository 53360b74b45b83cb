"""The number of steps that the default, the folds and the AIC choose."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from threadpoolctl import ThreadpoolController

import jaxgd
from jaxgd import boosting, families
from jaxgd.boosting import categorical, random, spline
from jaxgd.boosting._selection.degrees_of_freedom import Directions
from jaxgd.estimators import BoostingRegressor

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 3))
NOISE = RNG.normal(size=200)
Y = X[:, 0] - X[:, 1] / 2 + NOISE
WAVE = np.sin(2.5 * X[:, 0]) + NOISE / 5
SEARCHED_STEPS = "jaxgd.boosting._selection.steps.SEARCHED_STEPS"


@pytest.mark.parametrize(
    ("family", "y"),
    [
        ("gaussian", Y),
        ("gaussian", 2 * X[:, 0]),
        ("gaussian", np.ones(200)),
        ("binomial", Y > 0),
        ("binomial", X[:, 0] + 3 * np.sign(X[:, 0]) + NOISE * 3 > 0),
    ],
)
def test_a_fit_that_has_levelled_off_keeps_100_steps(family, y):
    assert boosting.fit(X, y, family=family).steps == 100


@pytest.mark.parametrize("trend", [0, 30])
def test_a_half_done_fit_goes_on_to_the_folds_choice(trend):
    y, truth = WAVE + trend * X[:, 1], np.sin(2.5 * X[:, 0]) + trend * X[:, 1]
    options = {"learners": {"x0": spline()}}
    model = boosting.fit(X, y, **options)
    assert model.steps == boosting.fit(X, y, steps="cv", **options).steps > 100
    error, early_error = (np.std(fit.predict(X) - truth) for fit in (model, model.at(100)))
    assert error < 0.1 and error < early_error / 2


def test_bands_and_the_estimators_follow_the_default_but_gradient_steps_do_not():
    options = {"learners": {"x0": spline()}}
    steps = boosting.fit(X, WAVE, **options).steps
    assert boosting.bands(X, WAVE, 2, **options).model.steps == steps
    assert BoostingRegressor(**options).fit(X, WAVE).model_.steps == steps
    assert boosting.fit(X, WAVE, step_length="gradient", **options).steps == 100


def test_a_growth_curve_reaches_the_youngest():
    age = np.linspace(0, 1, 200) ** 2 * 20
    truth = 38 + 12 * (1 - np.exp(-age / 2)) + age / 3
    model = boosting.fit({"age": age}, truth + 1.5 * NOISE, family="normal", learners=spline())
    assert model.at(100).predict({"age": [0]}) > 40
    assert model.predict({"age": [0]}) == pytest.approx(38, abs=0.7)
    assert model.predict({"age": [0]}, parameter="sigma") == pytest.approx(1.5, abs=0.3)


def test_random_intercepts_leave_room_for_the_slope_of_time():
    patient, time = np.divmod(np.arange(200), 4)
    y = 2 * RNG.normal(size=50)[patient] + 0.17 * time + NOISE / 4
    model = boosting.fit({"patient": patient, "time": time}, y, learners={"patient": random()})
    assert model.at(100).coef["time"] == 0
    assert model.coef["time"] == pytest.approx(0.17, abs=0.04)


def test_a_fit_of_noise_is_cut_short():
    assert boosting.fit(RNG.normal(size=(200, 40)), NOISE).steps < 30


def test_the_default_keeps_its_100_steps_where_folds_cannot_be_fitted():
    with pytest.warns(jaxgd.ConvergenceWarning, match="could not choose.*one class") as caught:
        model = boosting.fit(X, np.arange(200) == 0, family="binomial", rate=0.01)
    assert model.steps == 100 and caught[0].filename == __file__


def test_the_default_warns_at_the_cap_only_of_a_fit_that_is_far_from_done(monkeypatch):
    monkeypatch.setattr(SEARCHED_STEPS, (250,))
    with pytest.warns(jaxgd.ConvergenceWarning, match="cap of 250 steps") as caught:
        boosting.fit(X, Y, rate=0.001)
    assert caught[0].filename == __file__
    assert boosting.fit(X, Y, rate=0.02).steps > 200


@pytest.mark.parametrize(
    "family", ["gaussian", "huber", "laplace", "expectile", "normal", "gamma", "poisson", "tweedie"]
)
def test_no_cross_validated_choice_depends_on_the_units_of_y(family):
    rng = np.random.default_rng(list(family.encode()))
    is_positive = family in ("gamma", "poisson", "tweedie")
    for strength in (0.3, 0.8 if is_positive else 2):
        y = X @ rng.normal(size=3) * strength / 2 + rng.normal(size=200) / 2
        y = np.exp(y) if is_positive else y

        def choices(y):
            options = {"family": family, "rate": 0.05}
            models = (boosting.fit(X, y, steps=steps, **options) for steps in (None, "cv"))
            return [model.selected for model in models]

        expected = choices(y)
        powers = rng.uniform(6, 20, 2) * [-1, 1]
        # Rounding decides which side of a kink a row is on, so there y must keep its digits.
        for unit in 2 ** (np.round(powers) if family == "laplace" else powers):
            assert choices(unit * y) == expected


def student(y, mu, sigma):
    return jnp.log(sigma) + 5.5 * jnp.log1p(((y - mu) / sigma) ** 2 / 10)


@pytest.mark.parametrize(
    ("family", "learners", "spreads"),
    [
        ("normal", None, [1, 1, 1, 0.01]),
        ("normal", None, [1e-4, 1, 0.01, 1]),
        ("normal", categorical(), [0.001, 1, 1, 0.01]),
        ("normal", random(df=2), [1, 1, 1, 0.01]),
        (families.Distribution(student, {"mu": "identity", "sigma": "log"}), None, [1, 1, 1, 0.01]),
    ],
)
def test_a_quiet_group_does_not_hold_the_others_back(tmp_path, family, learners, spreads):
    levels, means = {"group": list("abcd")}, np.array([0, 1, 2, 0])
    frame = {"group": np.repeat(levels["group"], 50)}
    y = np.repeat(means, 50) + np.repeat(spreads, 50) * NOISE
    model = boosting.fit(frame, y, family=family, steps="cv", learners=learners)
    model.save(tmp_path / "model")
    fitted = jaxgd.load(tmp_path / "model").predict(levels, parameter="mu")
    assert_allclose((fitted - y.reshape(4, 50).mean(axis=1)) / spreads, 0, atol=0.15)
    assert_allclose(model.predict(levels, parameter="sigma"), spreads, rtol=0.25)


@pytest.mark.parametrize(("rows", "columns"), [(50, 2000), (100, 200)])
@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_aic_refuses_to_interpolate_wide_data(family, rows, columns):
    frame = np.random.default_rng(0).normal(size=(rows, columns))
    y = frame[:, 0] + NOISE[:rows]
    if family == "binomial":
        y = NOISE[:rows] > 0
    with pytest.raises(ValueError, match=f"learners for {rows} rows.*use steps='cv'"):
        boosting.fit(frame, y, family=family, steps="aic", rate=0.3)


def test_aic_warns_of_a_wide_gaussian_curve_with_no_minimum_and_keeps_one_that_has():
    rng = np.random.default_rng(0)
    frame = rng.normal(size=(50, 2000))
    y = frame[:, 0] + NOISE[:50]
    with pytest.warns(jaxgd.ConvergenceWarning) as caught:
        boosting.aic(boosting.fit(frame, y, steps=500), frame, y)
    assert any("use steps='cv'" in str(warning.message) for warning in caught)
    best = boosting.fit(frame[:, :55], y, steps="aic")
    longer = boosting.fit(frame[:, :55], y, steps=5000)
    assert boosting.aic(longer, frame[:, :55], y).best_steps == best.steps
    assert best.risk[-1] > 0.2


@pytest.mark.parametrize(
    ("family", "method"), [("gaussian", "corrected"), ("gaussian", "gmdl"), ("gamma", None)]
)
def test_a_dispersion_takes_up_the_scale_of_fractional_weights_in_the_aic(family, method):
    y = np.exp(Y / 2)
    weights = np.random.default_rng(1).uniform(0.5, 3, 200) * (NOISE < 1)
    model = boosting.fit(X, y, family=family, weights=weights, steps=1000)
    rows, found = np.count_nonzero(weights), boosting.aic(model, X, y, weights, method=method)
    for scale in (1e-4, 1000):
        scaled = boosting.aic(model, X, y, scale * weights, method=method)
        assert_allclose(scaled.values, found.values, rtol=1e-9)
    if method == "corrected":
        expected = np.log(model.risk[1:]) + (rows + found.df) / (rows - found.df - 2)
        assert_allclose(found.values, expected)
        assert boosting.fit(X, y, weights=1000 * weights, steps="aic").steps == found.best_steps


@pytest.mark.parametrize("unit", [1, 1e-5])
def test_the_aic_takes_poisson_weights_as_exposures(unit):
    rng = np.random.default_rng(1)
    exposure = rng.uniform(50, 200, 200)
    counts, exposure = rng.poisson(exposure * np.exp(X @ [0.1, 0.05, 0.03])), unit * exposure
    rates = boosting.fit(X, counts / exposure, family="poisson", weights=exposure, steps="aic")
    offset = boosting.fit(X, counts, family="poisson", offset=np.log(exposure), steps="aic")
    assert rates.steps == pytest.approx(offset.steps, rel=0.1)
    assert_allclose(rates.slopes, offset.slopes, atol=1e-3)


@pytest.mark.parametrize("family", ["binomial", "negative_binomial"])
def test_weights_that_are_nearly_whole_give_the_steps_of_repeated_rows(family):
    y, weights = Y > 0 if family == "binomial" else np.round(np.exp(Y)), 5 + np.arange(200) % 4
    whole, nearly = (
        boosting.fit(X, y, family=family, weights=weights + x, steps="aic") for x in (0, 1e-6)
    )
    assert nearly.steps == whole.steps


@pytest.mark.parametrize("family", ["gaussian", "binomial"])
def test_a_small_aic_takes_one_thread_so_that_busy_cores_cannot_stall_it(monkeypatch, family):
    blas, seen, products = (
        ThreadpoolController().select(user_api="blas"),
        set(),
        Directions.products,
    )

    def spy(*args):
        seen.update(library.num_threads for library in blas.lib_controllers)
        return products(*args)

    monkeypatch.setattr(Directions, "products", spy)
    with blas.limit(limits=2):
        boosting.fit(X, Y > 0, family=family, steps="aic")
        assert {library.num_threads for library in blas.lib_controllers} == {2}
    assert seen == {1}
