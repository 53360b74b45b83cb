"""The deviance, the likelihood and the covariance of a fit, by statsmodels' conventions."""

import dataclasses

import numpy as np
from scipy import linalg

from jaxgd._core.status import Cause
from jaxgd.families._curvature import Curvature, Derivatives, Diagonal, Profiled
from jaxgd.families._dispersion import Dispersed
from jaxgd.glm._inference.covariance import Covariance, Inference, Mark
from jaxgd.glm._regression import Estimate, Regression
from jaxgd.glm._solver.hessian import AFFORDABLE
from jaxgd.glm._solver.inverse import Metric
from jaxgd.glm._solver.problem import Point
from jaxgd.glm._solver.rounds import Rounds

GROWTH = 1.1  # of a standard error in one more Newton step; on a separated tail it is over 1.6

PENALISED = (
    "a penalty biases the slopes towards 0, so their spread would not measure their error. Refit "
    "the chosen columns with no penalty, on rows that did not choose them"
)
TOO_MANY = (
    f"it has over {AFFORDABLE:,} coefficients beside its largest factor's, too many to invert"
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
    dispersion, variance = 1.0, 1 / total  # the Hessian is that of a weighted mean
    if family.has_dispersion:
        pearson = 2 * risk if family.is_least_squares else _mean_pearson(regression, point)
        variance = pearson / (count - df) if count > df else np.nan
        dispersion = total * variance
    is_sandwich = isinstance(point.rows.curvature, Diagonal) and not family.is_exponential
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
        found = _covariance(regression, rounds, is_sandwich, unit=variance**0.5)
    return dataclasses.replace(
        deviances,
        df=df,
        dispersion=float(dispersion),
        log_likelihood=_log_likelihood(regression, estimate, deviances.deviance, dispersion),
        is_sandwich=is_sandwich,
        lack=found if isinstance(found, str) else None,
        covariance=None if isinstance(found, str) else found,
    )


def _count_parameters(regression: Regression, rounds: Rounds, estimate: Estimate) -> int:
    """The degrees of freedom: coefficients, thresholds and an estimated size, but no dispersion.

    A lasso's are its slopes that are not 0 (Zou, Hastie and Tibshirani, 2007).
    """
    family = regression.inputs.family
    used = regression.problem.movable & (regression.penalty.spares | (rounds.coefficients != 0))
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
    return family.log_likelihood(y, weights, deviance, dispersion, estimate.nuisance)


def _mean_pearson(regression: Regression, point: Point) -> float:
    expected = _expected(regression, point.f, point.rows).diagonal
    return float(np.sum(point.rows.slope**2 / expected, where=expected > 0))


def _expected(regression: Regression, f: np.ndarray, rows: Derivatives) -> Curvature:
    """Fisher's information where that is known, and otherwise the curvature that was observed."""
    if not (family := regression.inputs.family).is_exponential:
        return rows.curvature
    expected = regression.response.share * family.information(f, rows.nuisance)
    same = np.allclose(expected, rows.curvature.diagonal, rtol=1e-12, atol=0)
    return rows.curvature if same else Diagonal(expected)


def _covariance(
    regression: Regression, rounds: Rounds, is_sandwich: bool, unit: float
) -> Covariance | str:
    point, curvature = rounds.point, _expected(regression, rounds.point.f, rounds.point.rows)
    if is_sandwich and rounds.escape is not None:
        return "the data are separated"
    metric = _sandwich(regression, point.rows) if is_sandwich else rounds.metric(curvature)
    if metric is None:
        return TOO_MANY
    if is_sandwich and metric.flat.size:
        return "its loss has no curvature along some combination of the columns"
    root, variance = _in_terms_of_x(regression, metric, curvature)
    marks = _marks(regression, len(root))
    if rounds.escape is not None or metric.flat.size:
        marks[(marks == Mark.NONE) & _runs_off(regression, rounds, metric, curvature)] = (
            Mark.SEPARATED
        )
    # In the order that a file gives back, so that a loaded model rounds as this one does.
    return Covariance(np.ascontiguousarray(unit * root), unit**2 * variance, marks)


def _sandwich(regression: Regression, rows: Derivatives) -> Metric | None:
    """H⁻¹·J·H⁻¹, where J is the variance of the rows' gradients. It needs no likelihood."""
    matrix, share = regression.problem.matrix, regression.response.share
    if matrix.is_sparse and matrix.shape[1] > AFFORDABLE:
        return None
    assert isinstance(rows.curvature, Diagonal)
    bends = rows.curvature.exact
    bread = matrix.gram(np.maximum(bends, 0))
    metric = Metric.of(bread - matrix.gram(np.maximum(-bends, 0)) if bends.min() < 0 else bread)
    meat = matrix.gram(np.where(share > 0, rows.slope**2 / share, 0))
    sizes, axes = linalg.eigh(metric.frame.T @ meat @ metric.frame)
    return metric._replace(frame=metric.frame @ axes * np.sqrt(np.maximum(sizes, 0)))


def _in_terms_of_x(
    regression: Regression, metric: Metric, curvature: Curvature
) -> tuple[np.ndarray, np.ndarray]:
    """The `root` and the `variance` of a `Covariance`."""
    root = _directions_in_x(regression, metric.frame, curvature)
    variance = np.zeros(len(root))
    if metric.variance.any():
        variance[1:] = regression.basis.original(metric.variance)[1]
    if isinstance(curvature, Profiled):  # the thresholds would be uncertain at known slopes too
        own = np.pad(curvature.root, ((len(root) - len(curvature.root), 0), (0, 0)))
        root = np.hstack([root, own])
    return root, variance


def _directions_in_x(regression: Regression, frame: np.ndarray, curvature: Curvature) -> np.ndarray:
    """Each column of `frame` as a change of the model's parameters."""
    inputs, basis = regression.inputs, regression.basis
    stack = frame.T.reshape(frame.shape[1], len(regression.present), basis.width)
    intercepts, slopes = basis.original(stack)
    extra = np.zeros((len(stack), 0))
    if isinstance(curvature, Profiled):
        extra, intercepts = (
            frame.T @ curvature.following(regression.problem.matrix).T - intercepts,
            0 * intercepts,
        )
    elif inputs.family.is_coupled:
        intercepts = -slopes @ regression.moments[0] * inputs.intercept
    each = np.concatenate([intercepts[..., None], slopes], axis=-1)
    return np.hstack([each.reshape(len(stack), each.shape[1] * each.shape[2]), extra]).T


def _marks(regression: Regression, count: int) -> np.ndarray:
    basis, present, family = regression.basis, regression.present, regression.inputs.family
    marks = np.full((len(present), 1 + len(basis.source.terms)), Mark.CONSTANT, np.int8)
    marks[:, 1 + basis.terms] = Mark.NONE
    marks[:, 1 + np.array(regression.collinear.terms, int)] = Mark.COLLINEAR
    marks[:, 1:][:, regression.coding.unseen] = Mark.UNSEEN
    if len(present) > 1:
        first = marks[np.argmax(present)]
        first[first == Mark.NONE], marks[~present] = Mark.REFERENCE, Mark.UNSEEN
    if not basis.ones or family.ignores_constant:
        marks[:, 0] = Mark.ABSENT
    return np.pad(marks.ravel(), (0, count - marks.size))


def _runs_off(
    regression: Regression, rounds: Rounds, metric: Metric, curvature: Curvature
) -> np.ndarray:
    """The parameters whose standard error grows with every further step, or is beyond measure."""

    def errors(metric: Metric, curvature: Curvature) -> tuple[np.ndarray, np.ndarray]:
        root, variance = _in_terms_of_x(regression, metric, curvature)
        whole = np.hypot(np.hypot.reduce(root, axis=1, initial=0), np.sqrt(variance))
        flat = np.hypot.reduce(
            _directions_in_x(regression, metric.flat, curvature), axis=1, initial=0
        )
        return whole, flat > 1e-8 * whole

    problem, point = regression.problem, rounds.point
    f = point.f + problem.moves(problem.matrix, metric.newton_step(point.gradient))
    later = _expected(regression, f, regression.response.at(f, point.rows.nuisance, refit=False))
    if not np.isfinite(later.diagonal).all():
        later = curvature
    before, was_flat = errors(metric, curvature)
    after, is_flat = errors(problem.metric(later) or metric, later)
    return was_flat | is_flat | (after > GROWTH * before)
