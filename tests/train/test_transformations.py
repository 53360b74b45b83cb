import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import batches_of, plain_sgd, regression, squared_error, untimed

WIDE = regression()
DATA = jax.tree.map(np.float32, WIDE)


def run(rate=0.05, data=DATA, x0=None, **options):
    x0 = jnp.zeros(3) if x0 is None else x0
    return jaxgd.train(squared_error, x0, data, optax.sgd(rate), batch_size=10, **options)


@pytest.mark.parametrize("budget", [{"epochs": 3}, {"steps": 1201, "record_every": 100}])
def test_jit_gives_the_eager_result(budget):
    def loss(w, batch, key, state):
        noise = jax.random.normal(key)
        return squared_error(w, batch) + 0.1 * noise * w[0], (state + 1, (noise, batch[1]))

    def fit(data):
        options = {"keyed": True, "state": 0, "has_aux": True, "record_params": True, **budget}
        rule = optax.sgd(0.02, momentum=0.5)
        return jaxgd.train(loss, jnp.zeros(3), data, rule, batch_size=10, average=True, **options)

    compiled, eager = jax.jit(fit)(DATA), fit(DATA)
    eager = dataclasses.replace(eager, history=untimed(eager.history))
    assert jax.tree.structure(compiled) == jax.tree.structure(eager)
    for ours, expected in zip(jax.tree.leaves(compiled), jax.tree.leaves(eager), strict=True):
        assert_allclose(ours, expected, rtol=1e-3, atol=1e-5)


def test_vmap_gives_each_lane_its_own_rows_and_status():
    rates, seeds = jnp.array([0.05, 0.05, 3.0, 1e3]), jnp.array([0, 1, 0, 0])
    results = jax.vmap(lambda rate, seed: run(rate, epochs=2, seed=seed))(rates, seeds)
    for seed in (0, 1):
        path, _, _ = plain_sgd(WIDE, 0.05, batches_of(103, 10, 22, seed=seed))
        assert_allclose(results.params[seed], path[-1], rtol=1e-5)
    healthy, diverged = jaxgd.Status.MAX_STEPS, jaxgd.Status.DIVERGED
    assert_array_equal(results.status, [healthy, healthy, diverged, diverged])
    assert np.isfinite(results.params).all()


def test_grad_with_respect_to_the_rate_matches_a_difference():
    def plain(rate):
        return plain_sgd(WIDE, rate, batches_of(103, 10, 22))[0][-1].sum()

    slope = jax.grad(lambda rate: run(rate, epochs=2).params.sum())(0.05)
    assert slope == pytest.approx((plain(0.05 + 1e-6) - plain(0.05 - 1e-6)) / 2e-6, rel=1e-4)


def test_a_bad_start_is_diverged_at_step_0():
    result = jax.jit(lambda x0: run(x0=x0))(jnp.full(3, jnp.nan))
    assert (result.status, result.steps) == (jaxgd.Status.DIVERGED, 0)


def test_half_precision_that_cannot_move_is_stalled():
    result = jax.jit(lambda x0: run(1e-6, x0=x0))(jnp.full(3, 256, jnp.bfloat16))
    assert result.status == jaxgd.Status.STALLED


@pytest.mark.parametrize(
    "option",
    [
        {"patience": 3, "validation": DATA},
        {"log": print},
        {"checkpoint": "run"},
        {"callback": print},
        {"data": iter([DATA])},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_need_the_host_are_refused(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} needs the host"):
        jax.jit(lambda rate: run(rate, **option))(0.1)
