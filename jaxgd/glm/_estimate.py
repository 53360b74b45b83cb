"""The way back from the solver's coefficients to intercepts and slopes for the terms of X."""

import dataclasses
from typing import NamedTuple

import numpy as np

from jaxgd._core.result import Result
from jaxgd._core.status import Cause
from jaxgd._models.additive.predictor import Predictor
from jaxgd.families._base import Nuisance
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.problem import Penalty
from jaxgd.glm._solver.rounds import Rounds


class Estimate(NamedTuple):
    """A fit in the terms of X. Its `risk` is half its mean deviance."""

    predictors: tuple[Predictor, ...]
    nuisance: Nuisance
    risk: float
    result: Result


def estimate_of(
    regression: Regression, rounds: Rounds, penalty: Penalty, result: Result
) -> Estimate:
    """The fit that `rounds` reached under `penalty`, with the `result` that they gave."""
    family, present, nuisance = (
        regression.inputs.family,
        regression.present,
        rounds.point.rows.nuisance,
    )
    intercepts, slopes = regression.basis.original(rounds.coefficients.reshape(len(present), -1))
    if family.is_least_squares and not regression.is_penalised and result.converged:
        intercepts, slopes = _refined(regression, rounds, intercepts, slopes)
    has_no_reference_class = len(present) > 1 and regression.is_penalised
    if has_no_reference_class:
        slopes[present] -= _common_slopes(regression, slopes[present])
    is_centred = family.is_coupled and regression.inputs.intercept  # it keeps the hazards in range
    if is_centred:
        intercepts = -slopes @ regression.means
    pairs = [regression.coding.reported(*x) for x in zip(intercepts.tolist(), slopes, strict=True)]
    constants, shift = [intercept for intercept, _ in pairs], 0.0
    if has_no_reference_class:
        shift = float(np.mean(constants, where=present))
    elif family.ignores_constant and not is_centred:
        shift = constants[0]
        if family.has_nuisance:
            nuisance = nuisance - shift
    if regression.is_separated and result.converged:
        result = dataclasses.replace(result, cause=np.int32(Cause.SEPARATED))
    return Estimate(
        predictors=tuple(Predictor(intercept - shift, slopes) for intercept, slopes in pairs),
        nuisance=nuisance,
        risk=rounds.value - penalty.value(rounds.coefficients),
        result=result,
    )


def _refined(
    regression: Regression, rounds: Rounds, intercepts: np.ndarray, slopes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A small least-squares fit after a step of iterative refinement, in extended precision.

    It wins back the digits that centring and mixing cost a coefficient that is small beside y.
    """
    table, basis, response = regression.coding.table, regression.basis, regression.response
    if not table.is_small or regression.is_streamed:
        return intercepts, slopes
    inverse = rounds.inverse_hessian(rounds.point.rows.curvature)
    if inverse is None:
        return intercepts, slopes
    X = table.dense().astype(np.longdouble)
    residuals = response.share * (X @ slopes[0] + intercepts[0] + response.offset - response.y)
    gradient = residuals @ (X[:, basis.kept] - basis.centre)
    if basis.has_ones:
        gradient = np.append(residuals.sum(), gradient)
    if basis.mix is not None:
        gradient = gradient @ basis.mix
    shifts, changes = basis.original(inverse.newton_step(gradient.astype(float)))
    return intercepts + shifts, slopes + changes


def _common_slopes(regression: Regression, slopes: np.ndarray) -> np.ndarray:
    """What to take from every class's slope, at no cost, so that no class is special."""
    means = slopes.mean(axis=0)
    if not regression.l1:
        return means
    # A lasso is least at any median. A ridge beside it has already left no choice.
    return np.where(
        regression.unpenalised, means, 0 if regression.l2 else np.median(slopes, axis=0)
    )
