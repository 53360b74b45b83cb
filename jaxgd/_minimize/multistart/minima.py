"""Tell which converged runs have reached the same minimum, whatever the parameters' units.

Two have if they agree to within rounding, or if the straight line between them crosses no ridge. So
a flat minimum counts once, however far apart its runs end, and two minima count twice, however
close they are. Two points on the floor of a curved valley count twice too.
"""

from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from jaxgd._core.entries import entries_of
from jaxgd._core.result import Result
from jaxgd._minimize.tolerances import Tolerances

ValueAt: TypeAlias = Callable[[np.ndarray], float]

NEAR = 1e-3  # of each parameter; the value between such points may be as noisy as `NOISE`
NOISE = 1e-5  # of the value, as an adaptive solver leaves it
# The shares of the way at which to look for a ridge. A row of minima has none at an irrational one.
PLACES = (0.382, 0.01, 0.99, 0.707)


class Grouping:
    """Sorts results into minima.

    Args:
        results: Runs that have converged, with the params alone in `points`.
        starts: The entries of every start, as rows.
        value_at: The objective, or `None` if the way between two points says nothing.
    """

    def __init__(
        self,
        results: list[Result],
        points: list[np.ndarray],
        starts: np.ndarray,
        value_at: ValueAt | None,
    ) -> None:
        self._points, self._value_at = points, value_at
        self._values = [float(x.value) for x in results]
        leaves = jax.tree.leaves((results[0].params, results[0].value))
        floating = [x for x in leaves if entries_of(x).size]
        self._tol = Tolerances.of(max(float(jnp.finfo(x.dtype).eps) for x in floating))
        self._extent = np.max(np.nan_to_num(abs(starts), posinf=0), axis=0)
        # The scale on which a value near zero is measured.
        self._fall = float(np.median([float(x.history.value[0]) - float(x.value) for x in results]))

    def groups(self) -> list[list[int]]:
        """The indices of the results at each minimum. Both are in order of value."""
        groups: list[list[int]] = []
        for index in np.argsort(self._values, kind="stable").tolist():
            own = next((x for x in reversed(groups) if self._are_one(x[0], index)), None)
            if own is None:
                groups.append([index])
            else:
                own.append(index)
        return groups

    def _are_one(self, lower: int, higher: int) -> bool:
        a, b, level = self._points[lower], self._points[higher], self._values[higher]
        if level - self._values[lower] > 1e-3 * abs(level) + 1e-6 * abs(self._fall):
            return False

        def agree_within(share: float, zero: float) -> bool:
            return bool(np.all(abs(a - b) <= share * abs(a) + zero * self._extent))

        if agree_within(self._tol.param_rounding, self._tol.eps):
            return True
        if self._value_at is None:
            return agree_within(self._tol.loose**0.5, self._tol.loose)
        allowed = 4 * self._tol.value_rounding * abs(level)
        if agree_within(NEAR, self._tol.loose):
            allowed += NOISE * abs(level) + self._tol.eps * abs(self._fall)
        return all(self._value_at(a + share * (b - a)) <= level + allowed for share in PLACES)
