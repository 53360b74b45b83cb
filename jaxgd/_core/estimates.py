"""The table of a fit's estimates, with their errors and intervals."""

import math
from typing import NamedTuple

import numpy as np

from jaxgd._core import checks
from jaxgd._core.printing import table


class Estimate(NamedTuple):
    """One row. A `mark`, such as "fixed", stands in place of the error."""

    name: str
    value: float
    error: float
    lower: float
    upper: float
    mark: str


def quantile(level: float, degrees_of_freedom: float = np.inf) -> float:
    """How many standard errors a two-sided interval reaches, by Student's t."""
    from scipy import special  # here, since it would slow `import jaxgd`

    tail = (1 - checks.number_between("level", level, 0, 1)) / 2
    if np.isinf(degrees_of_freedom):
        return -float(special.ndtri(tail))
    return -float(special.stdtrit(degrees_of_freedom, tail)) if degrees_of_freedom > 0 else np.inf


def estimates_table(estimates: list[Estimate], level: float) -> list[str]:
    """The lines of the table. Each number has enough digits to show its error."""
    tails = f"{50 * (1 - level):g}%", f"{50 * (1 + level):g}%"
    rows = [("parameter", "estimate", "std err", *tails)]
    for name, value, error, lower, upper, mark in estimates:
        digits = 6
        if 0 < error < abs(value) < np.inf:
            digits = min(max(digits, 3 + math.ceil(math.log10(abs(value) / error))), 17)
        value_text, *ends = (f"{x:.{digits}g}" for x in (value, lower, upper))
        rows.append((name, value_text, mark or f"{error:.4g}", ends[0], ends[1]))
    return table(rows)
