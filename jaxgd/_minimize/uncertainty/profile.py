"""Where a parameter's profile likelihood has risen to a given level.

The profile is the lowest nll with that parameter held. Its `root`, sqrt(2 · rise), is nearly a
straight line, and its slope is the gradient at that lowest point. So Newton's method, within a
bracket, needs two or three minimisations for a side.
"""

from typing import NamedTuple

import numpy as np

from jaxgd._minimize.uncertainty.likelihood import Likelihood
from jaxgd._minimize.uncertainty.minimum import Minimum

CLOSE = 1e-5  # the miss in the root from which one more Newton step is the answer
FAR = 1e6  # times a parameter's size and error, beyond which there is taken to be no crossing
LEVELLED = 1e-4  # of what is left to rise: the change in a doubling of the distance, on a plateau
LOWER = 1e-3  # a fall below the minimum that is worth a warning
MAX_POINTS = 200


class End(NamedTuple):
    """One end of an interval, and a reason to doubt it if there is any."""

    value: float
    doubt: str = ""


class _Visit(NamedTuple):
    """A point of the profile, at a `distance` from the minimum. `rise` is infinite if nll fails."""

    distance: float
    x: np.ndarray
    rise: float
    slope: float
    has_converged: bool = True

    @property
    def root(self) -> float:
        return float(np.sqrt(2 * max(self.rise, 0)))


class Side:
    """The profile of the entry at `index`, upwards if `sign` is 1 and downwards if it is -1."""

    def __init__(self, likelihood: Likelihood, minimum: Minimum, index: int, sign: int) -> None:
        self._likelihood, self._lowest = likelihood, minimum.point
        self._index, self._sign = index, sign
        curvature, axis = minimum.curvature, np.arange(len(minimum.point.x)) == index
        self._centre = float(minimum.point.x[index])
        self._bound = float((likelihood.upper if sign > 0 else likelihood.lower)[index])
        self._room = abs(self._bound - self._centre)
        error = curvature.errors_of(1.0 * axis[None])[0]
        self._is_determined = bool(0 < error < np.inf)
        self._unit = error if self._is_determined else 1 / curvature.scale[index]
        # How the other parameters follow this one, by which each minimisation starts near its end.
        self._tangent = sign * axis.astype(float)
        if self._is_determined:
            self._tangent = sign * curvature.root @ (curvature.root[index] / error) / error
        self._inside = _Visit(0.0, minimum.point.x, 0.0, 0.0)
        self._doubt = ""

    def end(self, target: float) -> End:
        """Where the root reaches `target`; or the bound, which may be infinite, if it does not."""
        if self._room == 0:
            return End(self._bound)
        distance, outside, was_confirmed = min(target * self._unit, self._room), np.inf, False
        for _ in range(MAX_POINTS):
            here = self._visit(distance)
            newton = np.nan
            if here.slope > 0 and 0 < here.rise < np.inf:
                newton = distance + (target - here.root) * here.root / here.slope
            if abs(here.root - target) <= CLOSE:
                return self._end_at(newton if abs(newton / distance - 1) < 1e-2 else distance, here)
            if here.root > target:
                outside = distance
            elif outside == np.inf and self._never_crosses(here, target):
                return End(self._bound, self._doubt)
            else:
                self._tangent = (here.x - self._inside.x) / (distance - self._inside.distance)
                self._inside = here
            inside = self._inside.distance
            if outside == np.inf:
                distance = min(newton if inside < newton < 2 * inside else 2 * inside, self._room)
            elif outside - inside > 1e-9 * outside + np.spacing(abs(self._centre)):
                distance = newton if inside < newton < outside else (inside + outside) / 2
            elif was_confirmed:  # the profile jumps, as at the edge of nll's domain
                return self._end_at(inside, self._inside)
            else:  # that point may have seemed too high only because it was started from afar
                distance, outside, was_confirmed = outside, np.inf, True
        return End(np.nan, "has a profile too rough to follow")

    def _visit(self, distance: float) -> _Visit:
        """Minimise over the others, from where the last points lead, or else from the last one."""
        inside = self._inside
        for start in (inside.x + (distance - inside.distance) * self._tangent, inside.x.copy()):
            start[self._index] = self._position(distance)
            point, has_converged = self._likelihood.lowest_with(self._index, start)
            if np.isfinite(point.value):
                rise, slope = point.value - self._lowest.value, self._sign * point.grad[self._index]
                if rise < -LOWER:
                    self._doubt = "leads to a lower minimum, from which the fit should start again"
                return _Visit(distance, point.x, rise, slope, has_converged)
        return _Visit(distance, inside.x, np.inf, np.nan)

    def _never_crosses(self, here: _Visit, target: float) -> bool:
        """Whether a point below the target is on the bound, very far, or on a plateau.

        To go on along a plateau would lead to where nll is nothing but rounding.
        """
        change = max(abs(here.slope * here.distance), abs(here.rise - self._inside.rise) / 100)
        has_levelled = self._is_determined and change < LEVELLED * (target**2 / 2 - here.rise)
        far = min(self._room, FAR * (self._unit + abs(self._centre)))
        return bool(has_levelled or here.distance >= far)

    def _position(self, distance: float) -> float:
        return self._bound if distance >= self._room else self._centre + self._sign * distance

    def _end_at(self, distance: float, last: _Visit) -> End:
        unfinished = "" if last.has_converged else "has a profile that did not converge"
        return End(self._position(distance), self._doubt or unfinished)
