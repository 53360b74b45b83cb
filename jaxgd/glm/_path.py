"""`jaxgd.glm.path`."""

import dataclasses
import functools

import numpy as np
from numpy.typing import ArrayLike

from jaxgd._core import checks
from jaxgd._core.driver import Driver
from jaxgd._core.printing import table
from jaxgd._core.status import Interrupted
from jaxgd._models.additive.options import FamilyLike, not_negative
from jaxgd._models.design.inputs import Features, PerRow, Target
from jaxgd.glm._fit import fit_and_warn
from jaxgd.glm._grid import Grid, Mix, read_grid
from jaxgd.glm._model import GLM
from jaxgd.glm._options import FitInputs, PenaltyFactor, read_inputs
from jaxgd.glm._path_following import PathFollower
from jaxgd.glm._regression import Regression
from jaxgd.glm._warnings import warn

PRINTED_FITS = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Path:
    """What `jaxgd.glm.path` returns: a fit for each of `penalties`, which fall.

    Attributes:
        l1_ratio, y_scale: λ means `l1=λ * l1_ratio` and `l2=λ * (1 - l1_ratio) / y_scale`.
            `y_scale` is 1, except on the default grid of an elastic net's cross-validation.
        models: The `GLM` of each.
        spreads: The standard deviation of each of `terms`.
    """

    penalties: np.ndarray
    l1_ratio: float
    y_scale: float
    models: tuple[GLM, ...]
    spreads: np.ndarray
    _inputs: FitInputs | None
    _checksums: np.ndarray

    @property
    def _mix(self) -> Mix:
        return Mix(self.l1_ratio, self.y_scale)

    @property
    def terms(self) -> tuple[str, ...]:
        """The name of each slope."""
        return self.models[0].design.terms

    @functools.cached_property
    def slopes(self) -> np.ndarray:
        """The slopes, as penalties by terms; by classes and terms if it is multinomial."""
        return np.stack([model.slopes for model in self.models])

    @property
    def intercepts(self) -> np.ndarray:
        """The intercept at each penalty; for each penalty and class if it is multinomial."""
        intercepts = np.array([[x.intercept for x in model.predictors] for model in self.models])
        return intercepts if self.models[0].parameters else intercepts[:, 0]

    @property
    def deviances(self) -> np.ndarray:
        """The deviance of the training rows at each penalty."""
        return np.array([model.deviance for model in self.models])

    @property
    def sizes(self) -> np.ndarray:
        """How many terms have a slope that is not 0."""
        return np.array(
            [np.count_nonzero(np.atleast_2d(x.slopes).any(axis=0)) for x in self.models]
        )

    def at(self, penalty: float) -> GLM:
        """The fit for a penalty. One that is not among `penalties` is fitted now, not interpolated.

        For that the path refers to X, and raises a `ValueError` if X has changed. A copy or a
        pickle of the path holds no rows, and has only `penalties`.
        """
        penalty = not_negative("penalty", penalty)
        nearest = int(np.argmin(abs(self.penalties - penalty)))
        if abs(self.penalties[nearest] - penalty) <= 1e-12 * penalty:
            return self.models[nearest]
        if self._inputs is None or self._has_changed(self._inputs):
            cause = "X has changed since" if self._inputs else "a copy of a path holds no rows"
            raise ValueError(
                f"the path has no fit for the penalty {penalty:g}, and {cause}; the nearest that "
                f"it has is penalties[{nearest}]"
            )
        return fit_and_warn(self._inputs, *self._mix.weights(penalty))

    def _has_changed(self, inputs: FitInputs) -> bool:
        with inputs.scope():
            now = _checksums(Regression(inputs, *self._mix.weights(), for_path=True))
        return not np.allclose(now, self._checksums, rtol=1e-9, atol=0)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_inputs": None}

    def __repr__(self) -> str:
        first, sizes = self.models[0], self.sizes
        places = np.unique(np.linspace(0, len(self.models) - 1, PRINTED_FITS).round().astype(int))
        rows = [
            (str(k), f"{self.penalties[k]:.4g}", f"{sizes[k]:,}", f"{self.models[k].deviance:.6g}")
            for k in places
        ]
        headline = (
            f"GLM path: {first.family.name}, l1_ratio={self.l1_ratio:g}, {len(self.models):,} "
            f"penalties, {len(self.terms):,} terms"
        )
        if failures := sum(not model.result.converged for model in self.models):
            headline += f", {failures:,} NOT CONVERGED"
        return "\n".join([headline, *table([("", "penalty", "slopes", "deviance"), *rows])])


def _checksums(regression: Regression) -> np.ndarray:
    """A number for each term, which tells if the caller has changed X, as the inputs share it."""
    matrix = regression.source.matrix
    return matrix.transposed_times(np.random.default_rng(0).random(matrix.shape[0]))


def path(
    X: Features,
    y: Target,
    *,
    family: FamilyLike = "gaussian",
    l1_ratio: float = 1.0,
    penalties: ArrayLike = 100,
    min_ratio: float | None = None,
    standardize: bool = True,
    penalty_factor: PenaltyFactor | None = None,
    intercept: bool = True,
    weights: PerRow | None = None,
    offset: PerRow | None = None,
    strata: PerRow | None = None,
    max_rounds: int = 200,
    progress: bool | None = None,
) -> Path:
    """Fit the elastic net for many penalties, each from the last one's answer, as glmnet does.

    For a penalty λ it is the fit of `glm.fit` with `l1=λ * l1_ratio` and `l2=λ * (1 - l1_ratio)`.

    Args:
        X, y, family: As for `fit`.
        l1_ratio: From 0 for the ridge to 1 for the lasso.
        penalties: The values, which are put in falling order; or how many. Those then run evenly
            on a log scale, from the least that leaves every penalised slope at 0. A ridge starts
            where a column's standard deviation moves the fit by about 0.001 standard deviations
            of y, or by 0.001 on a log or logit scale. The values may include 0.
        min_ratio: With a count of penalties, the last over the first. The default is 1e-4, or 0.01
            if there are fewer rows than terms.
        standardize: Whether the penalty acts on each slope times its column's standard deviation.
            That is weighted, has the divisor n, and applies to indicators too. The slopes come
            back on the original scale either way.
        penalty_factor, intercept, weights, offset, strata, max_rounds: As for `fit`.
        progress: Whether to show a bar. `None` shows one after two seconds in a terminal.

    Returns:
        The `penalties`, `slopes` and `intercepts`, and `at` for a `GLM`. After Ctrl-C, the
        finished part is the `result` of `jaxgd.Interrupted`.
    """
    grid = read_grid(l1_ratio, penalties, min_ratio)
    inputs = read_inputs(
        "glm.path",
        X,
        y,
        family=family,
        standardize=standardize,
        penalty_factor=penalty_factor,
        intercept=intercept,
        weights=weights,
        offset=offset,
        strata=strata,
        max_rounds=max_rounds,
    )
    with inputs.scope(), Driver(grid.length, progress, unit="fit") as driver:
        result, found = whole_path(inputs, grid, driver)
    warn(found)
    if result is None or len(result.models) < grid.length:
        raise Interrupted(result)
    return result


def whole_path(inputs: FitInputs, grid: Grid, driver: Driver) -> tuple[Path | None, list[Warning]]:
    """The path of all the rows, as far as it gets before Ctrl-C, and what to warn of."""
    checks.fits_in_memory(
        f"a path of {grid.length:,} penalties for {inputs.table.describe_size()}",
        16 * grid.length * len(inputs.table.design.terms),
        "use fewer penalties",
    )
    try:
        follower, models = PathFollower(inputs, grid.mix), []
    except KeyboardInterrupt:
        return None, []
    regression = follower.regression
    penalties = grid.penalties(regression, follower.start)
    if grid.values is None and inputs.penalty_factor and not regression.is_penalised:
        raise ValueError("penalty_factor is 0 for every column, so there is no path; use glm.fit")
    try:
        for fit in follower.follow(penalties, driver):
            models.append(fit.make_model())
    except KeyboardInterrupt:
        driver.interrupted = True
    if not models:
        return None, follower.warnings
    spreads = regression.coding.reported_spreads(regression.spreads, regression.response.share)
    result = Path(
        penalties=penalties[: len(models)],
        l1_ratio=grid.mix.l1_ratio,
        y_scale=grid.mix.y_scale,
        models=tuple(models),
        spreads=spreads,
        _inputs=inputs,
        _checksums=_checksums(regression),
    )
    return result, follower.warnings
