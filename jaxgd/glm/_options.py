"""Read and check what `fit`, `path` and `cross_validate` are all given."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._models.additive.observations import Observations, read_observations
from jaxgd._models.additive.options import not_negative, refuse_transformation, switch
from jaxgd._models.design.design import Design
from jaxgd._models.design.reading import read_table
from jaxgd._models.design.table import FeatureTable
from jaxgd._models.threads import threads_for
from jaxgd.families import Family, _names


@dataclasses.dataclass(frozen=True, eq=False)
class FitInputs:
    """Data and options, for any penalty. `penalty_factor` has the columns whose factor is not 1."""

    table: FeatureTable
    observations: Observations
    family: Family
    intercept: bool
    standardize: bool
    penalty_factor: dict[str, float]
    max_rounds: int
    frequencies: bool = False

    @property
    def has_precisions(self) -> bool:
        """Whether a weight divides its row's variance. Otherwise it repeats the row."""
        return self.family.has_dispersion and not self.frequencies

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Float64, and no warnings of numbers that are not finite: a fit looks for those."""
        rows, terms = len(self.table), len(self.table.design.terms)
        predictors = len(self.family.parameters(self.observations.classes)) or 1
        gram_work = rows * terms * min(rows, terms)  # made for one pair of predictors at a time
        factoring_work = terms * min(rows, terms) ** 2 * predictors**3
        with (
            precision.scope(True),
            np.errstate(all="ignore"),
            threads_for(max(gram_work, factoring_work)),
        ):
            yield

    def weighted(self, uses: np.ndarray) -> "FitInputs":
        """The same, with each row used so many times."""
        observations = dataclasses.replace(
            self.observations, weights=self.observations.weights * uses
        )
        return dataclasses.replace(self, observations=observations)


def read_inputs(
    caller: str,
    X: Any,
    y: Any,
    *,
    family: Any,
    standardize: Any,
    penalty_factor: Any,
    intercept: Any,
    weights: Any,
    offset: Any,
    strata: Any,
    max_rounds: Any,
    frequencies: bool = False,
) -> FitInputs:
    family, max_rounds = smooth_family(caller, family), checks.count("max_rounds", max_rounds)
    switches = switch("intercept", intercept), switch("standardize", standardize)
    refuse_transformation(caller)
    table = read_table(X, check_finite=False)
    observations = read_observations(table, family, y, weights, offset, strata=strata)
    return FitInputs(
        table,
        observations,
        family,
        *switches,
        _factors(penalty_factor, table.design),
        max_rounds,
        switch("frequencies", frequencies),
    )


def smooth_family(caller: str, given: Any) -> Family:
    family = _names.resolve(given)
    if not family.suits_glm:
        raise ValueError(f"{caller} cannot fit the {family.name} family; use jaxgd.boosting.fit")
    if family.is_kinked:
        raise ValueError(
            f"family must be smooth, but the {family.name} loss has a kink. Use Huber or "
            "Expectile, or jaxgd.boosting.fit."
        )
    return family


def _factors(given: Any, design: Design) -> dict[str, float]:
    if given is None:
        return {}
    if isinstance(given, Mapping) or hasattr(given, "items"):  # a pandas Series has names too
        named = {str(name): value for name, value in given.items()}
    elif np.shape(given) == (len(design.names),):
        named = dict(zip(design.names, np.asarray(given).tolist(), strict=True))
    else:
        got = f"shape {np.shape(given)}" if np.ndim(given) else repr(given)
        raise ValueError(
            "penalty_factor must be a dict by column name, or a number for each of the "
            f"{len(design.names):,} columns of X; got {got}"
        )
    for name in named:
        design.place(name, " for penalty_factor")
    factors = {name: not_negative(f"penalty_factor[{name!r}]", x) for name, x in named.items()}
    return {name: factor for name, factor in factors.items() if factor != 1}
