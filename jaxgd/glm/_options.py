"""Read and check what `fit`, `path` and `cross_validate` are all given."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping
from typing import TypeAlias

import numpy as np

from jaxgd._core import checks, precision
from jaxgd._models.additive.observations import Observations, read_observations
from jaxgd._models.additive.options import FamilyLike, not_negative, refuse_transformation, switch
from jaxgd._models.design.design import Design
from jaxgd._models.design.inputs import Features, PerRow, Series, Target
from jaxgd._models.design.reading import read_table
from jaxgd._models.design.table import FeatureTable
from jaxgd._models.threads import threads_for
from jaxgd.families import Family, _names

#: A number for some columns by name, or for each column in order.
PenaltyFactor: TypeAlias = Mapping[str, float] | Mapping[int, float] | Series | np.ndarray


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class FitInputs:
    """Data and options, for any penalty. `penalty_factor` has the columns whose factor is not 1."""

    table: FeatureTable
    observations: Observations
    family: Family
    intercept: bool
    standardize: bool
    penalty_factor: dict[str, float]
    max_rounds: int
    frequencies: bool

    @property
    def has_precisions(self) -> bool:
        """Whether a weight divides its row's variance. Otherwise it repeats the row."""
        has_free_scale = self.family.has_dispersion or not self.family.has_likelihood
        return has_free_scale and not self.frequencies

    @contextlib.contextmanager
    def scope(self) -> Iterator[None]:
        """Set what a fit needs: float64, BLAS's threads, and no warnings of infinity or NaN.

        The fit looks for those itself.
        """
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
        """The same inputs, with each row used so many times."""
        weights = self.observations.weights * uses
        observations = dataclasses.replace(self.observations, weights=weights)
        return dataclasses.replace(self, observations=observations)


def read_inputs(
    caller: str,
    X: Features,
    y: Target,
    *,
    family: FamilyLike,
    standardize: bool,
    penalty_factor: PenaltyFactor | None,
    intercept: bool,
    weights: PerRow | None,
    offset: PerRow | None,
    strata: PerRow | None,
    max_rounds: int,
    frequencies: bool = False,
    groups: PerRow | None = None,
) -> FitInputs:
    """Check the arguments of the public function that is named `caller`."""
    family, max_rounds = smooth_family(caller, family), checks.count("max_rounds", max_rounds)
    intercept, standardize = switch("intercept", intercept), switch("standardize", standardize)
    refuse_transformation(caller)
    table = read_table(X, check_finite=False)
    return FitInputs(
        table=table,
        observations=read_observations(
            table, family, y, weights, offset, strata=strata, groups=groups
        ),
        family=family,
        intercept=intercept,
        standardize=standardize,
        penalty_factor=_read_penalty_factor(penalty_factor, table.design),
        max_rounds=max_rounds,
        frequencies=switch("frequencies", frequencies),
    )


def smooth_family(caller: str, given: FamilyLike) -> Family:
    """The family that the caller means. One that Newton's method cannot fit is refused."""
    family = _names.resolve(given)
    if not family.suits_glm:
        raise ValueError(f"{caller} cannot fit the {family.name} family; use jaxgd.boosting.fit")
    if family.is_kinked:
        raise ValueError(
            f"family must be smooth, but the {family.name} loss has a kink. Use Huber or "
            "Expectile, or jaxgd.boosting.fit."
        )
    return family


def _read_penalty_factor(given: PenaltyFactor | None, design: Design) -> dict[str, float]:
    if given is None:
        return {}
    if hasattr(given, "items"):  # a pandas Series has names too
        named = {str(name): value for name, value in given.items()}
    elif (array := np.asarray(given)).shape == (len(design.names),):
        named = dict(zip(design.names, array.tolist(), strict=True))
    else:
        got = f"shape {array.shape}" if array.ndim else repr(given)
        raise ValueError(
            "penalty_factor must be a dict by column name, or a number for each of the "
            f"{len(design.names):,} columns of X; got {got}"
        )
    for name in named:
        design.place(name, " for penalty_factor")
    factors = {name: not_negative(f"penalty_factor[{name!r}]", x) for name, x in named.items()}
    return {name: factor for name, factor in factors.items() if factor != 1}
