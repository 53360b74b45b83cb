"""Random intercepts and slopes."""

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.term import Term, read_by, term_kind
from jaxgd.boosting._learners.categorical import Levels


def random(df: float = 4, *, by: str | None = None) -> Term:
    """An effect for each level of a factor, shrunk towards 0. A new level predicts 0.

    Each value of a numeric column becomes a level.

    Args:
        df: The flexibility of one step, as tr(2H - H²).
        by: A column, to fit a slope on it for each level in place of an intercept.
    """
    return Random(df=checks.number_between("df", df, 0, np.inf), by=read_by(by))


@term_kind
class Random(Levels):
    """An effect for each level under a ridge, which a model holds as a curve."""

    kind = "random"

    df: float | None = 4
