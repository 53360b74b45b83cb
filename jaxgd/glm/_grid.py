"""The penalties of a path: those that the caller asks for, and where a default grid lies."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._models.additive.options import not_negative
from jaxgd.glm._options import FitInputs
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.problem import NullFit, Point
from jaxgd.glm._solver.response import Response
from jaxgd.glm._starts import largest_l1

LEAST_L1_RATIO = 1e-3  # a ridge never reaches 0, so as in glmnet it starts where this would
MIN_RATIO, WIDE_MIN_RATIO = 1e-4, 0.01


class Mix(NamedTuple):
    """How a penalty is shared between the lasso and the ridge, whose part `y_scale` divides."""

    l1_ratio: float
    y_scale: float = 1.0

    def weights(self, penalty: float = 1.0) -> tuple[float, float]:
        """The `l1` and the `l2` of a fit at this penalty."""
        return penalty * self.l1_ratio, penalty * (1 - self.l1_ratio) / self.y_scale


class Grid(NamedTuple):
    """The caller's choice of penalties: their `values`, or else just how many."""

    mix: Mix
    length: int
    values: np.ndarray | None = None
    min_ratio: float | None = None

    @property
    def is_default(self) -> bool:
        """Whether the caller has left the range of the penalties open."""
        return self.values is None and self.min_ratio is None

    def penalties(self, regression: Regression, start: Point) -> np.ndarray:
        """The penalties in falling order. `start` is the fit that an infinite one would give."""
        if self.values is not None:
            return self.values
        rows = np.count_nonzero(regression.inputs.observations.weights)
        is_wide = rows < len(regression.coding.table.design.terms)
        min_ratio = self.min_ratio or (WIDE_MIN_RATIO if is_wide else MIN_RATIO)
        if l1_ratio := self.mix.l1_ratio:
            first = largest_l1(regression, start) / max(l1_ratio, LEAST_L1_RATIO)
        else:
            effect = LEAST_L1_RATIO * response_scale(regression.inputs)
            first = _l2_for_effect(regression, start, effect)
        first = (1 + 1e-9) * first or 1.0
        return np.geomspace(first, first * min_ratio, self.length)


def _l2_for_effect(regression: Regression, point: Point, effect: float) -> float:
    """The `l2` at which a column's standard deviation adds at most `effect` to `point`."""
    spreads = regression.for_each_predictor(regression.basis.of_terms(regression.spreads))
    penalised = (regression.penalty.l2 > 0) & regression.problem.movable
    effects = abs(point.gradient * spreads)[penalised] / regression.penalty.l2[penalised]
    return regression.l2 * float(effects.max(initial=0)) / effect


def read_grid(l1_ratio: float, penalties: ArrayLike, min_ratio: float | None) -> Grid:
    """Check the options of `path` that have these names."""
    if (l1_ratio := not_negative("l1_ratio", l1_ratio)) > 1:
        raise ValueError(f"l1_ratio must be from 0 to 1, got {l1_ratio:g}")
    if min_ratio is not None:
        min_ratio = checks.number_between("min_ratio", min_ratio, 0, 1)
    shape = np.shape(penalties)
    if not shape:
        if isinstance(penalties, float | np.floating):
            raise ValueError(
                f"penalties must be a count or a list of values, got {penalties}; for that one "
                f"penalty write [{penalties}]"
            )
        return Grid(Mix(l1_ratio), checks.count("penalties", penalties), min_ratio=min_ratio)
    if len(shape) > 1 or not shape[0]:
        raise ValueError(f"penalties must be a count or a list of values, got shape {shape}")
    if min_ratio is not None:
        raise ValueError("min_ratio goes with a count of penalties, not with their values")
    given = np.asarray(penalties, object)
    values = [not_negative(f"penalties[{k}]", x) for k, x in enumerate(given)]
    return Grid(Mix(l1_ratio), len(values), values=np.sort(values)[::-1])


def response_scale(inputs: FitInputs) -> float:
    """The spread of y about its best constant if the fit has the units of y, and otherwise 1.

    For least squares it is the standard deviation. Needs the `scope` of the inputs.
    """
    family, probe = inputs.family, np.array([-1.0, 2.0])
    if inputs.observations.classes or not np.array_equal(family.inverse_link(probe), probe):
        return 1.0
    response = Response(family, inputs.observations)
    null, counted = NullFit.of(response), response.share > 0
    residuals = null.rows.slope[counted] / np.sqrt(response.share[counted]) / null.total_curvature
    return float(np.hypot.reduce(residuals, initial=0)) or 1.0
