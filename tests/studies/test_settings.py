"""Settings that go to the objective, the start and the run, against loops in NumPy."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._studies import tuning
from tests.studies.problems import (
    CURVATURES,
    X,
    Y,
    any_winner,
    assert_same_study,
    bowl,
    descended,
    random_start,
    rates,
    squared_error,
)

pytestmark = any_winner


def ridge(w, batch, *, l2):
    return squared_error(w, batch) + l2 * jnp.sum(w**2)


def scaled_start(key, *, scale=1.0, size=3):
    return scale * np.resize(random_start(key), size)


def by_hand(w, rate_at, steps, batch_size=10, l2=0.0):
    """Descent on the first 40 rows in their order, and then the error on the others."""
    for step in range(steps):
        rows = (step * batch_size + np.arange(batch_size)) % 40
        w = w - rate_at(step) * (2 * X[rows].T @ (X[rows] @ w - Y[rows]) / batch_size + 2 * l2 * w)
    return np.mean((X[40:] @ w - Y[40:]) ** 2)


IN_ORDER = {"data": (X[:40], Y[:40]), "validation": (X[40:], Y[40:]), "sampling": "sequential"}


def test_the_rule_the_objective_and_the_start_are_swept_in_one_compilation(compilations, tmp_path):
    def sweep(fun=ridge, x0=scaled_start):
        grid = rates(0.02, 0.1) | {"l2": [0, 0.5], "scale": [0.1, 3.0]}
        options = {"steps": 8, "batch_size": 10, "seeds": 2, "test_seeds": 6, **IN_ORDER}
        return jaxgd.sweep(
            fun, x0, optax.sgd, grid, validation_loss=squared_error, checkpoint=tmp_path, **options
        )

    random_start(jax.random.key(0))
    with compilations() as seen:
        study = sweep()
    assert len(seen) == 1
    for table in (study.table(), study.table(test=True)):
        rows = zip(table["learning_rate"], table["l2"], table["scale"], table["seed"], strict=True)
        expected = [
            by_hand(scale * random_start(jax.random.key(seed)), lambda _, r=rate: r, 8, l2=l2)
            for rate, l2, scale, seed in rows
        ]
        assert_allclose(table["value"], expected, rtol=1e-9)

    again = sweep()
    assert_same_study(again, study)
    assert_array_equal(again.table()["seconds"], study.table()["seconds"])
    with pytest.raises(ValueError, match="other code or constants"):
        sweep(fun=lambda w, batch, *, l2: ridge(w, batch, l2=2 * l2))
    with pytest.raises(ValueError, match="ran from another start"):
        sweep(x0=lambda key, *, scale: scaled_start(key, scale=min(scale, 2)))


def test_batch_size_and_steps_set_the_run_and_reach_the_rule():
    def decayed(steps, batch_size):
        return optax.sgd(lambda t: batch_size / 200 * (1 - t.astype(float) / steps))

    points = [{"batch_size": 20}, {"batch_size": 10, "steps": 5}]
    study = jaxgd.sweep(squared_error, np.zeros(3), decayed, points, epochs=3, **IN_ORDER)
    table = study.table()
    assert_array_equal(table["steps"], [6, 5])
    expected = [
        by_hand(np.zeros(3), lambda t: 0.1 * (1 - t / 6), 6, batch_size=20),
        by_hand(np.zeros(3), lambda t: 0.05 * (1 - t / 5), 5),
    ]
    assert_allclose(table["value"], expected, rtol=1e-9)


@pytest.mark.filterwarnings("error::jaxgd.ConvergenceWarning")
def test_a_finished_rule_takes_settings_and_the_longest_run_is_at_no_edge(tmp_path):
    study = jaxgd.sweep(bowl, np.ones(3), optax.sgd(0.5), {"steps": [2, 7]}, checkpoint=tmp_path)
    assert_allclose(study.table()["value"], [descended(1, 0.5, 2), descended(1, 0.5, 7)])
    assert study.best.settings == {"steps": 7}
    assert jaxgd.plot.study(study, "setting_steps").get_xlabel() == "steps"


def test_a_start_may_change_its_shape():
    grid = {"size": [2, 5], "scale": [1, 2]}
    study = jaxgd.sweep(lambda x: jnp.sum(x**2), scaled_start, optax.sgd(0.25), grid, steps=2)
    for each in study.candidates:
        assert_allclose(each.result.params, scaled_start(jax.random.key(0), **each.settings) / 4)


def test_without_data_a_validation_loss_scores_the_runs_and_their_curves():
    def pulled(x, centre, *, pull):
        return bowl(x - centre) + pull * jnp.sum(x**2) / 2

    def distance(x, centre):
        return jnp.sum((x - 0.8 * centre) ** 2)

    options = {"steps": 100, "args": (np.ones(3),), "validation_loss": distance}
    study = jaxgd.sweep(pulled, np.zeros(3), optax.sgd(0.5), {"pull": [0, 0.05, 1]}, **options)
    assert study.best.settings == {"pull": 0.05} and "validation loss" in str(study)
    for each in study.candidates:
        total, history = CURVATURES + each.settings["pull"], each.result.history
        path = CURVATURES / total * (1 - (1 - 0.5 * total) ** history.validation_step[:, None])
        assert_allclose(history.validation, np.sum((path - 0.8) ** 2, 1), rtol=1e-9)
        assert each.value == pytest.approx(history.validation[-1]) and history.params is None


def with_rate(x, *, learning_rate=0.0, scale=0.0):
    return bowl(x) + learning_rate + scale


def test_a_keyword_that_is_bound_gives_way():
    fun = functools.partial(with_rate, learning_rate=1.0)
    study = jaxgd.sweep(fun, np.ones(3), optax.sgd, rates(0.5), steps=2)
    assert study.best.value == pytest.approx(descended(1, 0.5, 2) + 1)


@pytest.mark.parametrize(
    ("fun", "settings", "options", "message"),
    [
        (bowl, {"sclae": 1}, {}, "unexpected keyword argument 'sclae'. Nothing else takes it"),
        (lambda x, l2=0: bowl(x), {"l2": 1}, {}, "'l2'.*keyword-only parameter of the objective"),
        (bowl, {"batch_size": 4}, {}, "batch_size if there is data"),
        (with_rate, {}, {}, "'learning_rate' .* by the rule's function and by the objective"),
        (
            lambda x, *, scale: bowl(x),
            {"scale": 1},
            {},
            "by the objective and by the function that makes x0",
        ),
        (lambda x, *, steps=1: bowl(x), {"steps": 3}, {}, "by the objective and by the run itself"),
        (lambda x, *, l2: bowl(x), {"l2": [0, 1]}, {}, "'l2' .* Give a validation_loss"),
        (bowl, {"steps": [3, 0]}, {}, "the setting 'steps' of 'bad' must be a whole number"),
        (bowl, {"steps": 3}, {"steps": None}, "needs the budget of each run"),
        (bowl, {}, {"patience": 2}, "patience was given without data"),
        (bowl, {}, {"patience": 2, "data": X}, "patience was given without validation"),
        (bowl, {}, {"validation": bowl, "data": X}, "only train takes a function"),
    ],
)
def test_a_bad_setting_is_refused_before_any_run(monkeypatch, fun, settings, options, message):
    monkeypatch.setattr(tuning, "run_groups", lambda *_: pytest.fail("a group was run"))
    rules = {"good": optax.sgd(0.1), "bad": (optax.sgd, rates(0.1) | settings)}
    with pytest.raises((TypeError, ValueError), match=message):
        jaxgd.compare(fun, scaled_start, rules, **{"steps": 2} | options)


def test_starts_of_two_precisions_are_refused():
    def start(key, *, dtype):
        return np.ones(3, dtype)

    with pytest.raises(ValueError, match="a study has one precision"):
        jaxgd.sweep(bowl, start, optax.sgd(0.1), {"dtype": [np.float32, np.float64]}, steps=2)


def test_injected_hyperparameters_are_in_the_history_of_batch_runs():
    grid = rates(0.25, 0.5) | {"momentum": 0.5}
    study = jaxgd.sweep(bowl, np.ones(3), optax.inject_hyperparams(optax.sgd), grid, steps=3)
    for each in study.candidates:
        metrics = each.result.history.metrics
        assert {key: list(x) for key, x in metrics.items()} == {
            key: [x] * 4 for key, x in each.settings.items()
        }


def test_injected_hyperparameters_are_those_of_trains_log(tmp_path):
    def make(peak, steps):
        return optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(peak, 0, steps))

    def loss(w, batch):
        return squared_error(w, batch), {"size": jnp.sum(w**2)}

    options = {"batch_size": 10, "steps": 8, "has_aux": True, "record_every": 2}
    study = jaxgd.sweep(loss, np.zeros(3), make, {"peak": [0.1, 0.2]}, data=(X, Y), **options)
    study.save(tmp_path / "study")
    logged = []
    jaxgd.train(
        loss, np.zeros(3), (X, Y), make(0.2, 8), log=lambda _, x: logged.append(x), **options
    )
    metrics = jaxgd.load(tmp_path / "study").candidates[1].result.history.metrics
    assert set(metrics) == {"size", "learning_rate"}
    for name, column in metrics.items():
        assert_allclose(column, [x[name] for x in logged], rtol=1e-6)
    assert_allclose(metrics["learning_rate"][1:], 0.2 * (1 - np.array([1, 3, 5, 7]) / 8), rtol=1e-6)
