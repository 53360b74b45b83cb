"""Score the fits of a fold on the rows that it held out."""

import dataclasses

import numpy as np

from jaxgd.families._base import Nuisance
from jaxgd.glm._estimate import Estimate
from jaxgd.glm._options import FitInputs
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.response import Response


class Scorer:
    """Gives the mean deviance of the rows that `fold` has held out of `inputs`.

    Fits can only be compared under one loss, so where that has an estimated shape it is `nuisance`.
    A Cox fold's rows are scored by what they add to the training rows' deviance (Verweij and van
    Houwelingen, 1993).

    Attributes:
        weight: The sum of the held-out rows' weights.
    """

    def __init__(
        self, inputs: FitInputs, fold: Regression, held_out: np.ndarray, nuisance: Nuisance
    ) -> None:
        self._family, self._nuisance = inputs.family, nuisance
        self._training_weight = fold.response.total
        observations, table = inputs.observations.rows(held_out), fold.coding.reported_table
        self.weight = float(observations.weights.sum())
        if inputs.family.is_coupled:
            weights = fold.inputs.observations.weights.copy()
            weights[held_out] += observations.weights
            observations = dataclasses.replace(inputs.observations, weights=weights)
        else:
            table = table.rows(held_out)
        self._rows = table.split()
        self._response = Response(inputs.family, observations)

    def risk(self, estimate: Estimate) -> float:
        response, rows = self._response, self._rows
        fits = [x.intercept + rows.matrix.times(x.slopes[rows.terms]) for x in estimate.predictors]
        f = (np.stack(fits) if len(fits) > 1 else fits[0]) + response.offset
        if self._family.predicts_classes:
            chances = np.sum(response.y * self._family.predict(f, estimate.nuisance), axis=1)
            return float(-2 * response.share @ np.log(chances))
        risk = response.risk(f, self._nuisance)
        if self._family.is_coupled:
            return 2 * (response.total * risk - self._training_weight * estimate.risk) / self.weight
        return 2 * risk
