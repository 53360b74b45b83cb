"""Small inputs on which other tools go wrong, and tables as people save them."""

import io
import pickle

import formulaic
import jax
import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import families, glm
from tests.glm.problems import coefficients, data

METHODS = pytest.mark.parametrize(("method", "rtol"), [("batch", 1e-9), ("stochastic", 1e-4)])


def column(*values):
    return np.array(values, float)[:, None]


@METHODS
def test_a_large_offset_in_x(method, rtol):
    i = np.arange(6.0)
    model = glm.fit(np.column_stack([2e12 + 1000 * i, np.ones(6)]), 3 + i, method=method)
    assert_allclose(coefficients(model), [3 - 2e9, 0.001, 0], rtol=rtol)


@METHODS
def test_poisson_with_an_unscaled_column_or_large_counts(method, rtol):
    x, y = column(0, 0, 0, 5000, 5000, 5000), np.array([9, 10, 11, 19, 20, 21])
    for size in (1, 1e9):
        model = glm.fit(x, size * y, family="poisson", method=method)
        assert_allclose(coefficients(model), [np.log(10 * size), np.log(2) / 5000], rtol=rtol)


@pytest.mark.parametrize("family", ["poisson", "gamma"])
@pytest.mark.parametrize("size", [1e-9, 1e12])
def test_a_start_far_from_the_answer(family, size):
    model = glm.fit(
        np.eye(2)[[0, 0, 1, 1]], size * np.array([1, 3, 5, 7]), family=family, intercept=False
    )
    assert_allclose(np.exp(model.slopes), [2 * size, 6 * size], rtol=1e-8)


@pytest.mark.parametrize("unit", [1e-200, 1e-30, 1e30, 1e200])
def test_extreme_units_of_x(unit):
    X, y = data()
    assert_allclose(glm.fit(X * unit, y).slopes * unit, glm.fit(X, y).slopes, rtol=1e-9)


@pytest.mark.parametrize("family", ["gaussian", "poisson"])
def test_a_weight_drops_or_repeats_a_row_and_only_ratios_matter(family):
    x, y = column(1, 2, 3, 4, 5, 6e4), np.array([2, 5, 6, 9, 12, 0])
    weights, options = np.array([1, 3, 1, 2, 1, 0]), {"family": family, "l2": 0.1}
    repeated = coefficients(glm.fit(x.repeat(weights, 0), y.repeat(weights), **options))
    for factor in (1, 1000, 1e-300, 1e307):
        assert_allclose(coefficients(glm.fit(x, y, weights=factor * weights, **options)), repeated)


@pytest.mark.parametrize("options", [{}, {"l2": 1e-12}, {"l1": 1e-12}])
def test_a_constant_column_gets_nothing(options):
    x = np.arange(5.0)
    model = glm.fit(np.column_stack([np.ones(5), x]), (6 + 2 * x)[:, None], **options)
    assert model.coef["x0"] == 0
    assert_allclose(coefficients(model), [6, 0, 2], rtol=1e-9)


@pytest.mark.parametrize("options", [{}, {"l1": 0.1}, {"method": "stochastic"}])
def test_nothing_to_explain_gives_the_best_constant(options):
    assert_allclose(
        coefficients(glm.fit(column(1, 2, 4), [0.1] * 3, **options)), [0.1, 0], atol=1e-15
    )
    assert_allclose(coefficients(glm.fit(column(7, 7, 7), [1, 2, 6], **options)), [3, 0])
    assert_allclose(coefficients(glm.fit(column(7), [5], **options)), [5, 0])


@pytest.mark.parametrize("family", ["poisson", "gamma", "negative_binomial"])
def test_a_log_link_converges_where_the_exact_fit_is_zero(family):
    model = glm.fit(column(1, 2, 4), [1, 1, 1], family=family)
    assert model.result.converged
    assert_allclose(coefficients(model), 0, atol=1e-14)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"weights": [1, -1, 1]}, ValueError, "weights must not be negative"),
        ({"weights": [0, 0, 0]}, ValueError, "weights are all zero"),
        ({"y": [1, np.nan, 3]}, ValueError, "y has 1 missing"),
        ({"y": [1, 2]}, ValueError, "X has 3 rows, but y has 2"),
        ({"X": column(1, np.nan, np.nan)}, ValueError, "column 'x0' of X has 2 missing"),
        ({"X": column(1, 2, np.nan), "weights": [1, 1, 0]}, ValueError, "'x0' of X has 1 missing"),
        ({"l1": -1}, ValueError, "l1 must not be negative, got -1"),
        ({"l2": np.nan}, ValueError, "l2 must be finite"),
        ({"l2": "0.1"}, TypeError, "l2 must be a number"),
        ({"intercept": 2.5}, TypeError, "intercept must be True or False"),
        ({"method": "sgd"}, ValueError, "method must be one of"),
        ({"family": "laplace"}, ValueError, "family must be smooth"),
        ({"family": families.Quantile(0.9)}, ValueError, "family must be smooth"),
        ({"family": "cox", "method": "stochastic"}, ValueError, "method must be 'batch'"),
        ({"family": "poisson", "y": [0, 0, 0]}, ValueError, "y is 0 in every row"),
        ({"X": column(1, 2, 4) * 1e-200, "l1": 1e-203}, ValueError, "underflow; rescale X"),
        ({"X": column(1, 2, 4) * 1e-200, "l2": 1, "standardize": True}, ValueError, "to square"),
        ({"X": column(1, 2, 4) * 1e200, "l1": 1, "standardize": True}, ValueError, "to square"),
        ({"family": "ordinal", "method": "stochastic"}, ValueError, "method must be 'batch'"),
        ({"y": [1e200, 0, -1e200]}, ValueError, "rescale y"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        glm.fit(**{"X": column(1, 2, 4), "y": [1, 2, 3]} | options)


def test_it_cannot_be_traced():
    with pytest.raises(TypeError, match="cannot be used under jit"):
        jax.jit(lambda X: glm.fit(X, [1, 2]).intercept)(np.eye(2))


CLEAN = """größe,città,y
1.5,Köln,3.1
2.5,Zürich,5.9
3.25,Köln,6.2
4.0,Évry,9.5
5.5,Zürich,12.5
6.0,Évry,12.1
"""
READERS = pytest.mark.parametrize("read", [pd.read_csv, pl.read_csv], ids=["pandas", "polars"])


def fit_text(read, text):
    frame = read(io.BytesIO(text.encode()))
    return glm.fit(frame[list(frame.columns[:2])], frame["y"])


@READERS
@pytest.mark.parametrize(
    "text",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace(",Köln,3.1", ", Köln  ,3.1"),
        CLEAN.replace("Zürich,5.9", "Zu\u0308rich,5.9"),
    ],
    ids=["windows", "byte order mark", "stray spaces", "combining accent"],
)
def test_an_untidy_file_fits_like_the_clean_one(read, text):
    frame = pd.read_csv(io.StringIO(CLEAN))
    full = pd.get_dummies(frame[["größe", "città"]], drop_first=True).assign(one=1).astype(float)
    model = fit_text(read, text)
    assert list(model.coef) == ["größe", "città[Zürich]", "città[Évry]"]
    assert_allclose([*model.slopes, model.intercept], np.linalg.lstsq(full, frame.y)[0])


@READERS
@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1.5,", '"1,5",'), "'größe' .* numbers stored as text, such as '1,5'"),
        (CLEAN.replace("2.5,Z", "n/a,Z"), "'größe' of X (has 1 missing|holds numbers .* 'n/a')"),
        (CLEAN.replace(",5.9", ',"5,9"'), "y must hold numbers, but it holds text"),
        (CLEAN + ",,\n", "1 entirely empty row, and so column 'größe'"),
        (CLEAN.replace("Évry,9.5", ",9.5"), "'città' of X has 1 missing"),
    ],
    ids=["decimal comma", "n/a", "comma in y", "empty row", "blank level"],
)
def test_a_faulty_file_gets_the_column_and_the_cause(read, text, message):
    with pytest.raises(ValueError, match=message):
        fit_text(read, text)


def test_prediction_matches_columns_and_levels_by_name():
    frame = pd.read_csv(io.StringIO(CLEAN))
    model = glm.fit(frame[["größe", "città"]], frame.y)
    other = frame.iloc[[3, 1]][["città", "größe"]].astype({"città": "category"})
    assert_array_equal(model.predict(other), model.predict(frame)[[3, 1]])
    with pytest.raises(ValueError, match="'città' of X has the level 'Bonn'"):
        model.predict(frame.assign(città="Bonn"))


def test_formulaic_output_works_as_it_is():
    import statsmodels.formula.api as smf

    X, y = data("poisson")
    frame = pd.DataFrame({"a": X[:, 0], "g": np.where(X[:, 1] > 0, "u", "v"), "y": y})
    response, matrix = formulaic.model_matrix("y ~ a * g + I(a**2)", frame)
    theirs = smf.poisson("y ~ a * g + I(a**2)", frame).fit(disp=False, tol=1e-12)
    new = matrix.model_spec.get_model_matrix(frame[:3])
    model = glm.fit(matrix, response, family="poisson")
    assert {**model.coef, "Intercept": model.intercept} == pytest.approx(dict(theirs.params))
    assert model.coef["Intercept"] == 0
    assert_allclose(model.predict(new), theirs.predict(frame[:3]))
    own = glm.fit(matrix, response, family="poisson", intercept=False)
    assert own.coef == pytest.approx(dict(theirs.params))


def test_a_model_survives_a_file_and_a_pickle_with_its_run(tmp_path):
    X, y = data("binomial")
    model = glm.fit(X, np.where(y, "yes", "no"), family="binomial", l2=0.1, offset=X[:, 4])
    history = model.result.history
    assert_array_equal(history.step, np.arange(model.result.steps + 1))
    assert (np.diff(history.value) < 1e-15).all() and history.value[-1] == model.result.value
    model.save(tmp_path / "model.safetensors")
    for copy in (jaxgd.load(tmp_path / "model.safetensors"), pickle.loads(pickle.dumps(model))):
        assert repr(copy) == repr(model) and repr(copy.result) == repr(model.result)
        assert copy.classes == ("no", "yes")
        assert_array_equal(copy.result.params["slopes"], model.slopes)
        assert_array_equal(copy.result.history.value, history.value)
        assert_array_equal(copy.predict(X, offset=y), model.predict(X, offset=y))
        with pytest.raises(ValueError, match="needs offset"):
            copy.predict(X)
