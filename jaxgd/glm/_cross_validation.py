"""`jaxgd.glm.cross_validate`."""

import contextlib
import dataclasses
import inspect
from typing import Any

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted
from jaxgd._models.additive.folds import Folds, naming, read_folds
from jaxgd._models.additive.observations import weighted_rows
from jaxgd._models.additive.options import refuse_unknown
from jaxgd._models.additive.summary import table
from jaxgd.glm._grid import LEAST_L1_RATIO, Grid, Mix, read_grid, response_scale
from jaxgd.glm._model import GLM
from jaxgd.glm._options import FitInputs, read_inputs
from jaxgd.glm._path import Path, path, whole_path
from jaxgd.glm._path_following import PathFollower
from jaxgd.glm._regression import Estimate
from jaxgd.glm._solver.response import Response
from jaxgd.glm._warnings import warn

# A default grid goes on, by a factor of 10 at a time, while the last such factor gained this much.
MAX_EXTENSIONS = 12
SHARE_OF_RISK, SHARE_OF_RANGE = 1e-3, 1e-5


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CrossValidation:
    """What `jaxgd.glm.cross_validate` returns.

    Attributes:
        path: That of all the rows.
        risk: The mean deviance of the held-out rows, as folds by penalties.
        fold_weights: The sum of those rows' weights in each fold.
    """

    path: Path
    risk: np.ndarray
    fold_weights: np.ndarray

    @property
    def mean_risk(self) -> np.ndarray:
        """For each penalty, over all the held-out rows."""
        return np.average(self.risk, axis=0, weights=self.fold_weights)

    @property
    def risk_error(self) -> np.ndarray:
        """The standard error of `mean_risk`, from the spread of the folds. One fold gives 0."""
        with np.errstate(invalid="ignore"):
            squares = np.average(
                (self.risk - self.mean_risk) ** 2, axis=0, weights=self.fold_weights
            )
        return np.sqrt(squares / max(len(self.risk) - 1, 1))

    @property
    def _places(self) -> tuple[int, int]:
        mean = self.mean_risk
        best = int(np.argmin(mean))
        return best, int(np.argmax(mean <= mean[best] + self.risk_error[best]))

    @property
    def best_penalty(self) -> float:
        """The largest of those with the least `mean_risk`: glmnet's `lambda.min`."""
        return float(self.path.penalties[self._places[0]])

    @property
    def one_standard_error_penalty(self) -> float:
        """The largest whose risk is within a standard error of the least: `lambda.1se`."""
        return float(self.path.penalties[self._places[1]])

    @property
    def best(self) -> GLM:
        """The fit of all the rows at `best_penalty`."""
        return self.path.models[self._places[0]]

    @property
    def one_standard_error(self) -> GLM:
        """The fit of all the rows at `one_standard_error_penalty`."""
        return self.path.models[self._places[1]]

    def __repr__(self) -> str:
        penalties, sizes = self.path.penalties, self.path.sizes
        rows = [
            (
                name,
                f"{penalties[k]:.4g}",
                f"{self.mean_risk[k]:.6g}",
                f"{self.risk_error[k]:.3g}",
                f"{sizes[k]:,}",
            )
            for name, k in zip(("best", "one standard error"), self._places, strict=True)
        ]
        lines = [
            f"Cross-validation of a {self.best.family.name} path: {len(self.risk):,} folds, "
            f"{len(penalties):,} penalties",
            *table([("", "penalty", "risk", "std err", "slopes"), *rows]),
        ]
        if 0 < self._places[0] == len(penalties) - 1 and penalties[-1]:
            lines.append("  The best penalty is the smallest that was tried.")
        return "\n".join(lines)


def cross_validate(
    X: Any,
    y: Any,
    folds: Any = 10,
    seed: int = 0,
    *,
    progress: bool | None = None,
    **path_options: Any,
) -> CrossValidation:
    """Fit a path, and score each of its penalties on rows that a fit has not seen.

    Each fold is standardised by its own training rows. Random folds keep the balance of classes or
    events. A Cox fold's score is what its rows add to the deviance of the training rows.

    Unless you give the values of the `penalties` or a `min_ratio`, the choice does not depend on
    the units of y. The grid then goes on while the risk is still falling at its edge, and an
    elastic net's ridge part is divided by the spread of y, as in glmnet: see `Path.y_scale`.

    Args:
        X, y: As for `path`.
        folds: How many; or a label for each row, so that rows with one label are held out
            together; or a matrix of rows by folds with the times that each row is trained on;
            or pairs of training and test positions, as a scikit-learn splitter's `split` gives.
        seed: Decides the random folds.
        progress, **path_options: As for `path`.

    Returns:
        The `path`, the `risk`, and the models `best` and `one_standard_error`. After Ctrl-C, the
        `result` of `jaxgd.Interrupted` has the finished folds; if there are none, it is the path.
    """
    options = dict(inspect.getfullargspec(path).kwonlydefaults or {})
    refuse_unknown((name for name in path_options if name not in options), "path")
    options = {name: path_options.get(name, x) for name, x in options.items() if name != "progress"}
    grid = read_grid(*map(options.pop, ("l1_ratio", "penalties", "min_ratio")))
    inputs = read_inputs("glm.cross_validate", X, y, **options)
    if not inputs.observations.weights.all():
        inputs.table.check_finite()
    data = weighted_rows(inputs.table, inputs.observations, inputs.family)
    inputs = dataclasses.replace(inputs, table=data.table, observations=data.observations)
    chosen = read_folds(data, folds, "kfold", seed)
    validator = _Validator(inputs, chosen, progress)
    try:
        with inputs.scope():
            return _search(validator, grid) if grid.is_default else validator.run(grid)
    finally:
        warn(validator.warnings)


class _Validator:
    """Cross-validates grids of penalties on one set of folds. Needs the `scope` of its inputs."""

    def __init__(self, inputs: FitInputs, folds: Folds, progress: bool | None) -> None:
        self.inputs, self._folds, self._progress = inputs, folds, progress
        self.warnings: list[Warning] = []
        self._nuisance: float | np.ndarray | None = None  # the first fit's, which scores them all

    def run(self, grid: Grid) -> CrossValidation:
        """Fit all the rows and then each fold. Ctrl-C raises `Interrupted` with what is done."""
        risks, weights = [], []
        with Driver((1 + self._folds.number) * grid.length, self._progress, unit="fit") as driver:
            whole, found = whole_path(self.inputs, grid, driver)
            self._note(found)
            if whole is None:
                raise Interrupted(None)
            if self._nuisance is None:
                self._nuisance = whole.models[0].nuisance
            with contextlib.suppress(KeyboardInterrupt):
                for fold in range(self._folds.number):
                    if driver.interrupted:
                        break
                    risk, weight = self._score_fold(fold, grid.mix, whole.penalties, driver)
                    if len(risk) == grid.length:
                        risks.append(np.where(np.isnan(risk), np.inf, risk))
                        weights.append(weight)
        if not risks:
            raise Interrupted(whole)
        result = CrossValidation(whole, np.array(risks), np.array(weights))
        if len(risks) < self._folds.number:
            raise Interrupted(result)
        return result

    def _score_fold(
        self, fold: int, mix: Mix, penalties: np.ndarray, driver: Driver
    ) -> tuple[list[float], float]:
        """The risk of the held-out rows at each penalty, and the sum of their weights."""
        where = f"fold {fold + 1} of {self._folds.number}"
        with naming(where):
            follower = PathFollower(self.inputs.weighted(self._folds.uses(fold)), mix)
            scorer = _Scorer(self.inputs, follower, self._folds.held_out(fold), self._nuisance)
            fits = follower.follow(penalties, driver, done=(fold + 1) * len(penalties))
            risk = [scorer.risk(fit.estimate) for fit in fits]
        self._note([type(x)(f"In {where}: {x}") for x in follower.warnings])
        return risk, scorer.weight

    def _note(self, found: list[Warning]) -> None:
        """Keep the warnings of a kind that has not come up before."""
        known = {type(x) for x in self.warnings}
        self.warnings += [x for x in found if type(x) not in known]


def _search(validator: _Validator, grid: Grid) -> CrossValidation:
    """Cross-validate a default grid, and go on past its edge while the best penalty lies there."""
    if 0 < grid.mix.l1_ratio < 1:
        grid = grid._replace(mix=Mix(grid.mix.l1_ratio, response_scale(validator.inputs)))
    result = validator.run(grid)
    for _ in range(MAX_EXTENSIONS):
        penalties = _penalties_beyond_edge(result)
        if not penalties.size:
            break
        try:
            more = validator.run(Grid(grid.mix, len(penalties), values=penalties))
        except Interrupted:
            raise Interrupted(result) from None
        is_above = penalties[0] > result.path.penalties[0]
        result = _joined(more, result) if is_above else _joined(result, more)
    return result


def _penalties_beyond_edge(result: CrossValidation) -> np.ndarray:
    """Those of the next factor of 10, at the grid's spacing. None if the risk has levelled out."""
    penalties, risk = result.path.penalties, result.mean_risk
    best, last = int(np.argmin(risk)), len(risk) - 1
    can_shrink_more = best == 0 and result.path.l1_ratio < LEAST_L1_RATIO
    if not last or not (best == last or can_shrink_more):
        return np.empty(0)
    step = penalties[0] / penalties[1]
    count = max(1, round(np.log(10) / np.log(step)))
    inward = max(last - count, 0) if best == last else min(count, last)
    extent = np.max(risk, where=np.isfinite(risk), initial=risk[best]) - risk[best]
    worthwhile = max(SHARE_OF_RISK * min(abs(risk[best]), extent), SHARE_OF_RANGE * extent)
    if not risk[inward] - risk[best] > worthwhile:
        return np.empty(0)
    factors = step ** np.arange(1, count + 1)
    return penalties[last] / factors if best == last else penalties[0] * factors[::-1]


def _joined(larger: CrossValidation, smaller: CrossValidation) -> CrossValidation:
    """One cross-validation from those of larger and of smaller penalties."""
    whole = dataclasses.replace(
        larger.path,
        penalties=np.append(larger.path.penalties, smaller.path.penalties),
        models=larger.path.models + smaller.path.models,
    )
    return CrossValidation(whole, np.hstack([larger.risk, smaller.risk]), larger.fold_weights)


class _Scorer:
    """The mean deviance of a fold's `held` rows.

    Fits can only be compared under one loss, so where that has an estimated shape it is `shape`.
    """

    def __init__(
        self, inputs: FitInputs, follower: PathFollower, held: np.ndarray, shape: Any
    ) -> None:
        self._family, self._shape, own = inputs.family, shape, follower.regression
        observations, self._trained = inputs.observations.rows(held), own.response.total
        self.weight, rows = float(observations.weights.sum()), own.coding.reported_table
        if inputs.family.is_coupled:  # Verweij and van Houwelingen (1993)
            weights = own.inputs.observations.weights.copy()
            weights[held] += observations.weights
            observations = dataclasses.replace(inputs.observations, weights=weights)
        self._rows = (rows if inputs.family.is_coupled else rows.rows(held)).split()
        self._response = Response(inputs.family, observations)

    def risk(self, estimate: Estimate) -> float:
        response, rows = self._response, self._rows
        fits = [
            own.intercept + rows.matrix.times(own.slopes[rows.terms]) for own in estimate.predictors
        ]
        f = (np.stack(fits) if len(fits) > 1 else fits[0]) + response.offset
        if self._family.predicts_classes:
            chances = np.sum(response.y * self._family.predict(f, estimate.nuisance), axis=1)
            return float(-2 * response.share @ np.log(chances))
        risk = response.at(f, self._shape, refit=False).risk
        if self._family.is_coupled:
            return 2 * (response.total * risk - self._trained * estimate.risk) / self.weight
        return 2 * risk
