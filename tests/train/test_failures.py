"""Bad input is refused before a step, and a run that goes wrong says so."""

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxgd
from jaxgd._train.data import arrays
from tests.train.problems import regression, squared_error

X, Y = regression(100)
HOLED = np.where(np.arange(100) % 40 == 17, np.nan, Y)


def train(**changes):
    call = {"loss": squared_error, "x0": np.zeros(3), "data": (X, Y), "rule": optax.sgd(0.05)}
    return jaxgd.train(**call | changes)


@pytest.mark.parametrize(
    "changes, message",
    [
        ({"data": (X, Y[:99])}, r"data\[0\] has 100 rows, but data\[1\] has 99"),
        ({"data": (X[:0], Y[:0])}, "data is empty"),
        ({"data": ()}, "data is empty"),
        ({"data": iter([])}, "data is empty"),
        ({"data": (X, HOLED)}, r"data\[1\] has 3 missing values \(NaN\), the first in row 17"),
        ({"data": (X, np.ma.masked_invalid(HOLED))}, r"data\[1\] has 3 missing"),
        ({"data": (X, pd.Series(HOLED).astype("Float64"))}, r"data\[1\].*missing values"),
        ({"data": (X, Y.astype(str))}, r"data\[1\] must hold numbers"),
        ({"data": (X, np.float64(1))}, r"data\[1\] must have one row per example"),
        ({"data": (X, list(Y))}, "convert lists with np.asarray"),
        ({"data": [(X[:60], Y[:60]), (X[60:], Y[60:])]}, r"iter\(batches\)"),
        ({"data": "rows.csv"}, "data must be an array"),
        ({"data": np.broadcast_to(0.0, 2**31)}, "2,147,483,648 rows"),
        ({"data": (X, np.full(100, int(1.7e12))), "x0": jnp.zeros(3)}, r"data\[1\] holds 17000"),
        ({"data": (X, np.full(100, 1e60)), "x0": jnp.zeros(3)}, r"data\[1\] holds 1e\+60"),
        ({"validation": (X, HOLED)}, r"validation\[1\] has 3 missing"),
        ({"batch_size": 0}, "batch_size must be a whole number from 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        (
            {"data": np.zeros((1, 10**4)), "batch_size": 2**31 - 1, "sampling": "replace"},
            "batch_size would take",
        ),
        ({"steps": 2**31}, "steps must be a whole number"),
        ({"epochs": 2**30}, "4,294,967,296 steps"),
        ({"steps": 5, "epochs": 1}, "epochs or steps, not both"),
        ({"sampling": "random"}, "sampling must be one of"),
        ({"seed": 1.5}, "seed must be an integer or one PRNG key"),
        ({"x0": np.array([0, np.nan, 0])}, "x0 is not finite"),
        ({"loss": lambda w, batch: batch[0] @ w}, r"scalar, got an array of shape \(32,\)"),
        ({"loss": lambda w, batch: (w.sum(), 1)}, "has_aux=True"),
        ({"loss": lambda w, batch: jnp.log(w.sum())}, "the loss at x0 is not finite"),
        ({"loss": lambda w, batch: jnp.linalg.norm(w)}, "gradient.* is not finite"),
        ({"loss": lambda w, batch, state: w.sum(), "state": 0}, r"\(value, new_state\)"),
        ({"rule": optax.adam}, "call it first"),
        ({"rule": optax.contrib.dpsgd(0.1, 1.0, 0.1, 0)}, "dpsgd"),
        ({"rule": optax.adam(0.1), "rule_state": ()}, "rule_state does not belong"),
        ({"patience": 3}, "patience was given without validation"),
        ({"checkpoint_every": 3}, "checkpoint_every was given without checkpoint"),
        ({"validation": (X, Y), "keyed": True}, "validation_loss is required"),
        ({"validation": iter([(X, Y)])}, "can be read only once"),
        ({"data": iter([(X, Y)]), "epochs": 2}, "can be read only once"),
        ({"data": iter([(X, Y)]), "validation": (X, Y), "patience": 2}, "without validate_every"),
        ({"loss": lambda w, _: (w.sum(), {"tag": "a"}), "has_aux": True}, r"aux\['tag'\] is 'a'"),
        ({"microbatch": 0}, "microbatch must be a whole number"),
        ({"average": 1.5}, "average, as a decay, must be above 0 and below 1"),
        ({"average": 1.0}, "average, as a decay, must be above 0 and below 1"),
        ({"drop_last": True, "batch_size": 101}, "drop_last leaves no batch"),
        ({"data": None}, "data=None needs steps"),
        ({"log": []}, "log must be a function"),
        ({"log": lambda scalars: None}, r"callable as log\(step, scalars\)"),
        ({"validation": (X, Y), "validation_loss": lambda w, _: (w[0], 1)}, "got int as the"),
        ({"validation": (X, Y), "validation_loss": lambda w, _: {"a": 1}}, "a scalar, got dict"),
        (
            {"validation": (X, Y), "validation_loss": lambda w, _: (w[0], {"a": w})},
            r"but 'a' is float64 of shape \(3,\)",
        ),
        ({"devices": ["cpu"]}, "devices must be a list of JAX devices"),
        ({"trainable": False}, "holds no numbers to optimise"),
        (
            {"x0": np.zeros(10**6), "steps": 10**6, "record_every": 1, "record_params": True},
            r"would take 8,000\.\d GB",
        ),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        train(**changes)


def test_nan_is_allowed_for_a_loss_that_masks_it():
    def loss(w, batch):
        x, y = batch
        known = ~jnp.isnan(y)
        return squared_error(w, (x * known[:, None], jnp.nan_to_num(y)))

    result = train(loss=loss, data=(X, HOLED), allow_nan=True, epochs=60)
    np.testing.assert_allclose(result.params, [1, 2, 3], atol=0.05)


def test_data_too_large_to_check_first_is_checked_as_it_is_read(monkeypatch):
    monkeypatch.setattr(arrays, "CHECKED_FIRST_BYTES", 0)
    monkeypatch.setattr(arrays, "can_be_resident", lambda *_: False)
    with pytest.raises(ValueError, match=r"data\[1\] has a missing value \(NaN\) in row 17"):
        train(data=(X, HOLED), sampling="sequential")
    with pytest.raises(ValueError, match=r"data\[1\] holds 17000"):
        train(data=(X, np.full(100, int(1.7e12))), x0=jnp.zeros(3))


@pytest.mark.parametrize("steps, cause", [(3, "out of control"), (30, "out of"), (500, "NaN")])
def test_divergence_gives_a_finite_point_and_its_step(steps, cause):
    x = np.array([[100.0], [200.0], [300.0]])
    with pytest.warns(jaxgd.ConvergenceWarning, match=cause):
        result = train(x0=np.zeros(1), data=(x, 2 * x[:, 0]), rule=optax.sgd(0.1), steps=steps)
    assert result.status == jaxgd.Status.DIVERGED
    assert result.params == 0
    assert result.steps == min(steps, 43) and str(result.steps) in result.message


def test_a_late_divergence_keeps_a_good_point():
    rule = optax.sgd(lambda step: jnp.where(step < 3000, 0.05, 50.0))
    with pytest.warns(jaxgd.ConvergenceWarning):
        result = train(rule=rule, steps=5000)
    assert result.status == jaxgd.Status.DIVERGED
    np.testing.assert_allclose(result.params, [1, 2, 3], atol=0.05)


def test_one_wild_batch_is_no_divergence():
    y = np.append(Y[:-1], 1e4)
    result = train(data=(X, y), rule=optax.adam(0.1), batch_size=1, sampling="sequential")
    assert result.status == jaxgd.Status.MAX_STEPS


def test_a_rule_that_skips_bad_steps_is_left_to_do_so():
    y = np.append(Y[:-1], np.inf)
    result = train(data=(X, y), rule=optax.apply_if_finite(optax.sgd(0.1), 5), epochs=60)
    assert result.status == jaxgd.Status.MAX_STEPS
    np.testing.assert_allclose(result.params, [1, 2, 3], atol=0.05)


def test_half_precision_that_cannot_move_is_stalled():
    loss = lambda p, y: jnp.mean(jnp.abs(p - y))  # noqa: E731
    with pytest.warns(jaxgd.ConvergenceWarning, match="stopped changing"):
        result = train(loss=loss, x0=jnp.bfloat16(256), data=np.full(8, 300.0), steps=50)
    assert result.status == jaxgd.Status.STALLED


def test_rare_events_are_no_divergence():
    # The first and the last batch hold no event, so the start fits both of them exactly.
    y = np.where(np.arange(97) == 50, 100.0, 0.0)
    loss = lambda p, y: jnp.mean((p - y) ** 2)  # noqa: E731
    result = train(loss=loss, x0=0.0, data=iter(np.split(y, [32, 64, 96])))
    assert result.status == jaxgd.Status.MAX_STEPS and result.params > 0


def test_nan_is_seen_among_many_parameters():
    def loss(w, y):
        return w[0] + jnp.sqrt(w[40_000] ** 2 + y[0])

    options = {"loss": loss, "x0": jnp.zeros(2**16), "batch_size": 1, "sampling": "sequential"}
    with pytest.raises(ValueError, match=r"gradient.* is not finite"):
        train(data=np.float32([0, 1]), **options)
    with pytest.warns(jaxgd.ConvergenceWarning, match="NaN"):
        result = train(data=np.float32([1, 0]), **options)
    assert result.status == jaxgd.Status.DIVERGED and np.isfinite(result.params).all()
    assert np.isnan(result.history.grad_norm[-1])
