"""Sparse rows give what the same rows give when dense."""

import tracemalloc

import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.sparse
from numpy.testing import assert_allclose

import jaxgd
from jaxgd._train.data import sparse
from tests.train.problems import batches_of, plain_sgd, regression, squared_error

X, Y = regression(103, 40)
X = X * (abs(X) > 1.5)
X[7], X[8] = 1, 0
ROWS = scipy.sparse.csr_array(X)


def run(data, **options):
    options = {"batch_size": 10, "steps": 22, **options}
    return jaxgd.train(squared_error, np.zeros(40), data, optax.sgd(0.05), **options)


@pytest.fixture(scope="module")
def expected():
    return plain_sgd((X, Y), 0.05, batches_of(103, 10, 22))[0][-1]


@pytest.mark.parametrize(
    "kind", ["csr_array", "csr_matrix", "coo_array", "csc_matrix", "dok_array"]
)
def test_any_of_scipys_formats_trains_and_validates(expected, kind):
    data = getattr(scipy.sparse, kind)(X), Y
    result = run(data, validation=data)
    assert_allclose(result.params, expected, rtol=1e-10)
    assert result.value == pytest.approx(np.mean((X @ expected - Y) ** 2) / 2)


def test_microbatches_and_a_resume(expected, tmp_path):
    run((ROWS, Y), steps=9, microbatch=4, checkpoint=tmp_path)
    assert_allclose(run((ROWS, Y), microbatch=4, checkpoint=tmp_path).params, expected, rtol=1e-10)
    with pytest.raises(ValueError, match=r"other values, in data\[0\]"):
        run((ROWS[:, ::-1], Y), checkpoint=tmp_path)


def test_a_batch_with_more_entries_than_foreseen_loses_none(expected, monkeypatch):
    monkeypatch.setattr(sparse, "_depth", lambda *_: 1)
    assert_allclose(run((ROWS, Y)).params, expected, rtol=1e-10)


def test_an_iterable_of_sparse_batches(expected):
    batches = ((ROWS[rows], Y[rows]) for rows in batches_of(103, 10, 22))
    assert_allclose(run(batches).params, expected, rtol=1e-10)


def test_a_missing_value_is_named_with_its_row():
    holed = ROWS.copy()
    holed[7, 3] = np.nan
    with pytest.raises(ValueError, match=r"data\[0\] has a missing value \(NaN\) in row 7"):
        run((holed, Y))


def test_hashed_features_with_one_full_row_are_never_made_dense():
    rows = scipy.sparse.random_array(
        (20_000, 100_000), density=1e-4, dtype=np.float32, random_state=np.random.default_rng(0)
    )
    rows = scipy.sparse.vstack([rows, np.full((1, 100_000), 1e-3, np.float32)], "csr")
    data = rows, rows @ np.ones(100_000, np.float32)
    tracemalloc.start()
    result = jaxgd.train(squared_error, jnp.zeros(100_000), data, optax.sgd(20.0), batch_size=256)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**8 and result.recent_loss < result.history.value[0]


def test_a_loaders_sparse_batches_stay_whole_with_a_model_state():
    class Loader:
        def __iter__(self):
            return ((rows[i : i + 10], Y[i : min(i + 10, 12)]) for i in (0, 10))

    rows = scipy.sparse.csr_array(dense := np.eye(12, 40))
    loss = lambda w, batch, state: (squared_error(w, batch), state)  # noqa: E731
    result = jaxgd.train(loss, np.zeros(40), Loader(), optax.sgd(0.05), state=0.0)
    path = plain_sgd((dense, Y), 0.05, np.split(np.arange(12), [10]))[0]
    assert_allclose(result.params, path[-1], rtol=1e-12)
