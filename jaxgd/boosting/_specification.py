"""A caller's data and options, read and checked once for all the fits that are made of them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np

from jaxgd._core import checks
from jaxgd._models.additive.observations import Dataset, read_observations, weighted_rows
from jaxgd._models.additive.options import refuse_transformation, refuse_unknown, up_to_one
from jaxgd._models.design.columns import first_few
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd._models.design.reading import read_table
from jaxgd.boosting._engine.candidates import Candidates
from jaxgd.boosting._engine.log import SUMMARY_WIDTH
from jaxgd.boosting._requests import (
    Learners,
    factors_among,
    make_candidates,
    read_learners,
    read_mandatory,
)
from jaxgd.boosting._store import Store
from jaxgd.families import Family, _names
from jaxgd.families._base import Label


@dataclasses.dataclass(frozen=True, eq=False)
class Specification(Dataset):
    """The rows, learners and options that all fits of one call share.

    `start` is the caller's constant for the predictor, or a vector for several.
    """

    candidates: Candidates
    store: Store
    rate: float
    step_length: str
    start: float | np.ndarray | None

    @property
    def parameters(self) -> tuple[Label, ...]:
        return self.family.parameters(self.observations.classes)

    @property
    def predictor_count(self) -> int:
        return len(self.parameters) or 1

    def check_steps(self, steps: int, paths: int = 0) -> int:
        """`steps`, if a path of that length fits in memory beside `paths` curves of risk."""
        steps = checks.count("steps", steps, 0)
        mandatory = len(self.candidates.terms_of(self.candidates.mandatory))
        carried = mandatory * self.predictor_count
        numbers = 3 * (SUMMARY_WIDTH + int(self.candidates.widths.max()) + carried) + paths
        checks.fits_in_memory(f"A path of {steps:,} steps", 8 * numbers * steps, "take fewer steps")
        return steps


def read_specification(
    X: Features,
    y: Target,
    *,
    family: str | Family = "gaussian",
    rate: float = 0.1,
    step_length: str = "newton",
    weights: PerRow | None = None,
    offset: PerRow | None = None,
    strata: PerRow | None = None,
    groups: PerRow | None = None,
    start: float | Mapping[Label, float] | None = None,
    learners: Learners = None,
    mandatory: Sequence[str] = (),
    **unknown: object,
) -> Specification:
    """Check the arguments of `fit`, and put X on the device. Needs the float64 scope."""
    refuse_transformation("boosting")
    refuse_unknown(unknown, "fit")
    family, requests = _names.resolve(family), read_learners(learners)
    rate = up_to_one("rate", rate, 0)
    checks.choice("step_length", step_length, ("newton", "gradient"))
    mandatory, factors = read_mandatory(mandatory), factors_among(requests)
    # Where every entry reaches a linear learner, its variance shows a missing value for free.
    unchecked = requests == {None: {}} and not mandatory and weights is None
    whole = read_table(X, factors=factors, check_finite=not unchecked)
    observations = read_observations(
        whole, family, y, weights, offset, strata=strata, groups=groups
    )
    rows = weighted_rows(whole, observations, family)
    table, observations = rows.table, rows.observations
    parameters = family.parameters(observations.classes)
    constant = _read_start(start, parameters)
    candidates = make_candidates(
        table, requests, parameters, mandatory, as_in_mboost=step_length == "gradient"
    )
    design = dataclasses.replace(table.design, open=candidates.open_factors)
    return Specification(
        table=dataclasses.replace(table, design=design),
        observations=observations,
        family=family,
        whole=whole,
        kept=rows.kept,
        candidates=candidates,
        store=Store(table, candidates),
        rate=rate,
        step_length=step_length,
        start=constant,
    )


def _read_start(start: object, parameters: tuple[Label, ...]) -> float | np.ndarray | None:
    """The caller's `start` as a number, or as a vector in the order of `parameters`."""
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
