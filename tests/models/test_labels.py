"""Labels as people store and mistype them."""

import dataclasses

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxgd
from jaxgd import boosting, glm
from jaxgd._models.design.reading import read_table
from tests.models.test_reading import every_frame


@every_frame
@pytest.mark.parametrize("first", [1_500_000_000_000_000_000, -(2**62), 2**53])
def test_large_integers_are_told_apart(frame, first):
    ids = [first + k for k in (3, 0, 1, 2, 1)]
    table = read_table(frame({"id": ids}), factors=["id"])
    assert table.design.levels["id"] == tuple(str(first + k) for k in range(4))
    assert_array_equal(
        read_table({"id": np.array(ids)}, table.design).column("id"), [3, 0, 1, 2, 1]
    )
    with pytest.raises(ValueError, match=f"has the level '{first + 4}'"):
        read_table(frame({"id": [first + 4]}), table.design)
    assert_allclose(read_table(frame({"id": ids})).dense()[:, 0], np.array(ids, float))


@pytest.mark.parametrize("column", [list, pd.Series, lambda x: pl.Series(x, dtype=pl.UInt64)])
def test_so_are_unsigned_hashes(column):
    table = read_table({"id": column([2**64 - 1, 7, 2**64 - 2])}, factors=["id"])
    assert_array_equal(table.column("id"), [2, 0, 1])


def test_they_serve_as_random_effects_strata_and_folds(tmp_path):
    rng = np.random.default_rng(0)
    small = pd.Series(np.arange(40) % 4)
    large, x, y = (
        small + 1_500_000_000_000_000_000,
        rng.normal(size=(40, 1)),
        rng.random(40) + small,
    )
    options = {"learners": {"id": boosting.random(df=2)}, "steps": 100}
    boosting.fit(pd.DataFrame({"id": large}), y, **options).save(tmp_path / "model")
    expected = boosting.fit({"id": small}, y, **options).predict({"id": small})
    assert_allclose(jaxgd.load(tmp_path / "model").predict({"id": large}), expected)
    assert len(glm.fit(x, (y, y > 0), family="cox", strata=large).strata) == 4
    assert len(glm.cross_validate(x, y, large, penalties=[0.1]).risk) == 4


def test_levels_that_an_earlier_release_saved_still_match():
    ids = [2**60 + 1, 2**61 + 1]
    design = read_table({"id": ["a", "b"], "town": ["a", "b"]}).design
    levels = {"id": tuple(str(int(float(x))) for x in ids), "town": ("Faro", "Por\u200bto")}
    design = dataclasses.replace(design, levels=levels)
    table = read_table(pd.DataFrame({"id": ids, "town": levels["town"]}), design)
    assert_array_equal(table.dense(), [[0, 0], [1, 1]])


@pytest.mark.parametrize(("names", "rows"), [(150, 200), (15, 20), (60, 100), (700, 1000)])
def test_text_is_refused_where_most_levels_have_one_row(names, rows):
    people = [f"person {k % names}" for k in range(rows)]
    if 2 * names - rows <= names / 2:  # the other rows go to one level
        people[names:] = ["unknown"] * (rows - names)
    for fit in (glm.fit, boosting.fit):
        with pytest.raises(ValueError, match="'who' of X holds .* as names and identifiers do"):
            fit({"who": people}, np.arange(rows))
    assert len(read_table({"who": pd.Categorical(people)}).design.levels["who"]) >= names


def test_a_few_rare_levels_are_no_identifiers():
    assert len(read_table({"town": ["Porto"] * 97 + ["Faro", "Beja", "Tomar"]}).design.terms) == 3


@every_frame
@pytest.mark.filterwarnings("error")
def test_invisible_characters_do_not_count(frame):
    towns = [
        "Vila Real",
        "\ufeffVila Real",
        "Vila\xa0Real",
        "Vi\xadla Real\u200b ",
        "Vila Real\ufe0f",
    ]
    table = read_table(frame({"town": [*towns, "\u200eE\u200d\u0301vora"]}))
    assert table.design.levels == {"town": ("Vila Real", "Évora")}
    assert not read_table(frame({"town": ["\u2060Vila Real\x00"]}), table.design).dense().any()
    with pytest.raises(ValueError, match="column 'town' of X has 1 missing"):
        read_table(frame({"town": ["Faro", "\u200b"]}))


@pytest.mark.parametrize("column", [list, pd.Categorical])
def test_labels_that_differ_only_in_case_are_named(column):
    towns, x = column(["Porto", "PORTO", "Porto\u200b", "Braga"] * 5), np.arange(20.0)[:, None] % 7
    fits = {
        "column 'town' of X": lambda: glm.fit({"town": towns}, x[:, 0]),
        "y": lambda: glm.fit(x, towns, family="multinomial", l2=1),
        "strata": lambda: glm.fit(x, (np.arange(20), np.ones(20)), family="cox", strata=towns),
    }
    for label, fit in fits.items():
        with pytest.warns(
            UserWarning, match=f"^{label} has .* case: 'PORTO' and 'Porto'\\."
        ) as seen:
            fit()
        assert [x.filename for x in seen] == [__file__]


@pytest.mark.parametrize(("ordered", "levels"), [(False, "abc"), (True, "cab")])
def test_an_arrow_dictionary_in_pandas_is_a_factor(ordered, levels):
    array = pa.DictionaryArray.from_arrays([1, 0, 2, 1], list("cab"), ordered=ordered)
    frame = pa.table({"g": array}).to_pandas(types_mapper=pd.ArrowDtype)
    model = glm.fit(frame, [1, 5, 3, 2])
    assert model.design.levels == {"g": tuple(levels)}
    assert_allclose(model.predict(frame), [1.5, 5, 3, 1.5])
    with pytest.raises(ValueError, match="column 'g' of X has 1 missing"):
        read_table(frame.reindex(range(5)))
