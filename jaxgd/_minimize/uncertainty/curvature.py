"""The inverse of a likelihood's Hessian, in units that give it a unit diagonal."""

from typing import NamedTuple

import numpy as np

from jaxgd._minimize.uncertainty.likelihood import Likelihood, Point

EPS = float(np.finfo(np.float64).eps)
ILL_CONDITIONED = 1e6  # an inflation of the variance, from which the Hessian is measured again
NEGATIVE = 1e-6  # a curvature that rounding cannot explain
STEP_ATTEMPTS = 6


class Curvature(NamedTuple):
    """The covariance is `root @ root.T`, but for the directions that the data do not determine.

    Attributes:
        root: It has a row for each parameter, of zeros for those that a bound holds.
        null_space: Those directions, as columns, which have unit length once scaled.
        scale: The root of each parameter's own curvature.
        free: Which parameters no bound holds.
        resolution: The least part in `null_space` that is more than rounding.
        is_convex: Whether no curvature is clearly negative.
    """

    root: np.ndarray
    null_space: np.ndarray
    scale: np.ndarray
    free: np.ndarray
    resolution: float
    is_convex: bool

    def errors_of(self, jacobian: np.ndarray) -> np.ndarray:
        """The standard error of each function of the parameters, whose gradient is a row."""
        jacobian = np.where(self.free, jacobian, 0)
        blind = _lengths(jacobian @ self.null_space)
        is_undetermined = blind > self.resolution * _lengths(jacobian / self.scale)
        return np.where(is_undetermined, np.inf, _lengths(jacobian @ self.root))


def curvature_at(likelihood: Likelihood, point: Point) -> Curvature:
    """Measure and invert the Hessian. It is exact if JAX can give it, and else by differences."""
    from jaxgd._core.inverse_hessian import SINGULAR, InverseHessian  # SciPy would slow the import

    x, grad, lower, upper = point.x, point.grad, likelihood.lower, likelihood.upper
    free = ~(((x <= lower) & (grad >= 0)) | ((x >= upper) & (grad <= 0)) | (lower == upper))
    embed = np.eye(len(x))[:, free]
    products = likelihood.hessian_times(x, embed.T)
    is_exact = products is not None
    if products is None:
        rows = [_difference(likelihood, point, int(i)) for i in np.flatnonzero(free)]
        products = np.array(rows)
    hessian = products.reshape(-1, len(x))[:, free]
    if not np.isfinite(hessian).all():
        raise ValueError(
            "the second derivatives of nll are not finite at the result, so it gives no errors. "
            "If a parameter is at the edge of its domain, pass that edge in bounds."
        )
    scale, diagonal = 1 / np.where(x == 0, 1, abs(x)), abs(np.diag(hessian))
    scale[free] = own = np.where(diagonal > 0, np.sqrt(diagonal), scale[free])
    asymmetry = np.max(abs(hessian - hessian.T) / own / own[:, None], initial=0)
    hessian = (hessian + hessian.T) / 2
    singular = SINGULAR if is_exact else float(np.clip(4 * asymmetry, 1e-8, 1e-6))
    inverse = InverseHessian.of(hessian, own, singular)
    root, null_space = inverse.root[:, inverse.null_space.shape[1] :], inverse.null_space
    least = np.min(np.sum(null_space * (hessian @ null_space), axis=0), initial=0)

    if is_exact and inverse.inflation > ILL_CONDITIONED:
        # A weak curvature is lost in the rounding of strong ones, but not along its own direction.
        again = likelihood.hessian_times(x, (embed @ root).T)
        assert again is not None
        values, vectors = np.linalg.eigh(again[:, free] @ root)
        root = root @ vectors / np.sqrt(np.maximum(values, 1e-4))
        axes, spreads, _ = np.linalg.svd(root * own[:, None], full_matrices=False)
        # Where only a product of parameters matters, the gradient's rounding is a curvature too.
        sizes = np.maximum(abs(x * scale), 1)
        rounding = 10 * EPS * np.linalg.norm(sizes) * (1 / sizes[free] @ axes**2)
        is_real = spreads**-2 > np.clip(rounding, SINGULAR, 1e-10)
        axes /= own[:, None]
        root, null_space = (axes * spreads)[:, is_real], np.hstack([null_space, axes[:, ~is_real]])
    return Curvature(
        root=embed @ root,
        null_space=embed @ null_space,
        scale=scale,
        free=free,
        resolution=10 * singular**0.5,
        is_convex=bool(least >= -max(NEGATIVE, 10 * asymmetry)),
    )


def _difference(likelihood: Likelihood, point: Point, index: int) -> np.ndarray:
    """One row of the Hessian, by a step that is short beside the parameter's own error."""
    x, axis = point.x, np.arange(len(point.x)) == index
    size = abs(x[index])
    step = 1e-5 * (size or 1)
    for _ in range(STEP_ATTEMPTS):
        ahead, behind = (
            likelihood.at(np.clip(x + move * axis, likelihood.lower, likelihood.upper))
            for move in (step, -step)
        )
        row = (ahead.grad - behind.grad) / (ahead.x - behind.x)[index]
        if not np.isfinite(row[index]):
            wanted = step / 100
        elif row[index] == 0:  # the parameter has no effect, or the step was lost in rounding
            wanted = max(step, min(1e4 * step, 1e-5))
        else:
            error = abs(row[index]) ** -0.5
            wanted = max(np.clip(1e-4 * size, 1e-6 * error, 1e-3 * error), 1e3 * EPS * size)
        if 1 / 11 < wanted / step < 11:
            break
        step = wanted
    return row


def _lengths(rows: np.ndarray) -> np.ndarray:
    """Each row's Euclidean norm, even if its square is out of range."""
    return np.hypot.reduce(abs(rows), axis=1, initial=0)
