import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from tests.train.problems import batches_of, plain_sgd, regression, squared_error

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
