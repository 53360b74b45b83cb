"""Runs that go uphill or meet NaN, made eagerly, under `jit` and in a study."""

import warnings

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from jaxgd import ConvergenceWarning, Status
from jaxgd._jax.launch import run_once
from jaxgd._train import stepper
from tests.train.problems import batches_of, plain_sgd, regression, squared_error

X, Y = DATA = regression(640, dtype=np.float32)


def eagerly(loss, x0, data, rule, **options):
    """The result, and the text of the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = jaxgd.train(loss, x0, data, rule, **options)
    return result, " ".join(str(each.message) for each in caught)


def under_jit(loss, x0, data, rule, **options):
    """Unlike `jax.jit`, `run_once` shares a compilation among cases that differ only in arrays."""
    return run_once(lambda x0: jaxgd.train(loss, x0, data, rule, **options), x0), None


def in_a_study(loss, x0, data, rule, **options):
    if "state" in options:
        options["validation_loss"] = lambda *args, state: loss(*args, state=state)[0]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        study = jaxgd.compare(loss, x0, {"rule": rule}, data=data, **options)
    return study.candidates[0].result, " ".join(str(each.message) for each in caught)


every_way = pytest.mark.parametrize("train", [eagerly, under_jit, in_a_study])


def log_loss(w, batch):
    return optax.sigmoid_binary_cross_entropy(batch[0] @ w, batch[1]).mean()


def full_loss(w, data=DATA):
    return np.mean((np.float64(data[0]) @ np.asarray(w) - data[1]) ** 2) / 2


@every_way
@pytest.mark.parametrize("total, scale", [(5, 1), (-3000, 1), (5, 100)])
def test_a_min_max_run_keeps_its_answer(train, total, scale):
    case = jnp.array([total, 0.05 / scale**2, -0.005 * scale**2])

    def lagrangian(p, x):
        return jnp.mean((x @ p["w"]) ** 2) + p["price"] * (p["w"].sum() - case[0])

    rates = {"w": optax.sgd(lambda _: case[1]), "price": optax.sgd(lambda _: case[2])}
    rule = optax.partition(rates, {name: name for name in rates})
    x0 = {"w": jnp.zeros(3), "price": jnp.zeros(())}
    result, warned = train(lagrangian, x0, scale * X, rule, steps=3000)
    assert result.status == Status.MAX_STEPS and not warned and not result.worsened
    assert result.params["w"].sum() == pytest.approx(total, rel=0.05)


@every_way
@pytest.mark.parametrize("rate, steps", [(2.0, 40), (2.3, 6)])
def test_ending_worse_than_the_start_is_told(train, rate, steps):
    options = {"steps": steps, "batch_size": 640}
    result, warned = train(squared_error, jnp.zeros(3), DATA, optax.sgd(rate), **options)
    path, _, _ = plain_sgd(DATA, rate, [np.arange(640)] * steps)
    assert 3 < full_loss(path[-1]) / full_loss(path[0]) < 1e4
    assert_allclose(result.params, path[-1], rtol=1e-3)
    assert result.status == Status.MAX_STEPS and result.worsened
    assert "well above its value at the start" in result.message
    assert warned is None or "well above its" in warned


@every_way
@pytest.mark.parametrize("jump, rate, after", [(3000, 30, 3), (400, 300, 2)])
def test_a_blow_up_in_the_last_few_steps_is_told(train, jump, rate, after):
    rule = optax.sgd(lambda step: jnp.where(step < jump, 0.05, rate))
    data = X, X @ np.float32([1, 2, 3]) + np.float32(0.005) * np.sin(np.arange(640, dtype="f4"))
    result, warned = train(squared_error, jnp.zeros(3), data, rule, steps=jump + after)
    assert result.recent_loss < result.history.value[0]
    assert full_loss(result.params, data) > 2 * full_loss(np.zeros(3), data)
    assert result.worsened and (warned is None or "well above its" in warned)


def test_a_loss_with_a_bounded_gradient_is_told_too_and_again_on_a_repeat(tmp_path):
    labels = np.random.default_rng(1).integers(2, size=640)
    for _ in range(2):
        with pytest.warns(ConvergenceWarning, match="well above its value at the start"):
            jaxgd.train(log_loss, jnp.zeros(3), (X, labels), optax.sgd(100.0), checkpoint=tmp_path)


@pytest.mark.parametrize("train", [eagerly, under_jit])
def test_a_few_lucky_rows_at_the_end_do_not_hide_a_worse_run(train):
    data = X, np.float32(X.sum(1) + np.random.default_rng(1).logistic(size=640) > 0)
    for seed in range(10):
        options = {"batch_size": 1, "steps": 60, "seed": seed}
        result, _ = train(log_loss, jnp.zeros(3), data, optax.sgd(20.0), **options)
        assert log_loss(result.params, data) > 3 * np.log(2) and result.worsened


@pytest.mark.parametrize("seed", range(10))
def test_noise_around_the_minimum_is_not_worse_than_the_start(seed):
    best = jnp.asarray(np.linalg.lstsq(X, Y)[0])
    options = {"batch_size": 1, "steps": 40, "seed": seed}
    assert not jaxgd.train(squared_error, best, DATA, optax.sgd(0.01), **options).worsened


@every_way
@pytest.mark.parametrize("jump, rate, steps", [(3000, 10, 4000), (700, 3, 730), (100, 50, 200)])
def test_a_late_blow_up_returns_a_point_from_shortly_before(train, jump, rate, steps):
    slow = 6 / jump  # the loss is still falling, by a factor of e^12 in all
    data = X, X @ np.float32([1, 2, 3])
    rule = optax.sgd(lambda step: jnp.where(step < jump, slow, rate))
    result, _ = train(squared_error, jnp.zeros(3), data, rule, steps=steps)
    path, _, _ = plain_sgd(data, slow, batches_of(640, 32, jump))
    assert result.status == Status.DIVERGED
    assert full_loss(result.params, data) < 1.01 * full_loss(path[-min(65, jump // 2)], data)


@pytest.mark.parametrize("replayed_bytes", [0, 2**22])
def test_a_late_blow_up_of_a_stream_or_a_large_model(monkeypatch, replayed_bytes):
    monkeypatch.setattr(stepper, "_REPLAYED_BYTES", replayed_bytes)
    y = X @ np.float32([1, 2, 3])
    batches = ((X[rows], y[rows]) for rows in batches_of(640, 32, 1000))
    rule = optax.sgd(lambda step: jnp.where(step < 900, 0.005, 10))
    options = {"steps": 1000, "record_every": 10, "callback": lambda _: None}
    result, _ = eagerly(squared_error, jnp.zeros(3), batches, rule, **options)
    path, _, _ = plain_sgd((X, y), 0.005, batches_of(640, 32, 900))
    assert full_loss(result.params, (X, y)) < 1.01 * full_loss(path[-81], (X, y))


@every_way
def test_a_finite_blow_up_keeps_its_last_point_too(train):
    result, _ = train(squared_error, jnp.zeros(3), DATA, optax.sgd(4.0), steps=12)
    assert result.status == Status.DIVERGED and not result.params.any()
    assert_allclose(result.last_params, plain_sgd(DATA, 4, batches_of(640, 32, 12))[0][-1], 1e-3)


@every_way
@pytest.mark.parametrize(
    "bad, rule", [(np.nan, optax.sgd(0.05)), (np.inf, optax.apply_if_finite(optax.sgd(0.05), 9))]
)
def test_a_model_state_that_stops_being_finite_is_a_divergence(train, bad, rule):
    def loss(w, batch, state):
        count, mean = state
        return squared_error(w, batch), (count + 1, mean + jnp.where(count == 300, bad, 1))

    result, warned = train(loss, jnp.zeros(3), DATA, rule, steps=500, state=(0, jnp.zeros(2)))
    assert (result.status, result.steps) == (Status.DIVERGED, 301)
    assert result.state[0] == result.state[1][0] > 40 and full_loss(result.params) < 0.01
    assert train is not eagerly or "in the model state" in warned


@every_way
def test_a_model_state_may_start_from_infinity_or_nan(train):
    def loss(w, batch, state):
        value = squared_error(w, batch)
        return value, (jnp.minimum(state[0], value), state[1])

    result, _ = train(loss, jnp.zeros(3), DATA, optax.sgd(0.1), steps=50, state=(np.inf, np.nan))
    assert result.status == Status.MAX_STEPS and result.state[0] < 0.1


@pytest.mark.parametrize("patience, steps", [(None, 200), (3, 60)])
def test_a_validation_loss_of_nan_is_named_and_uses_up_patience(patience, steps):
    options = {"validation": DATA, "validation_loss": lambda w, _: jnp.log(-1 - w @ w)}
    with pytest.warns(ConvergenceWarning, match="validation loss was NaN"):
        result = jaxgd.train(
            squared_error,
            jnp.zeros(3),
            DATA,
            optax.sgd(0.1),
            epochs=10,
            patience=patience,
            **options,
        )
    assert result.steps == steps and full_loss(result.params) < 0.01


def test_the_best_point_is_from_before_the_validation_loss_turned_nan():
    options = {"validation_loss": lambda p, _: jnp.sqrt(4.5 - p), "validate_every": 1}
    rows = np.zeros(4)
    with pytest.warns(ConvergenceWarning, match="first at step 5"):
        result = jaxgd.train(
            lambda p, _: -p,
            0.0,
            rows,
            optax.sgd(1.0),
            steps=99,
            validation=rows,
            patience=2,
            **options,
        )
    assert (result.params, result.last_params, result.steps) == (4, 6, 6)


def test_a_study_names_a_validation_loss_of_nan():
    options = {"validation": DATA, "validation_loss": lambda w, _: jnp.log(-1 - w @ w), "steps": 5}
    _, warned = in_a_study(squared_error, jnp.zeros(3), DATA, optax.sgd(0.1), **options)
    assert "validation loss of rule is NaN" in warned


@pytest.mark.parametrize(
    "rule",
    [
        optax.MultiSteps(optax.sgd(0.5), 8),
        optax.MultiSteps(optax.sgd(0.5), 21),
        optax.chain(optax.sgd(0.05), optax.apply_every(9)),
    ],
)
def test_patience_waits_for_a_rule_that_accumulates(rule, tmp_path):
    options = {"batch_size": 320, "validation": DATA, "patience": 3, "checkpoint": tmp_path}
    for epochs in (17, 150):
        result = jaxgd.train(squared_error, jnp.zeros(3), DATA, rule, epochs=epochs, **options)
    assert_allclose(result.params, [1, 2, 3], atol=0.02)


def test_patience_still_ends_a_run_that_accumulates():
    options = {"batch_size": 320, "validation": (X, -Y), "patience": 3, "epochs": 99}
    rule = optax.MultiSteps(optax.sgd(0.5), 8)
    assert jaxgd.train(squared_error, jnp.zeros(3), DATA, rule, **options).steps == 24


@pytest.mark.parametrize(
    "rule, options",
    [
        (optax.MultiSteps(optax.sgd(0.5), 30), {}),
        (optax.sgd(lambda i: 0.1 * (i > 99)), {"validation": DATA, "patience": 3, "epochs": 9}),
    ],
)
def test_a_run_that_ends_before_its_first_update_warns(rule, options):
    with pytest.warns(ConvergenceWarning, match="before any update"):
        jaxgd.train(squared_error, jnp.zeros(3), DATA, rule, **options)


@pytest.mark.parametrize("record_every", [None, 1000])
def test_the_printed_result_shows_the_recent_loss(record_every):
    x = np.float64(X)
    data, chosen = (x, x @ [1, 2, 3]), list(batches_of(640, 32, 400))
    batches = ((data[0][rows], data[1][rows]) for rows in chosen)
    result = jaxgd.train(
        squared_error, np.zeros(3), batches, optax.sgd(0.04), record_every=record_every
    )
    losses = plain_sgd(data, 0.04, chosen)[1]
    assert result.train_loss == pytest.approx(losses.mean())
    assert result.recent_loss == pytest.approx(losses[-32:].mean(), rel=1e-6, abs=0)
    assert f"recent_loss={result.recent_loss:.6g}" in repr(result)
