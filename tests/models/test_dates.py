"""Dates can group rows, and as survival times they get an error that says what to do."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose
from sklearn.model_selection import GroupKFold

from jaxgd import estimators, glm

RNG = np.random.default_rng(0)
X, Y, DAY = RNG.normal(size=(48, 2)), RNG.normal(size=48), RNG.permutation(48) % 6
DATES = pd.Series(pd.date_range("2020-01-29", periods=6)[DAY])
FORMS = {
    "pandas": lambda x: x,
    "numpy": lambda x: x.to_numpy(),
    "zoned": lambda x: x.dt.tz_localize("UTC"),
    "periods": lambda x: x.dt.to_period("D"),
    "objects": lambda x: list(x.dt.date),
    "polars": lambda x: pl.Series(x.to_numpy()).cast(pl.Date),
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_dates_label_groups_and_folds_as_their_numbers_do(form):
    by_date, by_number = (glm.fit(X, Y, groups=x) for x in (form(DATES), DAY))
    assert_allclose(by_date.covariance, by_number.covariance)
    by_date, by_number = (glm.cross_validate(X, Y, x, penalties=[0.1]) for x in (form(DATES), DAY))
    assert_allclose(by_date.risk, by_number.risk)
    with pytest.raises(ValueError, match=r"groups has 1 missing .* position 5"):
        glm.fit(X, Y, groups=form(DATES.mask(DATES.index == 5)))


def test_dates_in_another_order_than_the_rows_are_refused():
    with pytest.raises(ValueError, match="index of groups differs"):
        glm.fit(pd.DataFrame(X), Y, groups=DATES[::-1])


@pytest.mark.parametrize("labels", [DATES, DATES.astype(str)], ids=["dates", "text"])
def test_an_estimator_names_missing_groups_before_its_splitter_sees_them(labels):
    estimator = estimators.GLMRegressorCV(cv=GroupKFold(3), penalties=[0.1])
    assert_allclose(estimator.fit(X, Y, groups=labels).risk_, estimator.fit(X, Y, groups=DAY).risk_)
    with pytest.raises(ValueError, match=r"groups has 1 missing .* position 5"):
        estimator.fit(X, Y, groups=labels.mask(labels.index == 5))


@pytest.mark.parametrize("start", [DATES, DATES - DATES.min()], ids=["dates", "durations"])
def test_survival_times_must_be_numbers(start):
    with pytest.raises(TypeError, match=r"start in y must hold numbers.*since an origin"):
        glm.fit(X, (start, start + pd.Timedelta(days=9), Y > 0), family="cox")
