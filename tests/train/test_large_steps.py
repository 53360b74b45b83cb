"""Runs whose state is too large to copy at each launch."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._train import keeping, run, stepper
from jaxgd._train.devices.placement import Placement
from jaxgd._train.magnitude import largest_entry

pytestmark = [
    pytest.mark.usefixtures("on_the_cpu"),
    pytest.mark.filterwarnings("ignore:Each step updates all of"),
]

ROWS = 140_003  # of 8 numbers, so over 4 MB and not a multiple of the folds
IDS = np.random.default_rng(0).integers(ROWS, size=(20, 16)).astype(np.int32)
X0 = np.random.default_rng(1).standard_normal((ROWS, 8), np.float32)


def pull_to_zero(table, ids):
    return jnp.sum(table[ids] ** 2) / 2


def path_of_sgd(rate):
    path = [X0]
    for ids in IDS:
        grad = np.zeros_like(X0)
        np.add.at(grad, ids, path[-1][ids])
        path.append(path[-1] - np.float32(rate) * grad)
    return path


@pytest.mark.parametrize("extreme", [-7.0, np.nan, np.inf])
def test_the_largest_entry_is_found_anywhere_in_a_large_leaf(extreme):
    largest = jax.jit(lambda x: largest_entry(x, Placement(jax.devices("cpu")[0])))
    size = 2**21 + 8 * 3 + 5  # it is folded twice, and some is left over each time
    for place in (0, size - 1, size - 6, size // 8 - 1, size // 2):
        leaves = [np.ones(size, np.float32), np.ones((3, 2), np.float32)]
        leaves[0][place] = extreme
        assert_array_equal(largest(leaves), abs(extreme))


def test_gradients_written_into_reused_memory_give_the_plain_run(monkeypatch):
    monkeypatch.setattr(stepper, "_MIN_BUFFER_BYTES", 0)
    made, make = [], stepper.Stepper._new_gradient_buffers
    monkeypatch.setattr(
        stepper.Stepper, "_new_gradient_buffers", lambda x: made.append(make(x)) or made[-1]
    )
    options = {"batch_size": 16, "sampling": "sequential"}
    result = jaxgd.train(pull_to_zero, jnp.asarray(X0), IDS.ravel(), optax.sgd(0.5), **options)
    path = path_of_sgd(0.5)
    assert_allclose(result.params, path[-1], rtol=1e-6)
    steepest = [2 * abs(a - b).max() for a, b in zip(path, path[1:], strict=False)]
    assert_allclose(result.history.grad_norm[1:], steepest, rtol=1e-5)
    (buffers,) = made
    assert buffers[0].is_deleted(), "the first launch takes it over"


def test_a_callback_may_keep_large_parameters_in_any_form():
    forms, kept = [lambda x: x, np.asarray, jax.device_put, lambda x: None, lambda x: x + 0], []

    def keep(result):
        kept.append(forms[len(kept) % len(forms)](result.params))

    options = {"batch_size": 16, "sampling": "sequential", "record_every": 2, "callback": keep}
    jaxgd.train(pull_to_zero, jnp.asarray(X0), IDS.ravel(), optax.sgd(0.5), **options)
    for found, expected in zip(kept, path_of_sgd(0.5)[2::2], strict=True):
        if found is not None:
            assert_allclose(found, expected, rtol=1e-6)


def test_a_callback_that_keeps_nothing_costs_no_copy():
    places = set()
    options = {"batch_size": 16, "sampling": "sequential", "record_every": 2}
    result = jaxgd.train(
        pull_to_zero,
        jnp.asarray(X0),
        IDS.ravel(),
        optax.sgd(0.5),
        callback=lambda x: places.add(x.params.unsafe_buffer_pointer()),
        **options,
    )
    assert places == {result.params.unsafe_buffer_pointer()}


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_array_in_a_file_outlives_its_buffer(dtype):
    x = jnp.asarray(X0, dtype) + 0
    kept = keeping.in_a_file(x)
    x.delete()
    assert_array_equal(kept.read(), X0.astype(dtype))


def test_an_array_stays_in_memory_if_no_file_can_be_written(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert_array_equal(keeping.in_a_file(jnp.asarray(X0)).read(), X0)


def test_the_best_point_of_a_large_state_is_kept_in_files(monkeypatch):
    monkeypatch.setattr(run, "_SPILLED_BYTES", X0.nbytes - 1)
    monkeypatch.setattr(keeping, "in_memory", None)
    best = path_of_sgd(0.5)[4]
    options = {"batch_size": 16, "sampling": "sequential", "validate_every": 2, "patience": 2}
    options |= {"validation": IDS[0], "validation_loss": lambda x, _: jnp.sum((x - best) ** 2)}
    result = jaxgd.train(pull_to_zero, jnp.asarray(X0), IDS.ravel(), optax.sgd(0.5), **options)
    assert result.steps == 8
    assert_allclose(result.params, best, rtol=1e-6)
