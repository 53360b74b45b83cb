"""Averages of long runs and of model state, and going on from the best point."""

import shutil
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxgd
from tests.train.problems import assert_same_bits, regression, squared_error


@pytest.mark.parametrize(("target", "decay"), [(1000, 0.9999), (37, 0.9999), (5e4, 0.999)])
def test_a_float32_average_reaches_the_iterates(target, decay):
    def loss(p, _):
        return (p - target) ** 2

    result = jaxgd.train(loss, jnp.zeros(()), None, optax.sgd(0.01), steps=300_000, average=decay)
    assert_allclose(result.params, target, rtol=3e-6)


def test_an_average_that_would_never_begin_is_refused():
    data, rule = regression(), optax.sgd(0.1)
    with pytest.raises(ValueError, match="average=100 leaves out all of the run's 50 steps"):
        jaxgd.train(squared_error, np.zeros(3), data, rule, steps=50, average=100)
    with pytest.warns(jaxgd.ConvergenceWarning, match="before the average was to begin"):
        jaxgd.train(squared_error, np.zeros(3), iter([data] * 3), rule, average=100)


def tracking(w, batch, *, state):
    value = squared_error(w, batch)
    lowest = jnp.minimum(state["lowest"], jnp.where(state["count"] > 1, value, jnp.inf))
    return value, {"count": state["count"] + 1, "copy": w, "lowest": lowest, "loss": value}


TRACKED = {"count": 0, "copy": np.zeros(3), "lowest": np.inf, "loss": 0}


def tracked_run(steps, average, **options):
    options |= {"steps": steps, "average": average, "state": TRACKED}
    return jaxgd.train(tracking, np.zeros(3), regression(), optax.sgd(0.1), **options)


@pytest.mark.parametrize("average", [True, 0.9, 0.999])
def test_floating_state_is_averaged_with_the_parameters(average, tmp_path):
    plain = tracked_run(12, False, record_params=True).history
    tracked_run(5, average, checkpoint=tmp_path)
    result = tracked_run(12, average, checkpoint=tmp_path)
    weights = float(average) ** np.arange(12)[::-1]
    assert_allclose(result.state["copy"], np.average(plain.params[:-1], 0, weights))
    assert_allclose(result.state["loss"], np.average(plain.value[1:], 0, weights), rtol=1e-6)
    assert result.state["count"] == 12 and np.isfinite(result.state["lowest"])
    assert_same_bits(result.state, tracked_run(12, average).state)
    restored = jaxgd.restore(tmp_path, np.zeros(3), state=TRACKED, which="average")
    assert_same_bits((restored.params, restored.state), (result.params, result.state))


def test_an_averaged_checkpoint_without_a_mean_of_the_state_resumes(tmp_path):
    # Written by 0.2.0, with `tracked_run(5, 0.999, checkpoint=...)`.
    shutil.copytree(Path(__file__).parent / "format-2-averaged", tmp_path / "run")
    opened = jaxgd.restore(tmp_path / "run", np.zeros(3), state=TRACKED, which="average")
    assert_allclose(opened.params, tracked_run(5, 0.999).params, rtol=1e-12)
    resumed, unbroken = tracked_run(12, 0.999, checkpoint=tmp_path / "run"), tracked_run(12, 0.999)
    assert_allclose(resumed.params, unbroken.params, rtol=1e-12)
    assert resumed.state["count"] == 12
    # Its saved state stands for the first five.
    copies = tracked_run(12, False, record_params=True).history.params[:-1]
    copies[:5] = copies[4]
    assert_allclose(resumed.state["copy"], np.average(copies, 0, 0.999 ** np.arange(12)[::-1]))


def test_an_average_suits_its_batch_statistics():
    rng = np.random.default_rng(0)
    x = np.float32(rng.normal(size=(512, 3)) + 5)
    data = x, (x - 5) @ np.float32([1, -1, 0.5])
    x0 = {"in": jnp.float32(rng.normal(size=(3, 8))), "out": jnp.zeros(8), "bias": jnp.zeros(())}

    def error(p, batch, mean, variance):
        normalised = (batch[0] @ p["in"] - mean) / jnp.sqrt(variance + 1e-5)
        return jnp.mean((normalised @ p["out"] + p["bias"] - batch[1]) ** 2)

    def loss(p, batch, *, state):
        hidden = batch[0] @ p["in"]
        seen = hidden.mean(0), hidden.var(0)
        return error(p, batch, *seen), optax.incremental_update(seen, state, 0.1)

    result = jaxgd.train(
        loss,
        x0,
        data,
        optax.adamw(0.01, weight_decay=0.1),
        steps=2000,
        average=0.999,
        state=(jnp.zeros(8), jnp.ones(8)),
        validation=data,
        validation_loss=lambda p, batch, *, state: error(p, batch, *state),
        validate_every=2000,
    )
    assert result.value < 0.05


def test_the_best_point_comes_with_its_own_rule_state(tmp_path):
    x, y = regression()

    def run(**options):
        options |= {"validation": (x, y / 2), "validate_every": 4}
        return jaxgd.train(squared_error, np.zeros(3), (x, y), optax.adam(0.1), **options)

    stopped = run(steps=100, patience=3, checkpoint=tmp_path)
    best_step = int(stopped.history.validation_step[stopped.history.validation.argmin()])
    assert 0 < best_step < stopped.steps
    at_best = run(steps=best_step)
    for result in (stopped, run(steps=100, patience=3, checkpoint=tmp_path)):
        assert_same_bits((result.params, result.rule_state), (at_best.params, at_best.rule_state))
    assert jax.tree.leaves(stopped.rule_state)[0] == best_step
