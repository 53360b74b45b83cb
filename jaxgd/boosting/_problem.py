"""A caller's data and options, read and checked once for all the fits that are made of them."""

import dataclasses
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._design.reading import read_table
from jaxgd._design.table import Table
from jaxgd._model.observations import Observations, read_observations, refuse_transformation
from jaxgd.boosting import _log
from jaxgd.boosting._learners import Roster, make_roster, read_learners
from jaxgd.boosting._store import Store
from jaxgd.families import Family, _names


@dataclasses.dataclass(frozen=True, eq=False)
class Problem:
    """Rows of weight zero are gone; `kept` marks the others among the rows of `whole`."""

    table: Table
    observations: Observations
    family: Family
    roster: Roster
    store: Store
    rate: float
    step_length: str
    start: float | None
    whole: Table
    kept: np.ndarray

    def check_steps(self, steps: Any, paths: int = 0) -> int:
        """`steps`, if a path of that length fits in memory beside `paths` curves of risk."""
        steps = checks.count("steps", steps, 0)
        numbers = 3 * (_log.COEFFICIENTS + int(self.roster.widths.max())) + paths
        checks.fits_in_memory(f"A path of {steps:,} steps", 8 * numbers * steps, "take fewer steps")
        return steps


def read_problem(
    X: Any,
    y: Any,
    *,
    family: Any = "gaussian",
    rate: Any = 0.1,
    step_length: Any = "newton",
    weights: Any = None,
    offset: Any = None,
    start: Any = None,
    learners: Any = None,
    **unknown: Any,
) -> Problem:
    """The options are those of `fit`. Needs the float64 scope."""
    refuse_transformation("boosting")
    if unknown:
        raise TypeError(f"{next(iter(unknown))!r} is not an option of this function or of fit")
    family, learners = _names.resolve(family), read_learners(learners)
    if (rate := checks.number_between("rate", rate, 0, np.inf)) > 1:
        raise ValueError(f"rate must be above 0 and at most 1, got {rate:g}")
    checks.choice("step_length", step_length, ("newton", "gradient"))
    if start is not None:
        start = checks.number_between("start", start, -np.inf, np.inf)
    factors = [name for name, learner in learners.items() if learner.kind == "categorical"]
    # Where every entry reaches a linear learner, its variance shows a missing value for free.
    unchecked = not learners and weights is None
    whole = read_table(X, factors=factors, check_finite=not unchecked)
    observations = read_observations(whole, family, y, weights, offset)
    table, kept = whole.referenced_by(observations.weights), observations.weights > 0
    if not kept.all():
        table, observations = table.rows(kept), observations.rows(kept)
    roster = make_roster(table, learners, baseline=step_length == "gradient")
    store = Store(table, roster)
    return Problem(
        table, observations, family, roster, store, rate, step_length, start, whole, kept
    )
