"""`jaxgd.glm.cross_validate`."""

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
from jaxgd.glm._model import GLM
from jaxgd.glm._options import FitInputs, read_inputs
from jaxgd.glm._path import Path, path, whole_path
from jaxgd.glm._regression import Estimate
from jaxgd.glm._response import Response
from jaxgd.glm._solver.path_following import PathFollower, read_grid
from jaxgd.glm._warnings import warn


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
    total = (1 + chosen.number) * grid.length
    with inputs.scope(), Driver(total, progress, unit="fit") as driver:
        whole, found = whole_path(inputs, grid, driver)
        result = _score_folds(inputs, whole, chosen, driver, found) if whole else None
    warn(found)
    if result is None or len(result.risk) < chosen.number:
        raise Interrupted(result or whole)
    return result


def _score_folds(
    inputs: FitInputs, whole: Path, folds: Folds, driver: Driver, found: list[Warning]
) -> CrossValidation | None:
    """As many as finish before Ctrl-C. A kind of warning that is new is added to `found`."""
    risks, weights, count = [], [], len(whole.penalties)
    try:
        for k in range(folds.number):
            if driver.interrupted:
                break
            where, held = f"fold {k + 1} of {folds.number}", folds.held_out(k)
            with naming(where):
                follower = PathFollower(inputs.weighted(folds.uses(k)), whole.l1_ratio)
                scorer = _Scorer(inputs, follower, held, whole.models[0].nuisance)
                fits = follower.follow(whole.penalties, driver, (k + 1) * count)
                risk = [scorer.risk(estimate) for estimate, _ in fits]
            if len(risk) == count:
                risks.append(np.where(np.isnan(risk), np.inf, risk))
                weights.append(scorer.weight)
            new = [x for x in follower.warnings if type(x) not in map(type, found)]
            found += [type(x)(f"In {where}: {x}") for x in new]
    except KeyboardInterrupt:
        pass
    return CrossValidation(whole, np.array(risks), np.array(weights)) if risks else None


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
