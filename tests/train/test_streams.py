import itertools
import os
import signal
import threading

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._core import driver, hardware
from jaxgd._core.trees import total_bytes
from jaxgd._train.data import arrays, block
from tests.train.problems import plain_sgd, regression, squared_error

X, Y = regression()
ROWS = np.split(np.arange(103), range(10, 103, 10))


class Loader:
    def __iter__(self):
        return ((X[rows], Y[rows]) for rows in ROWS)


def run(data, **options):
    return jaxgd.train(squared_error, np.zeros(3), data, optax.sgd(0.05), **options)


@pytest.fixture(autouse=True)
def no_thread_is_left():
    yield
    assert "jaxgd-prefetch" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize("budget", [{"epochs": 3}, {"steps": 33}, {"steps": 25}])
def test_an_iterable_equals_the_same_rows_as_arrays(budget):
    streamed = run(Loader(), validation=(X, Y), **budget)
    whole = run((X, Y), batch_size=10, sampling="sequential", validation=(X, Y), **budget)
    assert (streamed.status, streamed.steps) == (jaxgd.Status.MAX_STEPS, whole.steps)
    assert_allclose(streamed.params, whole.params, rtol=1e-12)
    assert_allclose(streamed.history.value, whole.history.value, rtol=1e-12)
    assert_array_equal(streamed.history.validation_step, whole.history.validation_step)
    assert streamed.train_loss == pytest.approx(whole.train_loss, rel=1e-12)


def test_an_iterator_is_read_no_further_than_the_budget():
    batches = iter(Loader())
    run(batches, steps=4)
    assert len(list(batches)) == 7


def test_a_generator_may_reuse_its_buffer():
    def refill():
        x, y = np.empty((10, 3)), np.empty(10)
        for rows in ROWS[:10]:
            x[:], y[:] = X[rows], Y[rows]
            yield x, y

    path, _, _ = plain_sgd((X, Y), 0.05, ROWS[:10])
    assert_allclose(run(refill()).params, path[-1], rtol=1e-12)


def test_a_generator_that_uses_jax_runs_in_the_runs_precision():
    batches = ((jnp.asarray(x), jnp.asarray(y)) for x, y in Loader())
    assert_allclose(run(batches).params, plain_sgd((X, Y), 0.05, ROWS)[0][-1], rtol=1e-12)


def test_an_iterator_that_ends_early_is_reported():
    with pytest.warns(jaxgd.ConvergenceWarning, match="ran out after 11 steps"):
        assert run(iter(Loader()), steps=50).status == jaxgd.Status.STOPPED


def test_an_error_in_the_source_reaches_the_caller_with_the_work_so_far():
    def failing():
        yield from itertools.islice(Loader(), 5)
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="the disk is gone") as caught:
        run(failing())
    path, _, _ = plain_sgd((X, Y), 0.05, ROWS[:5])
    assert_allclose(caught.value.result.params, path[-1], rtol=1e-12)


@pytest.mark.parametrize(
    "bad, message",
    [
        ((X[:10], Y[:9]), r"data\[batch 1\] is ragged"),
        ((X[:10], np.full(10, np.nan)), r"data\[batch 1\]\[1\] has 10 missing"),
        ({"x": X}, "batch 1 of data has the structure"),
    ],
)
def test_a_bad_batch_is_named(bad, message):
    with pytest.raises(ValueError, match=message):
        run(iter([(X[:10], Y[:10]), bad]))


def test_an_endless_source_stops_with_the_run():
    endless = itertools.cycle([(X[:10], Y[:10])])
    assert run(endless, callback=lambda result: True).status == jaxgd.Status.STOPPED


def test_ctrl_c_hands_back_the_run_while_the_source_is_stuck():
    released = threading.Event()

    def stuck():
        yield from Loader()
        released.wait()

    def interrupt(result):
        if result.steps == 10:
            threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()

    with pytest.raises(jaxgd.Interrupted) as caught:
        run(stuck(), callback=interrupt, record_every=10)
    released.set()
    for thread in threading.enumerate():
        if thread.name == "jaxgd-prefetch":
            thread.join()
    assert caught.value.result.status == jaxgd.Status.INTERRUPTED
    assert caught.value.result.steps == 10


def test_ctrl_c_ends_a_chunk_between_its_blocks(monkeypatch):
    def batches():
        for number in itertools.count():
            if number == 100:
                os.kill(os.getpid(), signal.SIGINT)
            yield X[:10], Y[:10]

    monkeypatch.setattr(block, "MAX_BLOCK_STEPS", 1)
    monkeypatch.setattr(driver, "CHUNK_SECONDS", 1000)
    with pytest.raises(jaxgd.Interrupted) as caught:
        run(batches(), steps=1000)
    assert 90 <= caught.value.result.steps <= 110


@pytest.mark.parametrize("as_arrays", [False, True])
def test_an_accelerator_is_sent_few_empty_slots(monkeypatch, as_arrays):
    sent, send = [], jax.device_put
    monkeypatch.setattr(hardware, "CPU", hardware.ACCELERATOR)
    monkeypatch.setattr(arrays, "can_be_resident", lambda *_: False)
    monkeypatch.setattr(jax, "device_put", lambda x, *to: sent.append(x) or send(x, *to))
    if as_arrays:
        rows, result = ROWS, run((X, Y), batch_size=10, sampling="sequential")
    else:
        rows = np.split(np.arange(103), [10, 20, 30, 37, 47, 54, 61])
        result = run((X[batch], Y[batch]) for batch in rows)
    assert_allclose(result.params, plain_sgd((X, Y), 0.05, rows)[0][-1], rtol=1e-12)
    assert total_bytes((X, Y)) <= total_bytes(sent) < 2 * total_bytes((X, Y))
