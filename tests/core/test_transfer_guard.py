"""Under `jax.transfer_guard`, jaxgd's own transfers are explicit and the caller's are not."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_array_equal

import jaxgd
from benchmarks import small_runs
from benchmarks.training_problems import logistic_loss

DATA = small_runs.X, small_runs.Y
START, RULE = np.zeros(8, np.float32), optax.adam(0.02)
KINDS = ["train", "train, from an iterable", "sweep", "least_squares", "glm", "boosting"]


@pytest.fixture
def guarded_in_every_thread():
    before = jax.config.jax_transfer_guard_host_to_device
    jax.config.update("jax_transfer_guard_host_to_device", "disallow")
    yield
    jax.config.update("jax_transfer_guard_host_to_device", before)


def transfer(*_):
    return jnp.sin(np.ones(3, np.float32))


@pytest.mark.parametrize("kind", KINDS)
def test_a_guarded_call_gives_the_same_answer(kind):
    expected = small_runs.RUNS[kind]()
    with jax.transfer_guard("disallow"):
        found = small_runs.RUNS[kind]()
    assert_array_equal(found, expected)


def test_the_threads_that_read_and_save_are_let_through_too(guarded_in_every_thread, tmp_path):
    batches = zip(*(np.split(x, 50) for x in DATA), strict=True)
    result = jaxgd.train(logistic_loss, START, batches, RULE, checkpoint=tmp_path)
    assert_array_equal(jaxgd.restore(tmp_path, START).params, result.params)


@pytest.mark.parametrize("place", ["callback", "log", "data"])
def test_the_callers_code_stays_guarded(place):
    options = {"data": DATA, place: transfer}
    if place == "data":
        options["data"] = map(transfer, range(2))
    with jax.transfer_guard("disallow"), pytest.raises(Exception, match="Disallowed host-to-dev"):
        jaxgd.train(logistic_loss, START, rule=RULE, **options)


def test_a_guard_against_explicit_transfers_still_holds():
    with jax.transfer_guard("disallow_explicit"), pytest.raises(Exception, match="Disallowed"):
        jaxgd.train(logistic_loss, START, DATA, RULE)


def test_a_result_can_be_read_and_a_model_split_under_the_guard():
    result = jax.device_put(jaxgd.minimize(lambda x: (x - 1) @ (x - 1), START))
    with jax.transfer_guard("disallow"):
        assert result.converged and "CONVERGED" in repr(result)
        assert_array_equal(jaxgd.shard(START, jax.devices()), START)
