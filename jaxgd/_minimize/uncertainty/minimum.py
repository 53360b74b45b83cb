"""Check that a result is a minimum of the likelihood, and refine it in float64."""

from typing import NamedTuple, NoReturn

import numpy as np

from jaxgd._core.entries import entry_names
from jaxgd._minimize.tolerances import Tolerances
from jaxgd._minimize.uncertainty.curvature import EPS, Curvature, curvature_at
from jaxgd._minimize.uncertainty.likelihood import Likelihood, Point

NEAR = 0.1  # standard errors from the minimum, within which a result counts as one
LEVEL = 1e-3  # the slope, in scaled units, that a direction with no curvature may have
NEWTON_STEPS = 8


class Minimum(NamedTuple):
    point: Point
    curvature: Curvature


def minimum_near_start(likelihood: Likelihood) -> Minimum:
    """Take Newton steps from the result, for as long as they shorten. Raises if it is too far."""
    x = likelihood.start
    if (outside := (x < likelihood.lower) | (x > likelihood.upper)).any():
        _refuse(f"{entry_names(likelihood.params)[np.argmax(outside)]} lies outside bounds")
    point = likelihood.at(x, may_raise=True)
    if not point.is_finite:
        _refuse(f"nll or its gradient is not finite there (the value is {point.value})")
    curvature = curvature_at(likelihood, point)
    step, distance = _newton_step(point, curvature)
    # With much data, a 32-bit fit can stop several standard errors from the minimum.
    rounding = Tolerances.of(likelihood.eps).loose * np.linalg.norm(curvature.scale * x)
    if distance > NEAR + (rounding if likelihood.eps > EPS else 0):
        _refuse(f"it lies about {distance:.3g} standard errors from one")
    for _ in range(NEWTON_STEPS):
        if distance <= 4 * EPS * np.linalg.norm(curvature.scale * point.x):
            break
        trial = likelihood.at(np.clip(point.x + step, likelihood.lower, likelihood.upper))
        if not (trial.is_finite and _newton_step(trial, curvature)[1] < distance / 2):
            break
        point, curvature = trial, curvature_at(likelihood, trial)
        step, distance = _newton_step(point, curvature)
    if not curvature.is_convex:
        _refuse("nll curves downwards there, as at a saddle or a maximum")
    if distance > NEAR or np.any(abs(point.grad @ curvature.null_space) > LEVEL):
        _refuse("nll still slopes there")
    return Minimum(point, curvature)


def _newton_step(point: Point, curvature: Curvature) -> tuple[np.ndarray, float]:
    """The step, and its length in standard errors."""
    parts = point.grad @ curvature.root
    return -curvature.root @ parts, float(np.linalg.norm(parts))


def _refuse(reason: str) -> NoReturn:
    raise ValueError(
        f"the result is not a minimum of nll: {reason}. Check that the fit converged, and pass the "
        "args and bounds that it had. A penalty must be part of nll, and constraints are not taken."
    )
