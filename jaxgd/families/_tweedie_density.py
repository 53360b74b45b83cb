"""The Tweedie density, from the series of Dunn and Smyth (2005).

The series is Wright's function, but SciPy's overflows or loses its digits for powers near 1, and
in SciPy 1.14 is wrong at some ordinary points too.
"""

import functools
from collections.abc import Callable

import numpy as np
from scipy import special

_TERMS = 120  # enough for ten standard deviations on each side of the largest term
_DEGREE = 80  # of each Chebyshev series
_TOLERANCE = 1e-11  # in one row's log-density


def saturated_log_density(y: np.ndarray, dispersion: np.ndarray, power: float) -> np.ndarray:
    """Each row's log-density where its mean is y itself. A y of 0 has 0."""
    positive, densities = y > 0, np.zeros(len(y))
    log_y = np.log(y[positive])
    log_events = (2 - power) * log_y - np.log((2 - power) * dispersion[positive])
    of_log_y = functools.partial(_log_density_of_log_y, power)
    densities[positive] = _interpolated(of_log_y, log_events) - log_y
    return densities


def _log_density_of_log_y(power: float, log_events: np.ndarray) -> np.ndarray:
    """The log-density of log y, where y is a sum of gammas, and their number is Poisson.

    It depends on y and the dispersion only through that number's mean, `exp(log_events)`. The
    series has a term for each number, and the terms form a bell around the mean. In a wide bell,
    each term that is taken stands for its neighbours too.
    """
    events, shape = np.exp(log_events), (2 - power) / (power - 1)
    stride = np.maximum(1, np.sqrt((power - 1) * events) // 3)
    first = np.maximum(1, np.round(events) - stride * _TERMS / 2)
    counts = first + stride * np.arange(_TERMS)[:, None]
    log_ratio = (1 + shape) * log_events + shape * np.log(shape)
    terms = counts * log_ratio - special.gammaln(counts + 1) - special.gammaln(shape * counts)
    return special.logsumexp(terms, axis=0) + np.log(stride) - (1 + shape) * events


def _interpolated(function: Callable[[np.ndarray], np.ndarray], points: np.ndarray) -> np.ndarray:
    """A smooth function's values, from Chebyshev series on pieces of the points' span.

    Summing the density's series at every row would take far longer than the fit.
    """
    if len(points) <= 2 * _DEGREE:
        return function(points)
    low, high = points.min(), points.max()
    if not high - low > _TOLERANCE:
        return np.repeat(function(points[:1]), len(points))
    series = np.polynomial.Chebyshev.interpolate(function, _DEGREE, (low, high))
    if np.all(np.abs(series.coef[-_DEGREE // 4 :]) < _TOLERANCE):
        return series.trim(_TOLERANCE / 10)(points)
    values = np.empty(len(points))
    for half in np.array_split(np.argpartition(points, len(points) // 2), 2):
        values[half] = _interpolated(function, points[half])
    return values
