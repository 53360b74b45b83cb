"""Sparse matrices and large factors give the dense answer, and are never made dense."""

import functools
import tracemalloc

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose
from scipy import stats

from jaxgd import boosting, glm
from jaxgd._models.design.reading import read_table
from jaxgd.estimators import GLMClassifier
from tests.glm.problems import response


@functools.cache
def table(rows=1500, columns=100):
    """Too large to be made dense for speed. Some columns are full, far from 0 or constant."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) * (rng.random((rows, columns)) < 0.06)
    X[:, 3], X[:, 4], X[:, 5], X[:, 6] = rng.normal(size=rows), 0, 7, rng.random(rows) < 0.7
    f = X @ rng.normal(size=columns) / 3
    X[:, 3] += 1e6
    return X, f - f.mean(), rng.integers(0, 4, rows)


def y_of(family, f):
    rng = np.random.default_rng(1)
    if family in ("multinomial", "ordinal"):
        return np.digitize(f + rng.logistic(size=len(f)), [-0.7, 0.7])
    if family == "cox":
        return np.ceil(5 * rng.exponential(np.exp(-f))), rng.random(len(f)) < 0.8
    return response(family, f, rng)


def assert_same(first, second, X, tolerance=1e-7):
    assert_allclose(first.slopes, second.slopes, atol=tolerance)
    assert_allclose(first.predict(sp.csr_array(X)), second.predict(X), atol=10 * tolerance)


@pytest.mark.parametrize("penalty", [{}, {"l2": 0.01}, {"l1": 0.01, "standardize": True}], ids=str)
@pytest.mark.parametrize("family", ["gaussian", "poisson", "multinomial", "ordinal", "cox"])
def test_a_glm_is_the_dense_one(family, penalty):
    X, f, weights = table()
    options = {"family": family, "weights": weights, **penalty}
    sparse, dense = (glm.fit(x, y_of(family, f), **options) for x in (sp.csc_matrix(X), X))
    assert_same(sparse, dense, X)
    if not penalty:
        assert_allclose(sparse.covariance.diagonal(), dense.covariance.diagonal(), rtol=1e-6)
        assert_allclose(sparse.interval(sp.csr_array(X)), dense.interval(X), atol=1e-6)


def test_every_format_gives_the_same_path_and_is_left_as_it_was():
    X, f, _ = table()
    X = np.round(10 * X)
    expected = glm.cross_validate(X, f, 2, penalties=3)
    entries = sp.coo_array(X)
    halves = np.tile(entries.data / 2, 2), np.tile(entries.coords, 2)
    order = np.argsort(halves[1][0], kind="stable")
    ends = np.append(0, np.cumsum(2 * np.count_nonzero(X, axis=1)))
    untidy = sp.csr_array((halves[0][order], halves[1][1][order], ends), X.shape)
    frame = pd.DataFrame(X).astype(pd.SparseDtype(float, 0))
    for form in (untidy, sp.coo_array(halves), sp.lil_matrix(X.astype(int)), frame):
        cv = glm.cross_validate(form, f, 2, penalties=3)
        assert_allclose(cv.path.slopes, expected.path.slopes, atol=1e-9)
        assert_allclose(cv.risk, expected.risk, rtol=1e-7)
    assert untidy.nnz == 2 * entries.nnz
    assert_allclose(cv.best.predict(frame.iloc[:, ::-1]), expected.best.predict(X), atol=1e-7)


@pytest.mark.parametrize(
    "options",
    [{"intercept": False, "l2": 0.1}, {"method": "stochastic", "l2": 0.1}, {"family": "huber"}],
    ids=str,
)
def test_other_options_and_extreme_units(options):
    X, f, _ = table()
    units = np.append(np.ones(99), 1 if "l2" in options else 1e-200)
    y, batch = y_of("gaussian", f), {k: x for k, x in options.items() if k != "method"}
    sparse, dense = glm.fit(sp.csr_array(X * units), y, **options), glm.fit(X, y, **batch)
    assert_allclose(sparse.slopes * units, dense.slopes, atol=1e-7)


def test_collinear_columns_are_the_same_ones():
    X, f, _ = table()
    X = X.copy()
    X[:, 20], X[:, 50], X[:, 7] = X[:, 9] - 2 * X[:, 11], X[:, 3] + X[:, 30], X[:, 6] + X[:, 70]
    found = []
    for form in (sp.csr_array(X), X):
        with pytest.warns(glm.CollinearityWarning) as caught:
            model = glm.fit(form, f)
        found.append((model, str(caught[0].message)))
    assert found[0][0].collinear == ("x20", "x50", "x70") and found[0][1] == found[1][1]
    assert_same(found[0][0], found[1][0], X)
    X[:, 20] = np.round(X[:, 20], 6)  # which is beneath what a Gram matrix can resolve
    with pytest.warns(glm.CollinearityWarning):
        sparse, dense = (glm.fit(x, y_of("gaussian", f)) for x in (sp.csr_array(X), X))
    assert sparse.collinear == dense.collinear == ("x50", "x70")
    assert_allclose(sparse.slopes, dense.slopes, rtol=1e-6)
    assert_allclose(sparse.covariance.diagonal(), dense.covariance.diagonal(), rtol=1e-6)


def test_a_boolean_entry_that_is_stored_twice_is_still_one():
    words = sp.csr_array((np.ones(4, bool), [1, 0, 1, 0], [0, 3, 4]), (2, 2))
    assert read_table(words).dense().tolist() == [[1, 1], [1, 0]] and words.nnz == 4


def factors(rows, levels, seed=0):
    rng = np.random.default_rng(seed)
    g = rng.permutation(np.arange(rows) % levels)
    X = pd.DataFrame({"g": pd.Categorical(g), "x": rng.normal(size=rows)})
    X["h"] = pd.Categorical(rng.integers(0, 20, rows))
    return X, 1 + rng.poisson(np.exp(X.x / 3 + rng.normal(size=levels)[g] / 3))


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-3}, {"l1": 1e-3}], ids=str)
def test_a_large_factor_is_its_indicators(penalty):
    X, y = factors(1500, 300)
    dense = pd.get_dummies(X, drop_first=not penalty, dtype=float)
    dense = dense[sorted(dense, key=lambda name: "gxh".index(name[0]))].to_numpy()
    models = [glm.fit(x, y, family="poisson", **penalty) for x in (X, sp.csr_array(dense), dense)]
    for model, x in zip(models, (X, dense), strict=False):
        assert_allclose(model.predict(x), models[2].predict(dense), rtol=1e-7)
        if not penalty:
            assert_allclose(model.covariance, models[2].covariance, atol=1e-9)
            assert_allclose(model.interval(x), models[2].interval(dense), rtol=1e-7)


def test_a_large_factor_alone_has_the_intervals_of_its_means():
    X, y = factors(1500, 300)
    lower, upper = glm.fit(X[["g"]], y, intercept=False).interval(X)
    means = pd.Series(y).groupby(X.g, observed=True).transform("mean")
    reach = stats.t.ppf(0.975, 1200) * np.sqrt(np.sum((y - means) ** 2) / 1200 / 5)
    assert_allclose([lower, upper], [means - reach, means + reach])


def test_a_large_factor_names_what_it_makes_collinear_or_separated():
    X, y = factors(1500, 300)
    with pytest.warns(glm.CollinearityWarning, match="'z' is a linear combination of 'g\\[1\\]'"):
        assert glm.fit(X.assign(z=np.sin(X.g.astype(int))), y).collinear == ("z",)
    with pytest.warns(glm.SeparationWarning, match=r"by 'g\[7\]', so"):
        model = glm.fit(X, y * (X.g != 7), family="poisson")
    assert [k for k, x in model.standard_errors.items() if not np.isfinite(x)] == ["g[7]"]


@pytest.mark.parametrize(
    "penalty", [{}, {"l2": 1e-4}, {"l1": 3e-4}, {"l1": 1e-4, "l2": 1e-3}], ids=str
)
def test_too_many_columns_for_a_matrix_are_solved_by_iteration(penalty, monkeypatch):
    X, f, _ = table(3000, 400)
    X, y = np.delete(X, 3, axis=1), y_of("poisson", f / 2)
    dense = glm.fit(X, y, family="poisson", **penalty)
    for module in ("hessian_reuse", "problem", "collinearity"):
        monkeypatch.setattr(f"jaxgd.glm._solver.{module}.MOST_TO_FACTOR", 10)
    sparse = glm.fit(sp.csr_array(X), y, family="poisson", **penalty)
    assert_same(sparse, dense, X)
    if not penalty:
        with pytest.raises(ValueError, match="too many to invert"):
            _ = sparse.standard_errors
        X[:, 9] = X[:, 20] + X[:, 30]
        with pytest.warns(glm.CollinearityWarning, match="among 'x9', 'x20', 'x30'. With"):
            model = glm.fit(sp.csr_array(X), y)
        assert_allclose(model.deviance, glm.fit(np.delete(X, 9, axis=1), y).deviance)


@pytest.mark.filterwarnings("ignore:.*lowest at the last step")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"family": "binomial"},
        {"learners": {"x3": boosting.spline(), "x6": boosting.categorical()}, "mandatory": ["x9"]},
        {"learners": {"x8": boosting.spline()}},
    ],
    ids=["gaussian", "binomial", "mandatory", "spline"],
)
def test_boosting_is_the_dense_one(options, monkeypatch):
    monkeypatch.setattr("jaxgd._models.design.table.SMALL_ENTRIES", 0)
    X, f, weights = table(260, 10)
    y = y_of(options.get("family", "gaussian"), f + np.sin(3 * X[:, 8]))
    X = np.column_stack([X, X[:, :5]])  # which tie with the first
    dense = boosting.fit(X, y, weights=weights, **options)
    monkeypatch.setattr("jaxgd.boosting._engine.gram_loop.FEW_ROWS", 0)
    sparse = boosting.fit(sp.csr_array(X), y, weights=weights, **options)
    assert sparse.selected == dense.selected
    assert_same(sparse, dense, X, 1e-9)
    curves = (boosting.aic(sparse, x, y, weights).values for x in (sp.csr_array(X), X))
    assert_allclose(*curves)


@pytest.mark.parametrize("fit", [glm.fit, boosting.fit])
def test_a_frame_may_mix_sparse_columns_with_others(fit):
    X, y = factors(1500, 100)
    mixed, dense = (
        pd.get_dummies(X, columns=["g"], drop_first=True, sparse=x) for x in (True, False)
    )
    assert read_table(mixed).sparse.entries == 1485
    model, expected = fit(mixed, y), fit(dense, y)
    assert model.coef == pytest.approx(expected.coef, abs=1e-9)
    assert_allclose(model.predict(mixed.iloc[:, ::-1]), expected.predict(dense))


def test_memory_follows_the_entries():
    rng = np.random.default_rng(0)
    X = sp.random_array((20_000, 30_000), density=1e-4, format="csr", random_state=rng)
    labels, (frame, y) = X @ rng.normal(size=30_000) > 0, factors(20_000, 5_000)
    tracemalloc.start()
    GLMClassifier(l2=1e-3).fit(X, labels).predict(X)
    glm.path(X, labels, family="binomial", penalties=3, min_ratio=0.5)
    boosting.fit(X, labels, steps=3).predict(X)
    model = glm.fit(frame, y, family="poisson")
    assert np.isfinite([*model.standard_errors.values(), *model.interval(frame)[0]]).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 60e6  # the factor's square alone would take 200 MB


@pytest.mark.parametrize("fit", [glm.fit, glm.path, boosting.fit])
@pytest.mark.parametrize(("value", "fault"), [(np.nan, "missing"), (np.inf, "infinite")])
def test_a_faulty_entry_is_named(fit, value, fault):
    X = sp.csr_array(([1, value, 2], ([0, 2, 1], [0, 1, 1])))
    with pytest.raises(ValueError, match=f"column 'x1' of X has 1 {fault} .* at position 2"):
        fit(X, [1, 2, 3])
    with pytest.raises(TypeError, match="must hold real numbers"):
        fit(X.astype(complex), [1, 2, 3])


@pytest.mark.parametrize("form", [np.float64, np.float32, sp.csr_array])
def test_the_passes_can_run_on_a_device(form, monkeypatch, compilations):
    X, f, _ = table()
    X, y = form(np.delete(X, 3, axis=1)), y_of("multinomial", f)
    expected = glm.fit(X, y, family="multinomial", l1=1e-3)
    monkeypatch.setattr("jaxgd._models.additive.device.SMALLEST_TO_MOVE", 5000)
    monkeypatch.setattr("jaxgd._core.hardware.on_cpu", lambda *_: False)
    with compilations() as seen:
        model = glm.fit(X, y, family="multinomial", l1=1e-3)
    assert seen
    assert_allclose(model.slopes, expected.slopes, atol=1e-5)


@pytest.mark.parametrize("kind", [sp.dok_array, sp.dok_matrix])
def test_a_dictionary_of_keys_is_no_dict_of_columns(kind):
    X, y, _ = table(260, 10)
    model = glm.fit(kind(X), y, l2=0.1)
    assert_allclose(model.predict(kind(X)), glm.fit(X, y, l2=0.1).predict(X))
