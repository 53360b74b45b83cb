"""An end of a profile interval by Newton's method alone, for a likelihood that is nearly quadratic.

At an end the nll has risen to the level, and is stationary in the other parameters (Venzon and
Moolgavkar, 1988). The Hessian at the minimum then serves for every step towards that point, so a
step costs one gradient, and no minimiser is compiled or run. Lengths are in standard errors: the
steps are taken in coordinates in which that Hessian is the identity.
"""

import numpy as np

from jaxgd._minimize.flat import DENSE_LIMIT
from jaxgd._minimize.uncertainty.likelihood import Likelihood, Point
from jaxgd._minimize.uncertainty.minimum import Minimum

SHORT = 1e-5  # a step after which the end's error is about its square
CONTRACTION = 0.5  # the longest that a step may be beside the one before
LEAST_CURVATURE = 0.5  # at the end, beside that at the minimum
DIFFERENCE = 0.01  # the step between two gradients that measure that curvature
FEW_DIRECTIONS = 16  # up to which such gradients cost less than exact products with the Hessian


def nearly_quadratic_end(
    likelihood: Likelihood, minimum: Minimum, index: int, sign: int, target: float
) -> float | None:
    """The entry at `index` where sqrt(2 · rise) is `target`, on the side of `sign`.

    It is `None` if a bound is in the way, or if the likelihood is far from quadratic there.
    """
    lowest, curvature = minimum
    is_fixed = likelihood.lower == likelihood.upper
    if is_fixed[index] or not np.all(curvature.free | is_fixed) or curvature.null_space.size:
        return None
    if len(lowest.x) > DENSE_LIMIT:  # the check of the curvature would cost more than minimising
        return None
    root = curvature.root
    outwards = sign * root[index] / np.hypot.reduce(abs(root[index]))
    x, last_length = lowest.x + root @ (target * outwards), target
    while _is_within_bounds(likelihood, x):
        point = likelihood.at(x)
        if not point.is_finite:
            return None
        grad = point.grad @ root
        slope = grad @ outwards
        sideways = grad - slope * outwards
        rise = point.value - lowest.value - sideways @ sideways / 2  # once the others have followed
        if not (rise > 0 and slope > 0):
            return None
        height = np.sqrt(2 * rise)
        step = (target - height) * height / slope * outwards - sideways
        length = float(np.linalg.norm(step))
        if not length <= CONTRACTION * last_length:
            return None
        if length <= SHORT:
            others = np.linalg.svd(outwards[None]).Vh[1:] @ root.T
            is_lowest = _curves_up(likelihood, point, others)
            return float(x[index] + root[index] @ step) if is_lowest else None
        x, last_length = x + root @ step, length
    return None


def _is_within_bounds(likelihood: Likelihood, x: np.ndarray) -> bool:
    return bool(np.all((likelihood.lower <= x) & (x <= likelihood.upper)))


def _curves_up(likelihood: Likelihood, point: Point, directions: np.ndarray) -> bool:
    """Whether `point` is a clear minimum along these rows. Symmetry can lead to a saddle."""
    products = None
    if len(directions) > FEW_DIRECTIONS:
        products = likelihood.hessian_times(point.x, directions)
    if products is None:
        nearby = point.x + DIFFERENCE * directions
        if not _is_within_bounds(likelihood, nearby):
            return False
        changes = [likelihood.at(x).grad - point.grad for x in nearby]
        products = np.reshape(changes, directions.shape) / DIFFERENCE
    hessian = products @ directions.T
    if not np.isfinite(hessian).all():
        return False
    return bool(np.all(np.linalg.eigvalsh(hessian / 2 + hessian.T / 2) > LEAST_CURVATURE))
