"""The deviance, the dispersion and the likelihood of a fit, by statsmodels' conventions."""

import dataclasses

import numpy as np

from jaxgd._core.status import Cause
from jaxgd.families._curvature import Diagonal
from jaxgd.families._dispersion import Dispersed
from jaxgd.glm._estimate import Estimate
from jaxgd.glm._inference.clusters import Groups
from jaxgd.glm._inference.covariance import Covariance, Inference
from jaxgd.glm._inference.errors import covariance_of, information
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.problem import Point
from jaxgd.glm._solver.rounds import Rounds

PENALISED = (
    "a penalty biases the slopes towards 0, so their spread would not measure their error. Refit "
    "the chosen columns with no penalty, on rows that did not choose them"
)


def infer(regression: Regression, rounds: Rounds, estimate: Estimate) -> Inference:
    """The figures of a finished fit."""
    inputs, family, total = regression.inputs, regression.inputs.family, regression.response.total
    risk = max(estimate.risk, 0) if family.has_dispersion else estimate.risk
    null_risk = regression.problem.null.rows.risk
    count = np.count_nonzero(inputs.observations.weights) if inputs.has_precisions else total
    deviances = Inference(
        total=float(count),
        deviance=2 * total * risk,
        null_deviance=None if family.estimates_its_deviance else 2 * total * null_risk,
        lack=PENALISED,
    )
    if regression.is_penalised and regression.l2:
        return deviances
    df, point = _count_parameters(regression, rounds, estimate), rounds.point
    dispersion, variance = 1.0, 1 / count  # the Hessian is that of a weighted mean
    if family.has_dispersion:
        pearson = 2 * risk if family.is_least_squares else _mean_pearson(regression, point)
        variance = pearson / (count - df) if count > df else np.nan
        dispersion = total * variance
    is_sandwich = isinstance(point.rows.curvature, Diagonal) and not family.is_exponential
    groups = None if regression.is_penalised else Groups.of(inputs.observations)
    found: Covariance | str
    if regression.is_penalised:
        found = PENALISED
    elif estimate.result.cause not in (Cause.OPTIMAL, Cause.SEPARATED):
        found = "it did not converge"
    elif np.isnan(variance):
        rows = "it has" if inputs.has_precisions else "with frequencies=True its weights stand for"
        found = (
            f"its {df:,} parameters leave nothing to estimate the dispersion from: {rows} "
            f"{count:g} rows"
        )
    else:
        unit = variance**0.5
        found = covariance_of(regression, rounds, is_sandwich=is_sandwich, unit=unit, groups=groups)
    return dataclasses.replace(
        deviances,
        df=df,
        dispersion=float(dispersion),
        log_likelihood=_log_likelihood(regression, estimate, deviances.deviance, dispersion),
        is_sandwich=is_sandwich,
        groups=None if groups is None else groups.count,
        lack=found if isinstance(found, str) else None,
        covariance=None if isinstance(found, str) else found,
    )


def _count_parameters(regression: Regression, rounds: Rounds, estimate: Estimate) -> int:
    """The degrees of freedom: coefficients, thresholds and an estimated size, but no dispersion.

    A lasso's are its slopes that are not 0 (Zou, Hastie and Tibshirani, 2007).
    """
    family = regression.inputs.family
    used = regression.problem.movable & (
        regression.penalty.unpenalised | (rounds.coefficients != 0)
    )
    count = int(np.count_nonzero(used))
    shapes_the_loss = family.estimates_its_deviance or family.predicts_classes
    if shapes_the_loss and family.has_nuisance and family.has_likelihood:
        count += np.size(estimate.nuisance)
    return count


def _log_likelihood(
    regression: Regression, estimate: Estimate, deviance: float, dispersion: float
) -> float | None:
    inputs, family, y = regression.inputs, regression.inputs.family, regression.response.y
    weights = inputs.observations.weights
    if inputs.has_precisions and isinstance(family, Dispersed):
        return family.log_likelihood_with_precisions(y, weights, deviance, dispersion)
    if family.has_dispersion or family.has_nuisance:
        return family.log_likelihood(y, weights, deviance, dispersion, estimate.nuisance)
    saturated = regression.saturated_log_likelihood
    return None if saturated is None else saturated - deviance / 2


def _mean_pearson(regression: Regression, point: Point) -> float:
    """The weighted mean of the squared Pearson residuals."""
    expected = information(regression, point.f, point.rows).diagonal
    return float(np.sum(point.rows.slope**2 / expected, where=expected > 0))
