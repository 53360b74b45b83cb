"""A caller's data and options, read and checked once for all the fits that are made of them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.observations import Dataset, read_observations, weighted_rows
from jaxgd._models.additive.options import refuse_transformation, refuse_unknown, up_to_one
from jaxgd._models.design.columns import first_few
from jaxgd._models.design.reading import read_table
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._engine.log import SUMMARY_WIDTH
from jaxgd.boosting._requests import factors_among, make_candidates, read_learners, read_mandatory
from jaxgd.boosting._store import Store
from jaxgd.families import _names


@dataclasses.dataclass(frozen=True, eq=False)
class Specification(Dataset):
    """`start` is the caller's constant for the predictor, or a vector for several."""

    candidates: Candidates
    store: Store
    rate: float
    step_length: str
    start: Any

    @property
    def parameters(self) -> tuple[Any, ...]:
        return self.family.parameters(self.observations.classes)

    @property
    def predictor_count(self) -> int:
        return len(self.parameters) or 1

    def check_steps(self, steps: Any, paths: int = 0) -> int:
        """`steps`, if a path of that length fits in memory beside `paths` curves of risk."""
        steps = checks.count("steps", steps, 0)
        mandatory = len(self.candidates.terms_of(self.candidates.mandatory))
        carried = mandatory * self.predictor_count
        numbers = 3 * (SUMMARY_WIDTH + int(self.candidates.widths.max()) + carried) + paths
        checks.fits_in_memory(f"A path of {steps:,} steps", 8 * numbers * steps, "take fewer steps")
        return steps


def read_specification(
    X: Any,
    y: Any,
    *,
    family: Any = "gaussian",
    rate: Any = 0.1,
    step_length: Any = "newton",
    weights: Any = None,
    offset: Any = None,
    strata: Any = None,
    start: Any = None,
    learners: Any = None,
    mandatory: Any = (),
    **unknown: Any,
) -> Specification:
    """The options are those of `fit`. Needs the float64 scope."""
    refuse_transformation("boosting")
    refuse_unknown(unknown, "fit")
    family, learners = _names.resolve(family), read_learners(learners)
    rate = up_to_one("rate", rate, 0)
    checks.choice("step_length", step_length, ("newton", "gradient"))
    mandatory, factors = read_mandatory(mandatory), factors_among(learners)
    # Where every entry reaches a linear learner, its variance shows a missing value for free.
    unchecked = learners == {None: {}} and not mandatory and weights is None
    whole = read_table(X, factors=factors, check_finite=not unchecked)
    observations = read_observations(whole, family, y, weights, offset, strata=strata)
    rows = weighted_rows(whole, observations, family)
    table, observations = rows.table, rows.observations
    parameters = family.parameters(observations.classes)
    start = _read_start(start, parameters)
    candidates = make_candidates(
        table, learners, parameters, mandatory, as_in_mboost=step_length == "gradient"
    )
    design = dataclasses.replace(table.design, open=candidates.open_factors)
    data = dataclasses.replace(table, design=design), observations, family, whole, rows.kept
    return Specification(*data, candidates, Store(table, candidates), rate, step_length, start)


def _read_start(start: Any, parameters: tuple[Any, ...]) -> Any:
    if start is None:
        return None
    if not parameters:
        return checks.number_between("start", start, -np.inf, np.inf)
    if not isinstance(start, Mapping) or set(start) != set(parameters):
        raise ValueError(
            f"start must be a dict with a number on the link scale for each of "
            f"{first_few(parameters, 10)}, got {start!r}"
        )
    return np.array(
        [checks.number_between(f"start[{x!r}]", start[x], -np.inf, np.inf) for x in parameters]
    )
