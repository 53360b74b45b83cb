import io
import unicodedata

import formulaic
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import scipy.interpolate

from jaxgd._models.design.reading import read_table
from jaxgd._models.design.splines import BSplines

COLUMNS = {
    "age": [30, 41, 52, 63],
    "dose": [0.5, 1.5, 2.5, 4.0],
    "smoker": [True, False, True, True],
    "town": ["Évora", "Braga", "Porto", "Braga"],
}
TERMS = ("age", "dose", "smoker", "town[Porto]", "town[Évora]")
MATRIX = [[30, 0.5, 1, 0, 1], [41, 1.5, 0, 0, 0], [52, 2.5, 1, 1, 0], [63, 4, 1, 0, 0]]
FRAMES = {
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "pandas object": lambda columns: pd.DataFrame(columns, dtype=object),
    "polars": pl.DataFrame,
    "arrow": pa.table,
    "dict": dict,
}
every_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
every_reader = pytest.mark.parametrize("read_csv", [pd.read_csv, pl.read_csv], ids=["pd", "pl"])


@every_frame
def test_every_kind_of_frame_gives_the_same_matrix(frame):
    table = read_table(frame(COLUMNS))
    assert table.design.terms == TERMS
    np.testing.assert_array_equal(table.dense(), MATRIX)
    slopes = np.arange(5.0)
    np.testing.assert_allclose(table.times(slopes), np.array(MATRIX) @ slopes)


@every_frame
@pytest.mark.parametrize("name", COLUMNS)
def test_a_null_is_named_with_its_column_and_count(frame, name):
    with pytest.raises(ValueError, match=f"column '{name}' of X has 2 missing"):
        read_table(frame(COLUMNS | {name: [None, *COLUMNS[name][1:3], None]}))


@every_frame
def test_columns_and_levels_are_matched_by_name(frame):
    design = read_table(frame(COLUMNS)).design
    later = {name: COLUMNS[name][2:0:-1] for name in reversed(COLUMNS)} | {"extra": [1, 2]}
    np.testing.assert_array_equal(read_table(frame(later), design).dense(), MATRIX[2:0:-1])
    with pytest.raises(ValueError, match="column 'town' of X has the level 'Faro'"):
        read_table(frame(later | {"town": ["Faro", "Braga"]}), design)
    later["ages"] = later.pop("age")
    with pytest.raises(ValueError, match="lacks the column 'age'.*nearest is 'ages'"):
        read_table(frame(later), design)


def test_the_reference_level_follows_the_order_of_the_dtype():
    sizes, order = ["large", "small", "medium"], ["small", "medium", "large", "unused"]
    for frame in (
        pd.DataFrame({"size": pd.Categorical(sizes, order)}),
        pl.DataFrame({"size": pl.Series(sizes, dtype=pl.Enum(order))}),
    ):
        assert read_table(frame).design.terms == ("size[medium]", "size[large]")
    unordered = pl.DataFrame({"size": pl.Series(sizes, dtype=pl.Categorical)})
    assert read_table(unordered).design.terms == ("size[medium]", "size[small]")


def test_arrays_and_memory_maps_are_not_copied(tmp_path):
    np.save(tmp_path / "X.npy", np.ones((5, 3), np.float32))
    for X in (np.ones((5, 3)), np.load(tmp_path / "X.npy", mmap_mode="r")):
        table = read_table(X)
        assert np.shares_memory(table.dense(), X)
        assert (table.dtype, table.design.names) == (X.dtype, ("x0", "x1", "x2"))


@pytest.mark.parametrize("output", ["pandas", "numpy", "sparse"])
def test_a_formulaic_matrix_is_read_as_it_is(output):
    X = formulaic.model_matrix("dose + town", pd.DataFrame(COLUMNS), output=output)
    expected = np.column_stack([np.ones(4), np.array(MATRIX)[:, [1, 3, 4]]])
    np.testing.assert_array_equal(read_table(X).dense(), expected)


@every_reader
def test_stray_spaces_and_both_spellings_of_an_accent_are_one_level(read_csv):
    decomposed = unicodedata.normalize("NFD", "Évora")
    table = read_table(read_csv(io.StringIO(f"town\nÉvora\n Braga\n{decomposed} \nBraga\xa0\n")))
    assert table.design.terms == ("town[Évora]",)
    np.testing.assert_array_equal(table.dense().ravel(), [1, 0, 1, 0])


@every_reader
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,b\n"1,5",1\n"2,5",2\n', "column 'a' of X holds numbers stored as text, such as '1,5'"),
        ("a,b\n1.5,1\n2.5,2\nn/a,3\n", "column 'a' of X (has 1 missing|holds numbers.*'n/a')"),
        ("a,b\n1.5,1\n2.5,2\n?,3\n", "column 'a' of X holds numbers stored as text.*'[?]'"),
        ("a,b\n1.5,1\n,\n2.5,3\n", "X has 1 entirely empty row, and so column 'a'"),
        ("a,b\n5%,1\n7%,2\n", "column 'a' of X holds numbers stored as text"),
        ("a,b\n1,1\ninf,2\n", "column 'a' of X has 1 infinite value"),
    ],
)
def test_a_messy_file_gets_a_message_with_column_and_cause(read_csv, text, message):
    with pytest.raises(ValueError, match=message):
        read_table(read_csv(io.StringIO(text)))


@pytest.mark.parametrize(
    ("X", "error", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), ValueError, "duplicate"),
        ({"a": ["x", "y"], "a[y]": [1, 2]}, ValueError, "duplicate"),
        (pd.DataFrame({"day": pd.date_range("2020", periods=2)}), TypeError, "'day'.*unsupported"),
        (pl.DataFrame({"tags": [[1], [2]]}), TypeError, "'tags'.*unsupported"),
        (np.ones((2, 2), complex), TypeError, "'x0'.*unsupported"),
        (pl.LazyFrame({"a": [1]}), TypeError, "collect"),
        (np.ones(3), ValueError, "2-D"),
        (np.ones((0, 3)), ValueError, "empty"),
        ([[1, 2], [3]], ValueError, "ragged"),
        ({"a": [1, 2], "b": [1]}, ValueError, "differ in length"),
        (np.array([[1, np.nan], [2, 3]]), ValueError, "'x1' of X has 1 missing"),
        (np.ma.masked_equal([[1, 0], [2, 3]], 0), ValueError, "'x1' of X has 1 missing"),
    ],
)
def test_bad_input_is_refused(X, error, message):
    with pytest.raises(error, match=message):
        read_table(X).design.terms  # noqa: B018


@pytest.mark.parametrize(
    "levels",
    [
        ["<25", "25-29", ">35"],
        ["0", "1", "2", "3+"],
        ["<=50", ">50"],
        ["0", "1–5", "≥6", "unknown"],
        ["1", "2", "4", ">4"],
        ["< $1,000", "$1,000 to $5,000", "> $5,000"],
        ["2019-20", "2020-21", "2021-22"],
        ["January", "March", "May"],
        ["2024-01-15", "2024-07-15"],
    ],
    ids=str,
)
def test_bands_and_other_labels_are_a_factor(levels):
    assert read_table({"x": levels * 8}).design.levels == {"x": tuple(sorted(levels))}


@pytest.mark.parametrize(
    "values",
    [
        ["<0.1", "<0.1", "0.4", "2.5"],
        ["<5", "7", "31", "120"],
        [*map(str, range(18, 90)), "90+"],
        ["0", "1", "2", "?"],
    ],
    ids=["limit of detection", "whole measurements", "top-coded age", "counts"],
)
def test_measurements_with_a_limit_are_still_numbers_as_text(values):
    with pytest.raises(ValueError, match="column 'x' of X holds numbers stored as text"):
        read_table({"x": values * 8})


@pytest.mark.parametrize(
    "form",
    ["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%Y-%m", "%d %b %Y", "%B %d, %Y", "%b-%y"]
    + ["%Y-%m-%dT%H:%M:%SZ", "%d/%m/%Y %H:%M", "%a, %d %b %Y"],
)
@pytest.mark.parametrize(("dates", "rows"), [(70, 71), (30, 900), (8, 9)])
def test_dates_as_text_are_refused(form, dates, rows):
    days = np.resize(pd.date_range("2020", periods=dates, freq="33D").strftime(form), rows)
    with pytest.raises(ValueError, match="column 'day' of X holds dates stored as text"):
        read_table({"day": days})
    assert len(read_table({"day": pd.Categorical(days)}).design.terms) == dates - 1


def test_identifiers_are_refused_though_a_few_repeat():
    names = [f"patient {k}" for k in range(70)]
    with pytest.raises(ValueError, match="'id' of X holds 70 different texts in 75 rows"):
        read_table({"id": names + names[:5]})
    assert len(read_table({"id": names * 2}).design.terms) == 69


@pytest.mark.parametrize("degree", [1, 2, 3, 5])
def test_the_basis_is_scipys_and_continues_along_its_tangent(degree):
    basis = BSplines(-1.0, 2.0, 6, degree)
    coefficients = np.random.default_rng(0).normal(size=basis.width)
    spline = scipy.interpolate.BSpline(
        -1 + 0.5 * np.arange(-degree, 7 + degree), coefficients, degree
    )
    x = np.linspace(-1, 2, 50)
    np.testing.assert_allclose(basis.curve(coefficients, x), spline(x), atol=1e-12)
    beyond = [spline(-1) - 2 * spline(-1, 1), spline(2) + 3 * spline(2 - 1e-13, 1)]
    np.testing.assert_allclose(basis.curve(coefficients, np.array([-3, 5])), beyond, atol=1e-10)
