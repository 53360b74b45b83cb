"""Tall, wide and narrow-typed X, and what many fits cost."""

import dataclasses
import gc
import tracemalloc
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Ridge
from threadpoolctl import threadpool_info, threadpool_limits

from jaxgd import glm
from jaxgd._core import hardware
from tests.glm.problems import classes, coefficients, data, kkt_violation


def test_a_tall_fit_sees_the_rows_that_its_samples_miss():
    X, y = data("binomial", rows=35_001, columns=8)
    X[:, 0], X[:, 1] = 0, 1
    X[[7, 8, 9], 0], y[[7, 8, 9]] = 1, [0, 1, 1]
    model = glm.fit(X, y, family="binomial")
    assert model.slopes[0] != 0 and model.slopes[1] == 0
    assert kkt_violation(model, X, y).max() < 1e-10

    y[7] = 1
    with pytest.warns(glm.SeparationWarning, match="separated by 'x0',  *so"):
        glm.fit(X, y, family="binomial")


@pytest.fixture
def cpu_path(monkeypatch):
    """Only on a CPU is X read in place, so the tests of that ask for it wherever they run."""
    host = dataclasses.replace(hardware.CPU, is_host=True)
    monkeypatch.setattr("jaxgd._core.hardware.of", lambda device: host)


@pytest.mark.usefixtures("cpu_path")
@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "options",
    [
        {"family": "gaussian", "intercept": False},
        {"family": "multinomial", "l2": 0.01, "penalty_factor": {"x3": 0}},
        {"family": "ordinal"},
    ],
    ids=str,
)
def test_a_large_x_that_is_read_in_place_gives_the_fit_of_a_copy(monkeypatch, options, order):
    X, y = classes(rows=600, count=3, columns=40)
    X = np.array(X + 5, order=order)
    X[:, 1] = X[:, 1] > 4
    copied = glm.fit(X, y, **options)
    monkeypatch.setattr("jaxgd.glm._solver.basis.LARGE_ENTRIES", 0)
    monkeypatch.setattr("jaxgd.glm._solver.basis.Centred.stored", None)
    model = glm.fit(X, y, **options)
    assert_allclose(model.slopes, copied.slopes, atol=1e-12)
    assert_allclose(model.predict(X), copied.predict(X), atol=1e-12)
    if "l2" not in options:
        assert_allclose(model.covariance, copied.covariance, atol=1e-12)


@pytest.mark.usefixtures("cpu_path")
def test_a_large_x_is_copied_only_if_a_column_lies_far_from_zero():
    def peak(X):
        tracemalloc.start()
        model, most = glm.fit(X, y, l2=1e-3), tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return model.slopes, most / X.nbytes

    X, y = data(rows=66_000, columns=64)
    X[:, 0] = np.round(X[:, 0])
    near, share = peak(X)
    assert share < 0.5
    X[:, 0] += 1e12
    far, share = peak(X)
    assert share > 1
    assert_allclose(far, near, atol=1e-10)


def test_a_missing_value_that_no_sample_holds_is_still_named():
    X, y = data("binomial", rows=35_001)
    X[12_345, 3] = np.inf
    for options in ({}, {"l1": 0.1}, {"method": "stochastic"}):
        with pytest.raises(ValueError, match="column 'x3' of X has 1 infinite"):
            glm.fit(X, y, family="binomial", **options)


@pytest.mark.parametrize("intercept", [True, False])
def test_wide_ridge_matches_scikit_learn(intercept):
    X, y = data(rows=25, columns=400)
    X = (X + 2) * np.geomspace(0.01, 100, 400)
    theirs = Ridge(0.1 * 25, fit_intercept=intercept, solver="svd").fit(X, y)
    model = glm.fit(X, y, l2=0.1, intercept=intercept)
    assert_allclose(coefficients(model), [theirs.intercept_, *theirs.coef_], rtol=1e-6, atol=1e-12)


def test_a_gram_matrix_that_cannot_fit_is_never_needed_or_is_refused(monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=1e9))
    X, y = data("binomial", rows=20, columns=5000)  # its Gram matrix and factors take 1.2 GB
    for penalty in ({"l2": 1.0}, {"l1": 0.1}):
        model = glm.fit(X, y, family="binomial", **penalty)
        assert kkt_violation(model, X, y, **penalty).max() < 1e-7
    with pytest.warns(glm.CollinearityWarning, match="5,000 terms are too many for 20 rows"):
        assert np.count_nonzero(glm.fit(X, y).slopes) == 19
    with pytest.raises(ValueError, match="5,000 x 5,000 Gram matrix .* 1.2 GB"):
        glm.fit(X, y, l2=1.0, method="stochastic")


@pytest.mark.parametrize("options", [{}, {"l1": 0.01}, {"l2": 0.01}])
def test_float32_is_as_right_as_its_data(options):
    X, y = data("binomial")
    X = (X + [0, 1000, 0, 0, 0] + 30 * X[:, :1]).astype(np.float32)
    narrow, wide = (glm.fit(x, y, family="binomial", **options) for x in (X, X.astype(float)))
    assert_allclose(narrow.slopes, wide.slopes, atol=1e-4)
    assert_allclose(narrow.predict(X), wide.predict(X), atol=1e-5)


def test_any_layout_and_type_of_array_gives_the_same_fit():
    X, y = data()
    X = np.round(10 * X)
    expected = coefficients(glm.fit(X, y))
    X.setflags(write=False)
    forms = np.asfortranarray(X), X.astype(np.int8), X.astype(">f8"), X.repeat(2, 1)[:, ::2]
    for form in (*forms, X.tolist(), jax.numpy.asarray(X, int)):
        assert_allclose(coefficients(glm.fit(form, y)), expected, rtol=1e-10)


def test_small_fits_share_their_programs_and_keep_nothing(compilations):
    def fit(seed):
        X, y = data("binomial", rows=100 + 37 * seed, columns=2 + 2 * seed, seed=seed)
        penalties = {"l1": 0.01 * (seed % 2), "l2": 0.1 * seed}
        return weakref.ref(X), glm.fit(X, y, family="binomial", **penalties)

    fit(0), fit(1)
    gc.collect()
    arrays = len(jax.live_arrays())
    with compilations() as seen:
        fits = [fit(seed) for seed in range(10)]
    gc.collect()
    assert not seen and len(jax.live_arrays()) == arrays
    assert all(X() is None for X, _ in fits)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_tiny_lasso_on_wide_correlated_columns_is_solved(family):
    X, y = data(family, rows=15, columns=30)
    X += 10 * X[:, :1]
    model = glm.fit(X, y, family=family, l1=1e-5)
    assert np.count_nonzero(model.slopes) < 15
    assert kkt_violation(model, X, y, l1=1e-5).max() < 1e-9


def test_a_tall_lasso_sees_columns_that_differ_only_in_rows_that_its_samples_miss():
    random = np.random.default_rng(0)
    X = random.normal(size=(150_000, 4))
    X[:, 1] = X[:, 0]
    X[[7, 70_001], 1] += 30
    y = X @ [1, 2, 0, -1] + random.normal(size=len(X))
    model = glm.fit(X, y, l1=1e-3)
    pull = X.T @ (y - model.predict(X)) / len(X)
    used = model.slopes != 0
    assert model.result.converged and used[[0, 1, 3]].all()
    assert_allclose(pull[used], 1e-3 * np.sign(model.slopes[used]), rtol=1e-4)
    assert np.all(abs(pull[~used]) <= 1e-3)


def test_fits_in_several_threads_leave_blas_as_it_was():
    X, y = data("binomial")
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(4) as pool:
        before = threadpool_info()
        paths = list(pool.map(lambda _: glm.path(X, y, family="binomial", penalties=5), range(8)))
        assert threadpool_info() == before
    assert_allclose([path.slopes for path in paths], [paths[0].slopes] * 8)


def test_the_common_families_compile_nothing(compilations):
    X, y = data("binomial", rows=77)
    with compilations() as seen:
        for family in ("gaussian", "binomial", "poisson", "multinomial", "ordinal", "cox"):
            offset = None if family == "multinomial" else X[:, 0] ** 2
            glm.fit(X, (np.arange(77), y) if family == "cox" else y, family=family, offset=offset)
    assert not seen
