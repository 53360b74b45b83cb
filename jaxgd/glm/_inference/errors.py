"""The covariance of a fit's parameters, from the Hessian in the working columns."""

import numpy as np
from scipy import linalg

from jaxgd._core.inverse_hessian import InverseHessian
from jaxgd.families._curvature import Curvature, Derivatives, Diagonal, Profiled
from jaxgd.glm._inference.clusters import Groups
from jaxgd.glm._inference.covariance import Covariance, Mark
from jaxgd.glm._regression import Regression
from jaxgd.glm._solver.hessians.base import MOST_TO_FACTOR
from jaxgd.glm._solver.problem import Point
from jaxgd.glm._solver.rounds import Rounds

GROWTH = 1.1  # of a standard error in one more Newton step; on a separated tail it is over 1.6

TOO_MANY = (
    f"it has over {MOST_TO_FACTOR:,} coefficients beside its largest factor's, too many to invert"
)


def information(regression: Regression, f: np.ndarray, rows: Derivatives) -> Curvature:
    """Fisher's information where that is known, and otherwise the curvature that was observed."""
    family = regression.inputs.family
    if not family.is_exponential:
        return rows.curvature
    expected = regression.response.share * family.information(f, rows.nuisance)
    is_observed = np.allclose(expected, rows.curvature.diagonal, rtol=1e-12, atol=0)
    return rows.curvature if is_observed else Diagonal(expected)  # whose inverse may be at hand


def covariance_of(
    regression: Regression, rounds: Rounds, *, is_sandwich: bool, unit: float, groups: Groups | None
) -> Covariance | str:
    """The covariance of the parameters, or else why there is none.

    It is cluster-robust if there are `groups`. Otherwise it is the inverse information, or the
    sandwich, times `unit` squared.
    """
    point, is_separated = rounds.point, rounds.separation is not None
    # As in statsmodels, the bread of a sandwich is the curvature that was observed.
    curvature = point.rows.curvature if groups else information(regression, point.f, point.rows)
    if is_sandwich and is_separated:
        return "the data are separated"
    inverse = _bread(regression, point.rows) if is_sandwich else rounds.inverse_hessian(curvature)
    if inverse is None:
        return TOO_MANY
    if is_sandwich and inverse.is_singular:
        return "its loss has no curvature along some combination of the columns"
    if groups:
        if lack := groups.lack(regression, point):
            return lack
        root = _cluster_root(regression, point, inverse, groups)
        variance = np.zeros(len(root))
    else:
        spread = _sandwich(regression, point.rows, inverse) if is_sandwich else inverse
        root, variance = _in_terms_of_x(regression, spread, curvature)
        root, variance = unit * root, unit**2 * variance
    marks = _marks(regression, len(root))
    if is_separated or inverse.is_singular:
        unbounded = _unbounded(regression, rounds, inverse, curvature)
        marks[(marks == Mark.NONE) & unbounded] = Mark.SEPARATED
    # In the order that a file gives back, so that a loaded model rounds as this one does.
    return Covariance(np.ascontiguousarray(root), variance=variance, marks=marks)


def _bread(regression: Regression, rows: Derivatives) -> InverseHessian | None:
    """The inverse Hessian of a loss whose rows may have no curvature, or a negative one."""
    matrix = regression.problem.matrix
    if matrix.is_sparse and matrix.shape[1] > MOST_TO_FACTOR:
        return None
    assert isinstance(rows.curvature, Diagonal)
    curvature = rows.curvature.exact
    hessian = matrix.gram(np.maximum(curvature, 0))
    if curvature.min() < 0:
        hessian = hessian - matrix.gram(np.maximum(-curvature, 0))
    return InverseHessian.of(hessian)


def _sandwich(regression: Regression, rows: Derivatives, bread: InverseHessian) -> InverseHessian:
    """H⁻¹·J·H⁻¹, where J is the variance of the rows' gradients. It needs no likelihood."""
    matrix, share = regression.problem.matrix, regression.response.share
    if regression.inputs.has_precisions:  # each row is then one observation, whatever its weight
        share = (share > 0) / np.count_nonzero(share)
    meat = matrix.gram(np.where(share > 0, rows.slope**2 / share, 0))
    values, vectors = linalg.eigh(bread.root.T @ meat @ bread.root)
    return bread._replace(root=bread.root @ vectors * np.sqrt(np.maximum(values, 0)))


def _cluster_root(
    regression: Regression, point: Point, inverse: InverseHessian, groups: Groups
) -> np.ndarray:
    """The `root` of a cluster-robust `Covariance`."""
    of_coefficients, of_thresholds = groups.influences(regression, point, inverse)
    root = _directions_in_x(regression, of_coefficients, point.rows.curvature)
    root[len(root) - len(of_thresholds) :] += of_thresholds
    return root


def _in_terms_of_x(
    regression: Regression, inverse: InverseHessian, curvature: Curvature
) -> tuple[np.ndarray, np.ndarray]:
    """The `root` and the `variance` of a `Covariance`."""
    root = _directions_in_x(regression, inverse.root, curvature)
    variance = np.zeros(len(root))
    if inverse.variance.any():
        _, variance[1:] = regression.basis.original(inverse.variance)
    if isinstance(curvature, Profiled):  # the thresholds would be uncertain at known slopes too
        of_thresholds = np.pad(curvature.root, ((len(root) - len(curvature.root), 0), (0, 0)))
        root = np.hstack([root, of_thresholds])
    return root, variance


def _directions_in_x(
    regression: Regression, directions: np.ndarray, curvature: Curvature
) -> np.ndarray:
    """Each column of `directions`, a change of the coefficients, as one of the parameters."""
    inputs, basis, count = regression.inputs, regression.basis, directions.shape[1]
    predictors = len(regression.present)
    intercepts, slopes = basis.original(directions.T.reshape(count, predictors, basis.width))
    thresholds = np.zeros((count, 0))
    if isinstance(curvature, Profiled):  # the thresholds take up the intercept
        thresholds = directions.T @ curvature.following(regression.problem.matrix).T - intercepts
        intercepts = 0 * intercepts
    elif inputs.family.is_coupled:
        intercepts = -slopes @ regression.means if inputs.intercept else 0 * intercepts
    changes = np.concatenate([intercepts[..., None], slopes], axis=-1)
    return np.hstack([changes.reshape(count, predictors * changes.shape[2]), thresholds]).T


def _marks(regression: Regression, count: int) -> np.ndarray:
    """The `Mark` of each of `count` parameters, but for separation."""
    basis, present = regression.basis, regression.present
    marks = np.full((len(present), 1 + len(basis.source.terms)), Mark.CONSTANT, np.int8)
    marks[:, 1 + basis.terms] = Mark.NONE
    marks[:, 1 + np.array(regression.collinear.terms, int)] = Mark.COLLINEAR
    marks[:, 1:][:, regression.coding.unseen] = Mark.UNSEEN
    if len(present) > 1:
        reference = marks[np.argmax(present)]
        reference[reference == Mark.NONE] = Mark.REFERENCE
        marks[~present] = Mark.UNSEEN
    if not basis.has_ones or regression.inputs.family.ignores_constant:
        marks[:, 0] = Mark.ABSENT
    return np.pad(marks.ravel(), (0, count - marks.size))


def _unbounded(
    regression: Regression, rounds: Rounds, inverse: InverseHessian, curvature: Curvature
) -> np.ndarray:
    """Whether each parameter's standard error grows with a further step, or is beyond measure."""

    def errors(inverse: InverseHessian, curvature: Curvature) -> tuple[np.ndarray, np.ndarray]:
        """Each parameter's error, and whether it has a part in the null space."""
        root, variance = _in_terms_of_x(regression, inverse, curvature)
        errors = np.hypot(np.hypot.reduce(root, axis=1, initial=0), np.sqrt(variance))
        null_space = _directions_in_x(regression, inverse.null_space, curvature)
        return errors, np.hypot.reduce(null_space, axis=1, initial=0) > 1e-8 * errors

    problem, point = regression.problem, rounds.point
    f = point.f + problem.moves(problem.matrix, inverse.newton_step(point.gradient))
    later = information(regression, f, problem.response.at(f, point.rows.nuisance, refit=False))
    if not np.isfinite(later.diagonal).all():
        later = curvature
    before, was_singular = errors(inverse, curvature)
    after, is_singular = errors(problem.inverse_hessian(later) or inverse, later)
    return was_singular | is_singular | (after > GROWTH * before)
