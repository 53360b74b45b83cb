"""Seconds and rows per second, on a clock of the test's own, and the warning of many shapes."""

import types

import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd._train import driving
from jaxgd._train.run import Run
from tests.train.problems import regression, squared_error

DATA = regression()


@pytest.fixture
def clock(monkeypatch):
    """A step takes a million seconds more than it really does."""
    clock, advance, real = types.SimpleNamespace(added=0), Run.advance, driving.time.perf_counter

    def slow_advance(run, *args):
        before = run.progress.step
        advance(run, *args)
        clock.added += 1e6 * (run.progress.step - before)

    monkeypatch.setattr(Run, "advance", slow_advance)
    slow_time = types.SimpleNamespace(perf_counter=lambda: real() + clock.added)
    monkeypatch.setattr(driving, "time", slow_time)
    return clock


def run(data=DATA, **options):
    logged = {}

    def log(step, scalars):
        if "loss" in scalars:
            logged[step] = scalars["seconds"] / 1e6, scalars["rows_per_second"] * 1e6

    result = jaxgd.train(squared_error, np.zeros(3), data, optax.sgd(0.05), log=log, **options)
    return result, list(logged), *np.transpose(list(logged.values()))


def test_the_log_and_the_history_have_the_seconds_and_the_log_counts_real_rows(clock):
    result, steps, seconds, rates = run(batch_size=10, steps=23, weight=lambda batch: 0.5)
    assert_allclose(seconds, steps, rtol=1e-3)
    assert_array_equal(result.history.seconds / 1e6, seconds)
    assert_allclose(rates, [10] + ([10] * 10 + [3]) * 2 + [10], rtol=1e-3)


def test_a_record_spans_batches_of_any_size_and_the_pauses_between_them(clock):
    def slow_validation(w):
        clock.added += 1e6
        return 0.0

    batches = [(DATA[0][:rows], DATA[1][:rows]) for rows in (10, 3, 3, 10, 10)]
    options = {"record_every": 2, "validation": slow_validation, "validate_every": 3}
    _, steps, seconds, rates = run(iter(batches), **options)
    assert steps == [0, 2, 4, 5]
    assert_allclose(seconds, [0, 3, 6, 7], rtol=1e-3)
    assert_allclose(rates[1:], [13 / 3, 13 / 3, 10], rtol=1e-3)


def test_seconds_go_on_from_a_checkpoint(clock, tmp_path):
    first, *_ = run(batch_size=10, steps=7, checkpoint=tmp_path)
    clock.added = 0
    resumed, steps, _, rates = run(batch_size=10, steps=12, checkpoint=tmp_path)
    assert_array_equal(resumed.history.seconds[:8], first.history.seconds)
    assert_allclose(resumed.history.seconds / 1e6, range(13), rtol=1e-3)
    assert steps == [8, 9, 10, 11, 12]
    assert_allclose(rates, [10, 10, 10, 3, 10], rtol=1e-3)
    assert_array_equal(
        jaxgd.restore(tmp_path, np.zeros(3)).history.seconds, resumed.history.seconds
    )


def test_seconds_are_thinned_with_the_history(clock):
    result, steps, seconds, rates = run(batch_size=10, drop_last=True, steps=25_001)
    assert_allclose(result.history.seconds / 1e6, result.history.step, rtol=1e-3)
    assert_allclose(seconds, steps, rtol=1e-3)
    assert_allclose(rates, 10, rtol=1e-3)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_batches_that_keep_changing_shape_get_one_warning(monkeypatch):
    def batches(sizes):
        return ((DATA[0][:rows], DATA[1][:rows]) for rows in sizes)

    monkeypatch.setattr("jaxgd._train.batch_watch.MANY_SHAPES", 3)
    run(batches([10, 3] * 10))  # any warning fails the test
    with pytest.warns(RuntimeWarning, match=r"3 different shapes.*\(10, 3\).*compiled") as caught:
        result, *_ = run(batches([10, 3, 4, 4, 10, 5, 3]))
    assert (len(caught), result.steps) == (1, 7)
