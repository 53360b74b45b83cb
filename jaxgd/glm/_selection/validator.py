"""Fit a grid of penalties to all the rows and to each fold."""

import contextlib

import numpy as np

from jaxgd._core.driver import Driver
from jaxgd._core.status import Interrupted
from jaxgd._models.additive.folds import Folds, naming
from jaxgd.families._base import Nuisance
from jaxgd.glm._grid import Grid, Mix
from jaxgd.glm._options import FitInputs
from jaxgd.glm._path import whole_path
from jaxgd.glm._path_following import PathFollower
from jaxgd.glm._selection.result import CrossValidation
from jaxgd.glm._selection.scoring import Scorer


class Validator:
    """Cross-validates grids of penalties on one set of folds. Needs the `scope` of its inputs."""

    def __init__(self, inputs: FitInputs, folds: Folds, progress: bool | None) -> None:
        self.inputs, self._folds, self._progress = inputs, folds, progress
        self.warnings: list[Warning] = []
        self._nuisance: Nuisance = 1.0  # the first fit's, which scores them all
        self._is_first_grid = True

    def run(self, grid: Grid) -> CrossValidation:
        """Fit all the rows and then each fold. Ctrl-C raises `Interrupted` with what is done."""
        risks, weights = [], []
        with Driver((1 + self._folds.number) * grid.length, self._progress, unit="fit") as driver:
            whole, found = whole_path(self.inputs, grid, driver)
            self._note(found)
            if whole is None:
                raise Interrupted(None)
            if self._is_first_grid:
                self._nuisance, self._is_first_grid = whole.models[0].nuisance, False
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
            scorer = Scorer(
                self.inputs, follower.regression, self._folds.held_out(fold), self._nuisance
            )
            fits = follower.follow(penalties, driver, done=(fold + 1) * len(penalties))
            risk = [scorer.risk(fit.estimate) for fit in fits]
        self._note([type(x)(f"In {where}: {x}") for x in follower.warnings])
        return risk, scorer.weight

    def _note(self, found: list[Warning]) -> None:
        """Keep the warnings of a kind that has not come up before."""
        known = {type(x) for x in self.warnings}
        self.warnings += [x for x in found if type(x) not in known]
