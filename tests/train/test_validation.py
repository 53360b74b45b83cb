import dataclasses
import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core.driver import Pacer
from tests.train.problems import batches_of, plain_sgd, regression, squared_error, untimed

DATA, HELD_OUT = regression(), regression(47, seed=1)


def run(**options):
    options = {"batch_size": 10, "validation": HELD_OUT, **options}
    return jaxgd.train(squared_error, np.zeros(3), DATA, optax.sgd(0.05), **options)


def held_out_loss(w):
    return np.mean((w @ HELD_OUT[0].T - HELD_OUT[1]) ** 2, axis=-1) / 2


@pytest.mark.parametrize("every, steps", [(None, [0, 11, 22, 25]), (10, [0, 10, 20, 25])])
def test_validation_is_the_mean_over_all_rows_at_each_check(every, steps):
    result = run(steps=25, validate_every=every)
    path, _, _ = plain_sgd(DATA, 0.05, batches_of(103, 10, 25))
    assert_array_equal(result.history.validation_step, steps)
    assert_allclose(result.history.validation, held_out_loss(path[steps]), rtol=1e-12)
    assert result.value == pytest.approx(held_out_loss(result.params), rel=1e-12)


@pytest.mark.parametrize("rows", [10, 20, 30])
def test_no_bit_of_a_validation_depends_on_where_the_clock_parts_it(monkeypatch, rows):
    monkeypatch.setattr(Pacer, "start_chunk", lambda _: 1000)
    whole = run(steps=25, validate_every=1)
    monkeypatch.setattr(Pacer, "start_chunk", lambda _: rows)
    assert_array_equal(run(steps=25, validate_every=1).history.validation, whole.history.validation)


def test_the_averaged_point_is_what_is_validated():
    result = run(epochs=2, average=True)
    assert result.value == pytest.approx(held_out_loss(result.params), rel=1e-12)


def test_validation_may_be_an_iterable_with_a_loss_and_shape_of_its_own():
    class Batches:
        def __iter__(self):
            return ({"y": y} for y in np.split(np.arange(10.0), [4, 8]))

    result = run(validation=Batches(), validation_loss=lambda w, batch: batch["y"].mean() + w[0])
    assert result.value == pytest.approx(4.5 + result.params[0], rel=1e-12)


@pytest.mark.parametrize("steps, status", [(100, "STOPPED"), (12, "MAX_STEPS")])
def test_patience_returns_the_best_point_with_its_state(steps, status):
    # The parameter rises by 1 a step, and validates best at 10.
    result = jaxgd.train(
        lambda p, _, state: (-p, state + 1),
        0.0,
        np.zeros(4),
        optax.sgd(1.0),
        steps=steps,
        state=0,
        validation=np.array([10.0]),
        validation_loss=lambda p, best, state: jnp.mean((p - best) ** 2),
        validate_every=2,
        patience=3,
    )
    assert (result.params, result.state, result.value) == (10, 10, 0)
    assert (result.status.name, result.steps) == (status, min(steps, 16))


def with_metrics(w, batch):
    errors = batch[0] @ w - batch[1]
    return squared_error(w, batch), {"near": jnp.mean(abs(errors) < 1), "bias": errors.mean()}


@pytest.mark.parametrize("as_aux", [False, True])
def test_metrics_are_means_over_all_rows_and_survive_a_resume(as_aux, tmp_path):
    loss, options = with_metrics, {"has_aux": True}
    if not as_aux:
        loss, options = squared_error, {"validation_loss": with_metrics}
    options |= {"batch_size": 10, "validation": HELD_OUT, "checkpoint": tmp_path}
    for steps in (13, 25):
        result = jaxgd.train(loss, np.zeros(3), DATA, optax.sgd(0.05), steps=steps, **options)
    path = plain_sgd(DATA, 0.05, batches_of(103, 10, 25))[0][[0, 11, 22, 25]]
    errors, metrics = path @ HELD_OUT[0].T - HELD_OUT[1], result.history.validation_metrics
    assert_allclose(metrics["bias"], errors.mean(1), rtol=1e-11)
    assert_allclose(metrics["near"], (abs(errors) < 1).mean(1), rtol=1e-6)


@pytest.mark.parametrize("steps, every", [(25, None), (150, 37), (20, 50)])
def test_validation_under_vmap_is_the_eager_one_until_a_lane_diverges(steps, every):
    def fit(rate):
        options = {"validation_loss": with_metrics, "validate_every": every, "steps": steps}
        rule = optax.sgd(rate, momentum=0.5)
        return jaxgd.train(
            squared_error, jnp.zeros(3), DATA, rule, batch_size=10, validation=HELD_OUT, **options
        )

    lanes, eager = jax.jit(jax.vmap(fit))(jnp.array([0.05, 1e9])), fit(0.05)
    eager = dataclasses.replace(eager, history=untimed(eager.history))
    healthy, diverged = (jax.tree.map(lambda x, i=i: x[i], lanes) for i in (0, 1))
    jax.tree.map(lambda a, b: assert_allclose(a, b, rtol=1e-3, atol=1e-5), healthy, eager)
    assert np.isnan(diverged.history.validation[1:]).all()
    assert (
        diverged.value == diverged.history.validation[0] and not diverged.rule_state[0].trace.any()
    )


def test_a_forced_resume_may_end_before_its_first_validation_is_due(tmp_path):
    run(steps=2, validation=None, checkpoint=tmp_path)
    result = run(steps=3, checkpoint=tmp_path, resume="force")
    assert result.value == pytest.approx(held_out_loss(result.params), rel=1e-12)


def test_a_closing_validation_that_becomes_a_regular_one_is_stored_once(tmp_path):
    for every in (11, 5):
        run(steps=5, validate_every=every, checkpoint=tmp_path)
    assert_array_equal(jaxgd.restore(tmp_path, np.zeros(3)).history.validation_step, [0, 5])


def test_validation_takes_no_more_rows_at_once_than_a_microbatch():
    def score(w, batch):
        assert len(batch[1]) <= 4
        return squared_error(w, batch), {"y": batch[1].mean(), "one": 1}

    result = run(steps=2, microbatch=4, validation_loss=score)
    assert result.value == pytest.approx(held_out_loss(result.params), rel=1e-12)
    metrics = result.history.validation_metrics
    assert_allclose([metrics["y"][-1], metrics["one"][-1]], [HELD_OUT[1].mean(), 1], rtol=1e-6)


def test_a_finished_run_frees_its_arrays_without_the_garbage_collector(tmp_path):
    gc.collect()
    gc.disable()
    try:
        before = len(jax.live_arrays())
        run(steps=25, checkpoint=tmp_path)
        assert len(jax.live_arrays()) == before
    finally:
        gc.enable()
